"""Collision avoidance, and the validation figures that it carries."""

import functools
import itertools

import jax
import numpy as np
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import validation
from admjax.problems import collision_avoidance

NOMINAL = collision_avoidance()
SMALL = {"h_max": 70, "rate_max": 6, "horizon": 7, "compliance": 0.8, "gamma": 0.95}


@functools.cache
def best():
    return adm.solve(NOMINAL)


@functools.cache
def robust():
    return validation.robust_dynamic_programming([NOMINAL, collision_avoidance(compliance=0.8)])


def collisions(model=NOMINAL):
    return validation.with_metric(model, final=model.collided)


def risk(policy, **settings):
    return adm.evaluate(collisions(collision_avoidance(**settings)), policy).value


def changes(policy):
    return adm.evaluate(validation.with_metric(NOMINAL, step=NOMINAL.changed), policy).value


def fewest_gusts(policy):
    """From each start. A calm second has probability 1/2, and each gust 1/4."""
    failure = validation.most_likely_failure(collisions(), policy)
    assert NOMINAL.collided(failure.states[-1]) and failure.length == 40
    return (-np.asarray(failure.U)[np.asarray(NOMINAL.start) > 0] / np.log(2) - 40).round()


rule = NOMINAL.threshold_policy
COMPUTE = {
    "optimal_cost": lambda: -best().value,
    "optimal_risk": lambda: risk(best().policy),
    "optimal_changes": lambda: changes(best().policy),
    "simple_risk": lambda: risk(rule()),
    "simple_changes": lambda: changes(rule()),
    "wide_threshold_risk": lambda: [risk(rule(150, 30)), risk(rule(200, 40))],
    "silent_risk": lambda: risk(rule(0)),
    "risk_compliance": lambda: [risk(best().policy, compliance=c) for c in (0.8, 0.5)],
    "risk_gusts": lambda: [risk(best().policy, gust=gust) for gust in (3, 4)],
    "robust_risk": lambda: risk(robust().policy),
    "robust_changes": lambda: changes(robust().policy),
    "fewest_gusts": lambda: np.array(np.unique_counts(fewest_gusts(best().policy)))[:, 0],
    "simple_calm_failures": lambda: (fewest_gusts(rule()) == 0).mean(),
}


def test_every_figure_has_a_test():
    assert sorted(f"collision_avoidance.{name}" for name in COMPUTE) == names("collision")


@pytest.mark.parametrize("name", COMPUTE)
@pytest.mark.thorough
def test_figure(name):
    assert_figure(f"collision_avoidance.{name}", COMPUTE[name]())


@pytest.mark.thorough
def test_importance_sampling_finds_the_risk_twenty_times_more_closely(key):
    exact = 0.00064161
    found = validation.importance_sampling(collisions(), best().policy, key=key, episodes=500)
    assert abs(found.value - exact) < 4 * found.standard_error
    assert 20 * found.standard_error < (exact / 500) ** 0.5


@pytest.mark.thorough
def test_the_lattice_and_the_simulator_agree_with_the_listed_outcomes(key):
    class Listed(type(NOMINAL)):
        def outcomes(self, state, action):
            return super().outcomes(state, action)

    small = collision_avoidance(**SMALL)
    fast, listed = adm.solve(small), adm.solve(Listed(**vars(small)))
    np.testing.assert_allclose(fast.Q, listed.Q, rtol=0, atol=fast.error_bound + listed.error_bound)
    runs = adm.rollout(small, fast.policy, key=key, episodes=500)
    assert abs(runs.value - fast.value) < 4 * runs.standard_error


def test_the_risk_is_differentiable_even_at_full_compliance():
    policy = collision_avoidance(**SMALL).threshold_policy(60, 7)

    def at(point):
        return risk(policy, **SMALL | {"compliance": point[0], "p_gust": point[1]})

    both, point = jax.jit(jax.value_and_grad(at)), np.array([1.0, 0.5])
    value, gradient = both(point)
    slopes = [(value - both(point - 1e-7 * unit)[0]) / 1e-7 for unit in np.eye(2)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-4)
    assert gradient[0] < 0


def test_encode_and_bad_input():
    parts = [0, 2], [-500, 7], [30, -1]
    np.testing.assert_array_equal(NOMINAL.decode(NOMINAL.encode(*parts)), parts)
    for call, message in [
        (lambda: NOMINAL.encode(0, 501, 0), "h has 501, outside -500 to 500"),
        (lambda: collision_avoidance(gust=1.5), "gust must be a whole number"),
        (lambda: collision_avoidance(compliance=1.1), r"compliance must be in \[0, 1\]"),
        (lambda: collision_avoidance(h_max=10**8), "past the limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.thorough
def test_float32_reproduces_the_optimal_figures(float32):
    model = collision_avoidance()
    found = adm.solve(model)
    assert abs(found.value + 0.0040300614) <= min(found.error_bound, 1e-8)
    assert_figure("collision_avoidance.optimal_risk", risk(found.policy))


@pytest.mark.slow
def test_intervals_cover_the_optimal_risk():
    for estimate, episodes in (
        (validation.monte_carlo, 10_000),
        (validation.importance_sampling, 500),
    ):
        runs = (
            estimate(collisions(), best().policy, key=jax.random.key(seed), episodes=episodes)
            for seed in range(40)
        )
        assert sum(run.interval[0] <= 0.00064161 <= run.interval[1] for run in runs) >= 33


@pytest.mark.slow
def test_the_threshold_policies_have_27_on_their_front():
    policies = itertools.starmap(rule, itertools.product(range(25, 301, 25), range(5, 41, 5)))
    assert validation.pareto_front([[risk(p), changes(p)] for p in policies]).sum() == 27


@pytest.mark.thorough
def test_the_gradient_takes_modest_memory():
    gradient = jax.jit(jax.grad(lambda c, policy: risk(policy, compliance=c)))
    assert gradient.lower(0.9, rule()).compile().memory_analysis().temp_size_in_bytes < 2**28
