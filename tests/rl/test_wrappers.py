import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure

import admjax as adm
from admjax.models import to_dense
from admjax.rl import Augmented, Shaped


class Drift(adm.Problem):
    """It draws for itself, and tells of its end only through `step`."""

    gamma = 0.9
    horizon = 5
    action_space, observation_space = adm.Discrete(2), adm.Box(-jnp.inf, jnp.inf)

    def reset(self, key):
        return jax.random.uniform(key)

    def step(self, key, state, action):
        reached = jnp.where(state > 3, state, state + action * jax.random.uniform(key) * 2)
        return reached, jnp.where(state > 3, 0.0, -1.0), reached > 3


def last_action(field, state, action, reached):
    return action


def random_model(**keywords):
    rng = np.random.default_rng(0)
    mask, terminal = np.arange(8).reshape(4, 2) != 2, np.arange(4) == 3
    T, rewards = rng.dirichlet(np.ones(4), (4, 2)), rng.standard_normal((4, 2, 4))
    return adm.DiscreteMDP(T, rewards, 0.9, mask=mask, terminal=terminal, **keywords)


@pytest.mark.thorough
def test_a_potential_keeps_the_best_policy_and_a_naive_bonus_does_not():
    trail, states = adm.problems.mountain_trail(), np.arange(6)
    naive = np.asarray(trail.R)[..., None] + 5.0 * (states[None] > states[:, None])[:, None]
    models = to_dense(Shaped(trail, states)), adm.replace(trail, rewards=naive)
    policies = [np.asarray(adm.solve(model).policy) for model in models]
    T, R = np.asarray(trail.T), np.asarray(trail.R)
    values = [np.linalg.solve(np.eye(6) - 0.95 * T[states, a], R[states, a])[0] for a in policies]
    assert_figure("mountain_trail.naive_bonus_policy", policies[1])
    assert_figure("mountain_trail.shaped_true_values", values)


@pytest.mark.parametrize("horizon", [pytest.param(None, marks=pytest.mark.thorough), 3])
def test_shaping_lowers_each_value_by_its_potential(horizon):
    model, potential = random_model(horizon=horizon), np.array([3.0, -20.0, 50.0, 7.0])
    shaped = Shaped(model, potential)
    best = adm.solve(shaped)
    np.testing.assert_allclose(adm.evaluate(shaped, best.policy).U, best.U, atol=1e-6)
    expected = np.asarray(adm.solve(model).Q) - (potential * [1, 1, 1, 0])[:, None]
    np.testing.assert_allclose(best.Q, expected, atol=1e-6)


def test_wrappers_on_a_users_problem_change_only_what_they_should(key):
    wrapped = Augmented(Shaped(Drift(), jnp.square), last_action, size=2, first=1)
    runs = adm.rollout(wrapped, adm.RandomPolicy(), key=key, episodes=50, record=True)
    seen, actions, lengths = map(np.asarray, (runs.observations, runs.actions, runs.lengths))
    assert lengths.min() < 5 and seen[:, -1, 0].min() < 3
    expected = -(1 - 0.9**lengths) / 0.1 - seen[:, 0, 0] ** 2
    np.testing.assert_allclose(runs.returns, expected, atol=1e-12)
    assert (seen[:, 0, 1:] == [0, 1]).all() and (seen[:, 1, 2] == actions[:, 0]).all()
    assert wrapped.observation_space.shape == (3,)


class Stakes(adm.Problem):
    """Two players, each paid its own action for two rounds."""

    gamma, horizon = 0.5, 2
    action_space, observation_space = (adm.Discrete(2),) * 2, (adm.Discrete(3),) * 2

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state + 1, jnp.stack(action), False


@pytest.mark.thorough
def test_wrappers_take_a_game(key):
    shaped = Shaped(Stakes(), lambda state: jnp.array([3.0, 7.0]) + state)
    game = Augmented(shaped, lambda field, state, action, reached: action[1], size=2)
    runs = adm.rollout(game, ([0] * 6, [1] * 6), key=key, record=True)
    assert runs.returns.tolist() == [[0 - 3, 1.5 - 7]]
    assert runs.observations[0].tolist() == [[0, 3, 5]]
    for call in adm.rl.Human, lambda game: adm.imitation.dagger(game, [0], key=key):
        with pytest.raises(TypeError, match="one player"):
            call(game)


def test_augmenting_multiplies_the_states():
    model = random_model()
    bigger = to_dense(Augmented(model, last_action, size=2, first=lambda state: state % 2))
    T = np.asarray(bigger.T).reshape(4, 2, 2, 4, 2)
    for field, action in np.ndindex(2, 2):
        rows = np.array([0, 2])
        np.testing.assert_allclose(
            T[rows, field, action, :, action], np.asarray(model.T)[rows, action]
        )
    assert bigger.start.tolist() == [0.25, 0, 0, 0.25] * 2
    assert bigger.terminal.tolist() == [False] * 6 + [True] * 2
    assert bigger.mask.tolist() == np.asarray(model.mask).repeat(2, 0).tolist()


def test_wrappers_are_plain_pytrees_that_keep_the_declared_noise():
    shaped = Shaped(random_model(), np.arange(4))
    assert shaped.noise == adm.Uniform()
    copies = pickle.loads(pickle.dumps(shaped)), adm.replace(shaped, potential=np.ones(4))
    for copy in copies:
        assert jax.tree.structure(copy) == jax.tree.structure(shaped)
    car = Shaped(adm.problems.mountain_car(), jnp.sum)
    assert car.reset_noise == adm.Uniform(2)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(car))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "build",
    [
        random_model,
        lambda: random_model(horizon=4),
        Drift,
        adm.problems.mountain_car,
        lambda: adm.problems.field_visit((0.3, 0.6)),
    ],
)
def test_contract_and_common_noise(build, key):
    problem = build()
    shaped = Shaped(problem, lambda state: 1.0 + jnp.sum(jax.tree.leaves(state)[0]))
    augmented = Augmented(problem, last_action, size=problem.action_space.n)
    plain, same = (
        adm.rollout(each, adm.RandomPolicy(), key=key, steps=4, episodes=8).returns
        for each in (problem, augmented)
    )
    np.testing.assert_allclose(same, plain)
    adm.check_contract(shaped)
    adm.check_contract(augmented)


def test_bad_input():
    model = random_model()
    with pytest.raises(ValueError, match="each of 4 states"):
        Shaped(model, [1, 2])
    with pytest.raises(ValueError, match="potential of state 1 is nan"):
        Shaped(model, [0, np.nan, 0, 0])
    with pytest.raises(TypeError, match="potential must be a function"):
        Shaped(Drift(), [1, 2])
    with pytest.raises(ValueError, match="first must be from 0 to 1"):
        Augmented(model, last_action, size=2, first=2)
    with pytest.raises(ValueError, match="state 0, action 1"):
        to_dense(Augmented(model, last_action, size=1))


def test_a_field_that_would_wrap_the_index_is_refused():
    class Wide(adm.FiniteProblem):
        n_states, n_actions, gamma, start = 2**30 - 1, 1, 0.9, 2**30 - 2

        def outcomes(self, state, action):
            return jnp.ones(1), state[None], jnp.zeros(1)

    def keep(field, state, action, reached):
        return field

    assert adm.rl.Augmented(Wide(), keep, size=2, first=1).reset(jax.random.key(0)) == 2**31 - 3
    with pytest.raises(ValueError, match="number of states times size"):
        adm.rl.Augmented(Wide(), keep, size=3)
