import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import imitation as I
from admjax.policy_search import LinearGaussian, plain_step
from admjax.problems import park

thorough = pytest.mark.thorough
RANDOM_VALUE, EXPERT_VALUE = -45.4290958, -9.3123649


def probabilities(policy):
    if hasattr(policy, "components"):
        return np.tensordot(policy.weights, probabilities(policy.components), 1)
    weights = np.exp(policy.logits)
    return weights / weights.sum(-1, keepdims=True)


def visits(mdp, probs):
    """The discounted occupancy, by a linear solve."""
    chain = np.einsum("sa,sat->st", probs, mdp.T)
    states = np.linalg.solve(np.eye(len(chain)) - float(mdp.gamma) * chain.T, mdp.start)
    return np.where(mdp.terminal, 0, states)[:, None] * probs


def value(mdp, probs):
    return (visits(mdp, probs) * np.asarray(mdp.R)).sum()


def best_actions(mdp):
    T, R, U = np.asarray(mdp.T), np.asarray(mdp.R), np.zeros(mdp.n_states)
    for _ in range(600):
        U = (Q := R + float(mdp.gamma) * T @ U).max(1)
    return Q.argmax(1)


def walks(mdp, probs, episodes, steps):
    """Plain lists of unequal length, each with its last state."""
    rng, T, logs = np.random.default_rng(0), np.asarray(mdp.T), []
    for first in rng.choice(len(T), episodes, p=np.asarray(mdp.start)):
        states, actions = [first], []
        while len(actions) < steps and not np.asarray(mdp.terminal)[states[-1]]:
            actions.append(rng.choice(T.shape[1], p=probs[states[-1]]))
            states.append(rng.choice(len(T), p=T[states[-1], actions[-1]]))
        logs.append((states, actions))
    return logs


def over_runs(learner, key):
    mdp, expert = park(), best_actions(park())
    run = jax.vmap(lambda key: learner(mdp, expert, key).policy)
    policies = jax.jit(run)(jax.random.split(key, 100))
    return np.mean([value(mdp, probs) for probs in probabilities(policies)])


def test_every_figure_has_a_test():
    tested = "cloning_value", "dagger_value", "max_entropy_transfer", "max_entropy_weights"
    assert names("imitation") == [f"park.{name}" for name in tested]


@thorough
def test_cloning_figure(key):
    def clone(mdp, expert, key):
        runs = adm.rollout(mdp, expert, key=key, steps=60, episodes=3, record=True)
        return I.behavioral_cloning(mdp, runs)

    assert_figure("park.cloning_value", over_runs(clone, key))


@thorough
def test_dagger_figure(key):
    def dagger(mdp, expert, key):
        return I.dagger(mdp, expert, key=key, iterations=8, episodes=3, steps=60)

    assert_figure("park.dagger_value", over_runs(dagger, key))


@thorough
def test_smile_reaches_the_published_value(key):
    policy = I.smile(park(), best_actions(park()), key=key, steps=60).policy
    np.testing.assert_allclose(policy.weights, 0.2 * 0.8 ** np.arange(10) / (1 - 0.8**10))
    assert value(park(), probabilities(policy)) == pytest.approx(-9.93, abs=0.5)
    chance = eqx.filter_jit(lambda policy: jnp.exp(policy.log_prob(9, 1)))(policy)
    assert chance == pytest.approx(probabilities(policy)[9, 1])


@pytest.mark.thorough
def test_maximum_entropy_figures():
    start = np.isin(np.arange(65), [7, 64], invert=True) / 63
    mdp = adm.replace(park(), start=start)
    counts = visits(mdp, np.eye(4)[best_actions(mdp)])
    sparse = adm.models.to_sparse(mdp)
    fit = I.maximum_entropy_irl(
        sparse, counts, features=mdp.beta, iterations=600, optimizer=plain_step(0.05)
    )
    assert_figure("park.max_entropy_weights", fit.reward)
    moved = best_actions(park("B", weights=fit.reward))
    assert_figure("park.max_entropy_transfer", value(park("B"), np.eye(4)[moved]))


@thorough
def test_maximum_margin_matches_the_experts_features():
    mdp = park()
    counts = visits(mdp, np.eye(4)[best_actions(mdp)])
    fit = I.maximum_margin_irl(mdp, counts, features=mdp.beta)
    assert_figure("park.expert_features", np.tensordot(counts, mdp.beta))
    gap = np.tensordot(visits(mdp, np.asarray(fit.policy)) - counts, mdp.beta)
    margins = np.asarray(fit.history.margin)
    assert np.linalg.norm(gap) == pytest.approx(margins[-1], abs=1e-6)
    assert margins[-1] < 1e-3 and (np.diff(margins) < 0).all()
    with pytest.raises(RuntimeError, match="after 2 rounds"):
        I.maximum_margin_irl(mdp, counts, features=mdp.beta, max_iterations=2)
    cut = I.maximum_margin_irl(mdp, counts, features=mdp.beta, max_iterations=2, throw=False)
    assert fit.converged and not cut.converged


@pytest.mark.thorough
def test_gail_beats_the_random_policy_and_learns_to_finish(key, float32):
    mdp = park()
    with jax.enable_x64():
        logs = walks(park(), np.eye(4)[best_actions(mdp)], 30, 60)
    trained = I.gail(mdp, logs, key=key, iterations=40, episodes=16, episode_steps=60)
    assert value(mdp, probabilities(trained.policy)) > EXPERT_VALUE - 3 > RANDOM_VALUE
    assert trained.history.length[-1] < 20


def test_exact_and_demonstrated_counts_agree_and_their_gradient_is_zero():
    chain = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
    logs = np.tile([0, 1, 1], (5, 1)), np.zeros((5, 3), int)
    np.testing.assert_allclose(I.empirical_occupancy(chain, logs), [[1], [0.75]])
    with pytest.raises(ValueError, match="Pass horizon=3"):
        I.maximum_margin_irl(chain, logs, features=np.eye(2))
    fit = I.maximum_margin_irl(chain, logs, features=np.eye(2), horizon=3)
    assert fit.history.margin.tolist() == [pytest.approx(0)]


@pytest.mark.parametrize("horizon", [pytest.param(None, marks=thorough), 3])
def test_the_likelihood_of_the_only_policy_has_no_gradient(horizon):
    chain = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
    logs = np.tile([0, 1, 1], (5, 1)), np.zeros((5, 3), int)
    options = {"features": np.eye(2), "horizon": horizon, "optimizer": plain_step(1.0)}
    fit = I.maximum_entropy_irl(chain, logs, reward=[1.0, -2.0], iterations=1, **options)
    np.testing.assert_allclose(fit.reward, [1, -2], atol=1e-7)


class Ladder(adm.FiniteProblem):
    """Climbing slips with chance `slip`. The top rung cannot climb."""

    slip: jax.Array
    n_states, n_actions, gamma = 4, 2, 0.9

    def available(self, state):
        return jnp.stack([True, state < 3])

    def outcomes(self, state, action):
        reached = jnp.stack([jnp.clip(state + 2 * action - 1, 0, 3), state])
        return jnp.stack([1 - self.slip, self.slip]), reached, 0.4 * state - action


class Slope(eqx.Module):
    weights: jax.Array

    def __call__(self, state, action):
        return self.weights[0] * state + self.weights[1] * action


@thorough
def test_a_reward_module_and_a_slip_are_recovered_from_cut_walks():
    truth = adm.models.to_dense(Ladder(jnp.array(0.3)))
    logs = walks(truth, np.asarray(adm.mdps.soft_value_iteration(truth).policy), 2000, 4)
    fit = I.maximum_entropy_irl(
        lambda logit: Ladder(jax.nn.sigmoid(logit)), logs, reward=Slope(np.zeros(2)), parameters=0.0
    )
    np.testing.assert_allclose(fit.reward.weights, [0.4, -1], atol=0.15)
    assert jax.nn.sigmoid(fit.parameters) == pytest.approx(0.3, abs=0.025)
    assert fit.policy[3].tolist() == [1, 0]


@thorough
def test_a_slip_alone_is_recovered_in_the_park():
    mdp = park(p_intended=0.7)
    logs = walks(mdp, np.asarray(adm.mdps.soft_value_iteration(mdp).policy), 200, 60)
    fit = I.maximum_entropy_irl(
        lambda logit: park(p_intended=jax.nn.sigmoid(logit)), logs, parameters=0.0, iterations=100
    )
    assert jax.nn.sigmoid(fit.parameters) == pytest.approx(0.7, abs=0.04)


@thorough
def test_inverse_learning_with_a_horizon_and_a_mask():
    mdp = adm.replace(adm.models.to_dense(Ladder(jnp.array(0.3))), horizon=4)
    features = np.stack(np.indices((4, 2)), -1)
    counts = adm.mdps.occupancy(mdp, adm.mdps.soft_value_iteration(mdp).policy)
    fit = I.maximum_entropy_irl(mdp, counts, features=features)
    np.testing.assert_allclose(fit.reward, [0.4, -1], atol=1e-3)
    fit = I.maximum_margin_irl(mdp, counts, features=features)
    assert adm.evaluate(mdp, fit.policy).value == pytest.approx(np.vdot(counts, mdp.R), abs=1e-3)


class PaidLadder(Ladder):
    horizon = 2

    def final_reward(self, state):
        return 100.0 * state


@thorough
def test_inverse_learning_ignores_the_problems_own_final_reward():
    mdp, features = adm.replace(adm.models.to_dense(Ladder(jnp.array(0.3))), horizon=2), np.eye(4)
    counts = adm.mdps.occupancy(mdp, adm.RandomPolicy())
    plain, paid = (
        I.maximum_entropy_irl(each, counts, features=features, iterations=20).reward
        for each in (mdp, PaidLadder(jnp.array(0.3)))
    )
    np.testing.assert_allclose(paid, plain, atol=1e-9)


def test_cloning_counts_every_layout_alike_and_honours_masks():
    ladder, seen, acted = Ladder(jnp.array(0.3)), [[0, 0, 1], [0]], [[1, 0, 1], [1]]
    for logs in [(seen, acted), list(zip(seen, acted, strict=True))]:
        fit = I.behavioral_cloning(ladder, logs)
        np.testing.assert_allclose(
            probabilities(fit.policy)[:3], [[1 / 3, 2 / 3], [0, 1], [0.5] * 2]
        )
        assert fit.history.log_likelihood[0] == pytest.approx(np.log(4 / 27) / 4)
    with pytest.raises(ValueError, match="action at episode 1, step 0 is not available"):
        I.behavioral_cloning(ladder, ([[0, 0, 1], [3]], acted))


def test_text_stands_for_labels():
    drone = adm.problems.delivery_drone()
    logs = [0, 0, 1], [0, 1, 1]
    words = [
        np.array(labels, object)[each]
        for labels, each in zip((drone.states, drone.actions), logs, strict=True)
    ]
    by_index, by_label = (I.empirical_occupancy(drone, each) for each in (logs, tuple(words)))
    np.testing.assert_array_equal(by_label, by_index)
    with pytest.raises(ValueError, match=r"episode 0, step 1 is 'Low'. Did you mean 'low'"):
        I.empirical_occupancy(drone, (["low", "Low"], [0, 0]))


@thorough
def test_requests_that_have_no_answer():
    wander = adm.DiscreteMDP(
        np.eye(2)[[[0, 0, 1], [1, 1, 1]]], np.zeros((2, 3)), 1, terminal=[False, True]
    )
    with pytest.raises(ValueError, match="Every step is from a terminal state"):
        I.behavioral_cloning(wander, ([1], [0]))
    with pytest.raises(ValueError, match="Give horizon=, a discount"):
        I.maximum_entropy_irl(wander, ([0], [2]), features=np.eye(2))


def test_cloning_by_gradient_steps_finds_the_least_squares_fit(key):
    rng = np.random.default_rng(0)
    seen = rng.standard_normal(400)
    acted = -0.5 * seen + 0.2 * rng.standard_normal(400)
    logs = tuple(np.split(column, [150]) for column in (seen, acted))
    rate = optax.cosine_decay_schedule(0.03, 1000)
    regulator, first = adm.problems.simple_regulator(), LinearGaussian(0.0)
    fit = I.behavioral_cloning(regulator, logs, first, key=key, optimizer=optax.adam(rate))
    gain = seen @ acted / (seen @ seen)
    expected = gain, np.sqrt(np.mean((acted - gain * seen) ** 2))
    np.testing.assert_allclose([fit.policy.gain, abs(fit.policy.sd)], expected, atol=0.005)


@pytest.mark.parametrize("method", ["behavioral_cloning", "dagger", "smile", "gail"])
@pytest.mark.slow
def test_networks_imitate_on_continuous_problems(method, key, float32):
    def balance(key, state):
        return (state @ jnp.array([0.1, 0.3, 3.0, 1.0]) > 0).astype(int)

    cases = [
        (adm.problems.cart_pole(), balance, 100),
        (adm.problems.simple_regulator(), lambda key, state: -state, 10),
    ]
    for problem, expert, steps in cases:
        runs = adm.rollout(problem, expert, key=key, steps=steps, episodes=30, record=True)
        given, options = (expert, {"steps": steps}) if method in ("dagger", "smile") else (runs, {})
        policy = getattr(I, method)(problem, given, key=key, **options).policy
        earned = adm.rollout(problem, policy, key=key, steps=steps, episodes=30).value
        assert earned > runs.value - 0.5 * abs(runs.value)


@thorough
def test_an_expert_may_have_a_memory_and_bad_advice_is_reported(key):
    ladder = Ladder(jnp.array(0.3))
    mdp = adm.replace(adm.models.to_dense(ladder), horizon=2, start=0)
    timed = adm.TimedPolicy([[1, 1, 1, 0], [0, 0, 0, 0]])
    logits = I.dagger(mdp, timed, key=key, iterations=3, episodes=5).policy.logits
    assert np.exp(logits[0, 1]) == pytest.approx(15) and logits[1].argmax() == 0
    with pytest.raises(RuntimeError, match="action 1 in state 3, where it is not available"):
        I.dagger(ladder, [1, 1, 1, 1], key=key, steps=20, demonstrations=([0], [1]))


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        (([[0], [0, 9]], [[0], [0, 0]]), "observation at episode 1, step 1 must be a whole number"),
        (([0], [0.5]), "action at episode 0, step 0 must be a whole number from 0 to 1"),
        (([0, 0, 0], [0]), "Episode 0 has 1 actions"),
        (([[[0, 0]]], [[0]]), r"Each observation must have shape \(\)"),
        ([], "no actions"),
        (([0], [0], [0]), r"a tuple \(observations, actions\)"),
    ],
)
def test_bad_demonstrations(logs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        I.behavioral_cloning(adm.problems.delivery_drone(), logs)


def test_bad_requests():
    mdp, counts = adm.problems.delivery_drone(), np.ones((2, 2))
    for options, message in [
        ({}, "nothing to fit"),
        ({"features": np.ones((3, 1))}, "for 2 states"),
        ({"features": np.eye(2), "reward": [1.0]}, "must hold 2 weights"),
        ({"parameters": 0.0}, "a function that builds one"),
    ]:
        with pytest.raises(ValueError, match=message):
            I.maximum_entropy_irl(mdp, counts, **options)
