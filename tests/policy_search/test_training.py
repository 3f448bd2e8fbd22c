import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import admjax as adm
from admjax import policy_search as ps
from admjax import problems as P

thorough = pytest.mark.thorough
SAMPLED = [
    ps.policy_gradient,
    ps.natural_gradient,
    ps.trpo,
    ps.ppo,
    ps.actor_critic,
    ps.hooke_jeeves,
    ps.genetic_search,
    ps.cross_entropy,
    ps.evolution_strategies,
    ps.isotropic_evolution_strategies,
]


class Paid(adm.Problem):
    """Every step pays `pay`. The state is 0 at the start and 1 afterwards."""

    ends: jax.Array
    pay: jax.Array
    gamma = 0.9
    action_space = observation_space = adm.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return 1, self.pay, self.ends


class OwnGaussian(adm.Agent):
    """A policy with nothing but `act` and `log_prob`."""

    theta: jax.Array

    def act(self, key, memory, observation, available):
        return self.theta[0] * observation + jnp.exp(self.theta[1]) * jax.random.normal(key), memory

    def log_prob(self, observation, action, available):
        mean, sd = self.theta[0] * observation, jnp.exp(self.theta[1])
        return jax.scipy.stats.norm.logpdf(action, mean, sd)


def trap():
    """Action 1 is the best available. The unavailable action 2 would pay more."""
    return adm.DiscreteMDP(np.ones((1, 3, 1)), [[-1, 0, 9]], 0.9, mask=[[1, 1, 0]], horizon=3)


def scores(method, problem, seeds):
    def score(key):
        policy = method(problem, key=key).policy
        return adm.rollout(problem, policy, key=jax.random.key(99), steps=500, episodes=256).value

    return np.array([score(jax.random.key(seed)) for seed in seeds])


@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(10), marks=pytest.mark.slow)], ids=len
)
@pytest.mark.parametrize("method", [ps.ppo, ps.trpo])
@thorough
def test_the_defaults_balance_the_pole(method, seeds, float32):
    assert np.mean(scores(method, P.cart_pole(), seeds) >= 475) >= 0.9


@pytest.mark.parametrize("method", [ps.ppo, ps.trpo])
@pytest.mark.slow
def test_the_defaults_regulate(method, float32):
    assert scores(method, P.simple_regulator(), range(10)).min() > -0.2


@thorough
@pytest.mark.parametrize("method", [*SAMPLED, ps.deterministic_policy_gradient])
@pytest.mark.sweep
def test_every_method_improves_its_default_policy(method, precision):
    assert scores(method, P.simple_regulator(), [0]) > -1


@pytest.mark.parametrize(
    "method", [m if m is ps.ppo else pytest.param(m, marks=thorough) for m in SAMPLED]
)
def test_masks_are_honoured(method, key):
    probs = method(trap(), key=key).policy.distribution(0, np.array([True, True, False])).probs
    assert probs[1] > 0.7 and probs[2] == 0


@pytest.mark.parametrize(
    "method",
    [
        ps.actor_critic,
        pytest.param(functools.partial(ps.ppo, minibatches=1, epochs=1), marks=thorough),
    ],
)
def test_a_cut_bootstraps_and_a_termination_does_not(method, key):
    def target(ends):
        critic = Partial(lambda table, state: table[state], jnp.array([0.0, 10.0]))
        options = {"iterations": 1, "steps": 1, "critic_optimizer": ps.plain_step(1)}
        options |= {"critic_steps": 1} if method is ps.actor_critic else {"episode_steps": 1}
        trained = method(Paid(ends, jnp.ones(())), key=key, critic=critic, **options)
        return trained.critic(0)

    np.testing.assert_allclose(jax.vmap(target)(np.array([False, True])), [10, 1])


def test_the_default_critic_suits_rewards_of_any_size(key):
    def value(pay):
        trained = ps.actor_critic(Paid(jnp.bool_(False), pay), key=key, steps=10)
        return trained.critic(1) / pay

    np.testing.assert_allclose(jax.vmap(value)(np.array([1e-6, 1e6])), 10, rtol=0.02)


def test_a_sweep_is_one_call_and_a_failure_names_its_iteration(key, compilations):
    def train(rate, key=key, **options):
        rule, first = ps.plain_step(rate), ps.LinearGaussian(-0.5, 0.5)
        options |= {"estimator": ps.pathwise, "iterations": 20, "record": True}
        return ps.policy_gradient(P.simple_regulator(), first, key=key, optimizer=rule, **options)

    single, other = train(0.05), jax.random.key(1)
    compilations.clear()
    train(0.04, other)
    assert not compilations
    sweep = jax.vmap(functools.partial(train, throw=False))(np.array([0.05, 1e3]))
    assert sweep.failed.tolist() == [False, True]
    assert np.isfinite(sweep.policy.gain).all()
    np.testing.assert_allclose(sweep.history.value[0], single.history.value)
    assert single.history.policy.gain[0] == -0.5 and single.history.value[-1] > -0.25
    with pytest.raises(RuntimeError, match=f"iteration {sweep.iterations[1]}"):
        train(1e3)
    with pytest.raises(RuntimeError, match=r"policy's parameters became NaN .* iteration 0"):
        train(1e308)


def test_a_policy_with_only_log_prob_can_take_trust_region_steps(key):
    regulator = P.simple_regulator()
    options = {"critic": False, "epsilon": 0.2, "episodes": 100, "record": True}
    trained = ps.trpo(regulator, OwnGaussian(np.zeros(2)), key=key, **options)
    gain, log_sd = np.asarray(trained.history.policy.theta).T
    assert regulator.exact_value([gain[-1], np.exp(log_sd[-1])]) > -0.17


@thorough
def test_ppo_stops_stepping_once_the_policy_has_moved_too_far(key):
    def moved(max_kl):
        first = ps.LinearGaussian(0.0, 1.0)
        options = {"iterations": 1, "epochs": 50, "clip": 9.0, "learning_rate": 2e-3}
        trained = ps.ppo(P.simple_regulator(), first, key=key, max_kl=max_kl, **options)
        return first.kl(trained.policy, 0.3)

    tight, loose = jax.vmap(moved)(np.array([1e-3, 1e3]))
    assert 0 < tight < 3e-3 and loose > 0.03


@thorough
@pytest.mark.parametrize("optimizer", [optax.adamw(1e-2), optax.lbfgs(), optax.adafactor(0.05)])
def test_any_module_and_any_optimiser(optimizer, key):
    policy = ps.CategoricalNetwork(eqx.nn.MLP(4, 2, 16, 1, key=key))
    critic = eqx.nn.MLP(4, "scalar", 16, 1, key=key)
    options = {"optimizer": optimizer, "critic": critic, "critic_learning_rate": 0.02}
    value = ps.ppo(P.cart_pole(), policy, key=key, iterations=20, **options).history.value
    assert value[-1] > 2 * value[0]


@thorough
def test_exact_methods_reach_the_optimum():
    drone, best = P.delivery_drone(), 69.4915254
    history = ps.exact_policy_gradient(drone, learning_rate=0.3).history.value
    assert (np.diff(history) > 0).all() and best - 0.02 < history[-1] < best + 1e-6
    np.testing.assert_allclose(ps.exact_natural_gradient(drone).history.value[-1], best)


@thorough
def test_conjugate_gradients_give_the_natural_step_of_a_table():
    drone, table = P.delivery_drone(), ps.TabularSoftmax([[0.2, 0], [1, 0]])
    network = ps.CategoricalNetwork(Partial(lambda logits, s: logits[s], table.logits))
    stepped = [
        ps.exact_natural_gradient(drone, it, iterations=1, learning_rate=0.1, damping=1e-9).policy
        for it in (table, network)
    ]
    for state in (0, 1):
        assert abs(stepped[0].kl(stepped[1], state)) < 1e-10


@thorough
def test_search_takes_a_rule_with_no_gradient(key):
    car = P.mountain_car(start=P.mountain_car().standard_starts)
    options = {"steps": 200, "initial_sd": 0.01, "sd": 0.003, "iterations": 10}
    found = ps.genetic_search(car, car.switching_rule(), key=key, **options)
    assert adm.rollout(car, found.policy, key=key, steps=200, episodes=500).value > -140


@thorough
def test_an_unfinished_pattern_search_is_an_error(key):
    search = functools.partial(ps.hooke_jeeves, P.simple_regulator(), ps.LinearGaussian(0), key=key)
    with pytest.raises(RuntimeError, match="after 3 iterations"):
        search(max_iterations=3)
    assert not search(max_iterations=3, throw=False).converged
    found = search()
    assert len(found.history.value) == found.iterations and found.converged and not found.failed


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        (ps.ppo, {"learning_rate": -1}, ValueError, "learning_rate must be finite and at least 0"),
        (ps.ppo, {"learning_rate": 1, "optimizer": optax.sgd(1)}, ValueError, "not both"),
        (ps.ppo, {"optimizer": optax.adam}, TypeError, "must be an optax optimiser"),
        (ps.ppo, {"iteration": 3}, TypeError, "Unexpected keyword 'iteration'"),
        (ps.ppo, {"critic": lambda s: 0.0}, TypeError, "critic must be a callable module"),
        (ps.trpo, {"lam": 2}, ValueError, "lam must be .* at most 1"),
        (ps.cross_entropy, {"elites": 101}, ValueError, "only 100 samples"),
        (ps.isotropic_evolution_strategies, {"samples": 5}, ValueError, "must be even"),
        (ps.deterministic_policy_gradient, {}, ValueError, "needs a Box of actions"),
    ],
)
def test_bad_options_are_named(method, options, error, message, key):
    with pytest.raises(error, match=message):
        method(trap(), key=key, **options)


@pytest.mark.parametrize(
    "method", [*SAMPLED, ps.deterministic_policy_gradient, ps.default_policy, ps.Critic]
)
def test_a_game_is_refused(method, key):
    with pytest.raises(TypeError, match="for one agent, but SimpleGame is a game"):
        method(P.prisoners_dilemma(), key=key)


def test_a_module_in_the_wrong_role_is_named(key):
    regulator, first = P.simple_regulator(), ps.LinearGaussian(0.0)
    values = eqx.filter_eval_shape(ps.Critic, regulator, key=key)
    with pytest.raises(TypeError, match="Wrap a network"):
        ps.cross_entropy(regulator, values.network, key=key)
    with pytest.raises(TypeError, match="Pass its policy"):
        ps.ppo(regulator, ps.Training(first, None, None, 0, False), key=key)
    with pytest.raises(ValueError, match="of_actions=True"):
        values(0.0, 0.0)


@thorough
def test_exact_ascent_reports_an_infinite_value_like_any_failure():
    model, first = P.linear_quadratic(1, 1, -1, -1, gamma=0.9), ps.LinearGaussian([[-0.2]], 0.1)

    def train(rate, **options):
        return ps.exact_policy_gradient(model, first, optimizer=ps.plain_step(rate), **options)

    sweep = jax.vmap(functools.partial(train, throw=False))(np.array([0.01, 5]))
    assert sweep.failed.tolist() == [False, True]
    np.testing.assert_allclose(sweep.policy.gain[0], adm.solve(model).L, atol=1e-4)
    with pytest.raises(RuntimeError, match="no finite value at iteration 1"):
        train(5)
    with pytest.raises(RuntimeError, match="minus infinity, so it has no gradient"):
        ps.exact_gradient(P.linear_quadratic(1, 1, -1, -1), first)
    endless = adm.DiscreteMDP(np.ones((1, 2, 1)), [[-1, -2]], 1.0)
    for method in ps.exact_policy_gradient, ps.exact_natural_gradient:
        with pytest.raises(RuntimeError, match="no finite value at iteration 0"):
            method(endless)
    network = ps.CategoricalNetwork(Partial(lambda logits, s: logits, jnp.zeros(2)))
    assert ps.exact_natural_gradient(endless, network, throw=False).failed


@thorough
def test_exact_ascent_has_a_default_policy_for_the_regulator():
    assert ps.exact_policy_gradient(P.simple_regulator()).history.value[-1] > -0.156
