"""Each method against a closed form or brute force."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import admjax as adm
from admjax import validation
from admjax._numerics.xla.survey import survey
from admjax.validation import with_metric

S, A, STEPS = 4, 2, 3
RNG = np.random.default_rng(1)
TERMINAL = np.arange(S) == 3
POLICY = np.array([[0.7, 0.3], [1.0, 0.0], [0.2, 0.8], [0.5, 0.5]])
MASK = POLICY > 0
COSTS, FINALS = RNG.random((S, A, S)), RNG.random(S)


def model(seed, gamma=0.9):
    rng = np.random.default_rng(seed)
    T, rewards = rng.dirichlet(np.ones(S), (S, A)), rng.normal(size=(S, A, S)) - 1
    return adm.DiscreteMDP(T, rewards, gamma, start=[0.6, 0.4, 0, 0], terminal=TERMINAL, mask=MASK)


MDP = model(0)


def measured(mdp=MDP, costs=COSTS, finals=FINALS):
    return with_metric(mdp, step=costs, final=finals, gamma=0.8, horizon=STEPS)


def episodes(mdp=MDP):
    """Every episode's probability and steps, by brute force."""
    T = np.asarray(mdp.T)

    def extend(chance, state, path):
        if TERMINAL[state] or len(path) == STEPS:
            yield chance, path
            return
        for action, reached in itertools.product(np.flatnonzero(MASK[state]), range(S)):
            step = POLICY[state, action] * T[state, action, reached]
            yield from extend(chance * step, reached, [*path, (state, action, reached)])

    return [each for state in (0, 1) for each in extend(float(mdp.start[state]), state, [])]


def cost(path):
    steps = sum(0.8**time * COSTS[step] for time, step in enumerate(path))
    return steps + 0.8 ** len(path) * FINALS[path[-1][2]]


def expected_cost(mdp=MDP):
    return sum(chance * cost(path) for chance, path in episodes(mdp))


class Walk(adm.Problem):
    """Ten standard normal steps from 0."""

    gamma, horizon, noise = 1.0, 10, adm.Normal()
    action_space, observation_space = adm.Discrete(1), adm.Box(-np.inf, np.inf)

    def initial(self, noise):
        return 0.0

    def transition(self, state, action, noise):
        return state + noise, -noise, False


FAR = with_metric(Walk(), final=Partial(jnp.less, 12.0))


def test_a_metric_is_exact_and_every_sampler_agrees(key):
    exact = adm.evaluate(measured(), POLICY).value
    np.testing.assert_allclose(exact, expected_cost())
    direct = validation.monte_carlo(measured(), POLICY, key=key, episodes=500, confidence=0.9999)
    np.testing.assert_allclose(
        direct.interval, stats.norm.interval(0.9999, direct.value, direct.standard_error)
    )
    guided = validation.importance_sampling(measured(), POLICY, key=key, episodes=500)
    assert guided.standard_error < direct.standard_error
    # A guide from the wrong model and metric costs accuracy, but adds no bias.
    wrong = measured(model(1), COSTS[::-1], 3 * FINALS[::-1])
    misled = validation.importance_sampling(measured(), POLICY, key=key, episodes=500, guide=wrong)
    for found in direct, guided, misled:
        assert abs(found.value - exact) < 4 * found.standard_error


def test_a_failure_rate_gets_the_beta_interval(key):
    for finals in np.arange(S) == 2, np.zeros(S):
        failing = measured(costs=0 * COSTS, finals=finals.astype(float))
        failing = eqx.tree_at(lambda problem: problem.gamma, failing, failing.gamma / 0.8)
        found = validation.monte_carlo(failing, POLICY, key=key, episodes=500)
        ones = round(500 * float(found.value))
        low, high = stats.beta.interval(0.95, 1 + ones, 501 - ones)
        np.testing.assert_allclose(found.interval, [low * (ones > 0), high], rtol=1e-6)
        assert (ones > 0) == finals.any()
    assert found.relative_error == np.inf
    with pytest.raises(RuntimeError, match="every return to be 0 or 1"):
        validation.monte_carlo(measured(), POLICY, key=key, episodes=500, interval="beta")


@pytest.mark.thorough
def test_importance_sampling_reaches_a_tail_of_a_continuous_problem(key):
    def rough(state, time):
        return jax.scipy.stats.norm.sf(12 - state, scale=jnp.sqrt(11 - time))

    found = validation.importance_sampling(
        FAR, adm.RandomPolicy(), key=key, guide=rough, episodes=500
    )
    exact = stats.norm.sf(12 / 10**0.5)
    assert abs(found.value - exact) < 4 * found.standard_error
    assert 10 * found.standard_error < (exact / 500) ** 0.5


class Wear(adm.Problem):
    """A real state that rises by 1 very rarely, and fails at 2."""

    gamma, horizon, noise = 1.0, 5, adm.Uniform()
    action_space, observation_space = adm.Discrete(1), adm.Box(0.0, 2.0)

    def initial(self, noise):
        return 0

    def is_terminal(self, state):
        return state >= 2

    def outcomes(self, state, action):
        return jnp.array([1, 1e-12]), state + jnp.arange(2.0), 0

    def transition(self, state, action, noise):
        state += 1.0 * (noise < 1e-12)
        return state, 0, state >= 2


@pytest.mark.thorough
def test_importance_sampling_follows_listed_outcomes_to_any_scale(key, float32):
    def guide(state, time):
        return (5 - time) * jnp.where(state == 0, 1e-24 * (4 - time) / 2, 1e-12)

    broken = with_metric(Wear(), final=Wear().is_terminal)
    found = validation.importance_sampling(broken, adm.RandomPolicy(), key=key, guide=guide)
    # There are ten pairs of steps at which to rise.
    assert abs(found.value - 1e-23) < 4 * found.standard_error < 1e-25


def test_the_exact_adversary_matches_brute_force():
    for weight in 0.0, 0.3:
        found = validation.adversarial_search(measured(), POLICY, weight=weight)
        chance, path = max(episodes(), key=lambda e: cost(e[1]) + weight * np.log(e[0]))
        np.testing.assert_allclose(found.value, cost(path) + weight * np.log(chance))
        np.testing.assert_allclose(found.log_prob, np.log(chance))
        np.testing.assert_allclose(found.rewards @ 0.8 ** np.arange(STEPS), cost(path))
        states, actions = found.states.tolist(), found.actions.tolist()
        assert list(zip(states, actions, states[1:], strict=False))[: found.length] == path


def test_the_most_likely_failure_is_exact():
    def search(costs):
        return validation.most_likely_failure(measured(costs=costs, finals=0 * FINALS), POLICY)

    costs = np.zeros((S, A, S))
    assert not search(costs).found and search(costs).log_prob == -np.inf
    costs[2, 0, 1] = 1
    prefixes = {}
    for chance, path in episodes():
        if (2, 0, 1) in path:
            prefix = tuple(path[: path.index((2, 0, 1)) + 1])
            prefixes[prefix] = prefixes.get(prefix, 0) + chance
    found, likeliest = search(costs), max(prefixes, key=prefixes.get)
    np.testing.assert_allclose(found.log_prob, np.log(prefixes[likeliest]))
    assert found.length == len(likeliest) and found.states[-1] == 1


@pytest.mark.thorough
def test_outcomes_that_look_the_same_add_up():
    twice = adm.SparseMDP(
        [[[1, 1, 2]]] * 3, [[[0.3, 0.3, 0.4]]] * 3, np.zeros((3, 1)), 1.0, start=0
    )
    found = validation.adversarial_search(twice, [0, 0, 0], steps=1)
    assert found.states.tolist() == [0, 1]
    np.testing.assert_allclose(found.log_prob, np.log(0.6))


def test_the_search_over_noise_finds_the_straight_line(key):
    found = validation.most_likely_failure(FAR, adm.RandomPolicy(), key=key)
    assert found.found and found.states[-1] > 12
    assert -7.2 * 1.01 < found.log_prob <= -7.2
    np.testing.assert_allclose(found.log_prob, -(np.diff(found.states) ** 2).sum() / 2)


@pytest.mark.thorough
def test_the_search_over_noise_trades_cost_for_likelihood(key):
    found = validation.adversarial_search(Walk(), adm.RandomPolicy(), key=key, weight=0.5)
    np.testing.assert_allclose(np.diff(found.states), 2, atol=0.05)
    never = with_metric(Walk(), final=lambda state: False)
    assert not validation.most_likely_failure(never, adm.RandomPolicy(), key=key).found


def test_variants_are_evaluated_together():
    models = [model(seed) for seed in range(3)]
    found = validation.evaluate_variants([measured(mdp) for mdp in models], POLICY)
    exact = np.array([expected_cost(mdp) for mdp in models])
    assert (found.interval[:, 0] <= exact).all() and (exact <= found.interval[:, 1]).all()
    np.testing.assert_allclose(found.value, exact)


@pytest.mark.thorough
def test_variants_may_differ_in_shape_or_be_sampled(key):
    models = [adm.problems.mountain_trail(n) for n in (3, 4)]
    exact = validation.evaluate_variants(models, adm.RandomPolicy()).value
    np.testing.assert_allclose(exact, [adm.evaluate(m, adm.RandomPolicy()).value for m in models])
    models = [model(seed) for seed in range(2)]
    found = validation.evaluate_variants(map(measured, models), POLICY, key=key)
    assert (
        abs(found.value - np.array(list(map(expected_cost, models)))) < 4 * found.standard_error
    ).all()


def robust_values(models, sweeps=500):
    U, R, T = np.zeros(S), np.array([m.R for m in models]), np.array([m.T for m in models])
    for _ in range(sweeps):
        Q = np.min(R + float(models[0].gamma) * T @ U, 0)
        U = np.where(TERMINAL, 0, np.where(MASK, Q, -np.inf).max(1))
    return U


@pytest.mark.parametrize("gamma", [0.9, pytest.param(1.0, marks=pytest.mark.thorough)])
def test_robust_values_are_those_of_the_worst_model_at_each_step(gamma):
    models = [model(seed, gamma) for seed in range(2)]
    found = validation.robust_dynamic_programming(models)
    np.testing.assert_allclose(found.U, robust_values(models), atol=min(found.error_bound, 1e-7))
    assert (gamma == 1) == np.isinf(found.error_bound)
    with pytest.raises(RuntimeError, match="model 1 differs from model 0"):
        validation.robust_dynamic_programming([models[0], model(1, 0.5)])


def test_the_program_of_robust_values_does_not_grow_with_the_models():
    def size(count):
        sparse = [adm.models.to_sparse(model(seed)) for seed in range(count)]
        traced = jax.make_jaxpr(lambda: validation.robust_dynamic_programming(sparse, horizon=2))()
        return survey(traced.jaxpr).size

    assert size(3) == size(12)


@pytest.mark.thorough
def test_many_robust_models_are_right_and_a_faulty_one_is_named():
    models = [model(seed) for seed in range(100)]
    found = validation.robust_dynamic_programming(models)
    np.testing.assert_allclose(found.U, robust_values(models), atol=min(found.error_bound, 1e-7))
    for faulty, message in [
        (eqx.tree_at(lambda m: m.T, MDP, 0.5 * MDP.T), "In model 41: The model is not valid"),
        (model(1, 0.5), "model 41 differs from model 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            validation.robust_dynamic_programming([*models[:41], faulty, *models[42:]])
    with pytest.raises(ValueError, match="In model 1: The policy table has shape"):
        validation.evaluate_variants([MDP, adm.problems.delivery_drone()], POLICY)


@pytest.mark.thorough
def test_derivatives_of_robust_values_and_of_importance_sampling(key):
    def blend(share):
        return adm.replace(MDP, T=(1 - share) * MDP.T + share * model(2).T)

    def among(share):
        return [model(1), blend(share), model(3)]

    def slope(function):
        return (function(0.3 + 1e-6) - function(0.3 - 1e-6)) / 2e-6

    found = jax.grad(lambda x: validation.robust_dynamic_programming(among(x)).value)
    exact = slope(lambda x: robust_values(among(x)) @ np.asarray(MDP.start))
    np.testing.assert_allclose(found(0.3), exact, rtol=1e-5)

    def sampled(share):
        return validation.importance_sampling(
            measured(blend(share)), POLICY, key=key, episodes=10**5
        ).value

    exact = slope(lambda x: expected_cost(blend(x)))
    np.testing.assert_allclose(jax.grad(sampled)(0.3), exact, atol=0.02)


@pytest.mark.parametrize("metrics", [2, 3])
def test_the_pareto_front_matches_brute_force(metrics):
    for seed in range(20):
        costs = np.random.default_rng(seed).integers(6, size=(12, metrics))
        beaten = [any((a <= b).all() and (a < b).any() for a in costs) for b in costs]
        np.testing.assert_array_equal(validation.pareto_front(costs), ~np.array(beaten))


def test_the_pareto_front_keeps_apart_what_float32_would_not(float32):
    assert validation.pareto_front([[1 + 1e-9, 2], [1, 3]] * 6).all()


@pytest.mark.thorough
def test_a_bare_metric_never_goes_stale():
    def beyond(state):
        return state >= limit

    drone, values = adm.problems.delivery_drone(), []
    for limit in 1, 2:  # noqa: B007
        values.append(adm.evaluate(with_metric(drone, final=beyond, horizon=1), [0, 0]).value)
    np.testing.assert_allclose(values, [0.4, 0])


def test_bad_input(key):
    policy = adm.RandomPolicy()
    for call, message in [
        (lambda: with_metric(MDP), "Give a metric"),
        (lambda: adm.evaluate(with_metric(MDP, final=lambda s: jnp.ones(2)), policy), "one number"),
        (lambda: with_metric(MDP, final=COSTS), r"table of shape \(4,\)"),
        (lambda: with_metric(Walk(), step=COSTS), "must be a function"),
        (lambda: validation.monte_carlo(FAR, policy, key=key, confidence=95), "confidence must"),
        (lambda: validation.importance_sampling(FAR, policy, key=key), "pass guide="),
        (lambda: validation.most_likely_failure(FAR, policy), "Pass key="),
        (lambda: validation.most_likely_failure(MDP, policy), "with_metric"),
        (lambda: validation.adversarial_search(MDP, policy), "needs steps="),
        (lambda: validation.adversarial_search(MDP, policy, steps=10**9), "past the limit"),
        (lambda: validation.evaluate_variants([FAR], policy), "Pass key="),
        (lambda: validation.evaluate_variants([], policy), "empty"),
        (lambda: validation.robust_dynamic_programming([MDP, measured()]), "model 1 has"),
        (lambda: validation.pareto_front([[0, 1], [np.nan, 0]]), "Design 1"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
    with pytest.raises(RuntimeError, match="final reward of state 1 is not finite"):
        adm.evaluate(measured(finals=[0, np.inf, 0, 0]), POLICY)
