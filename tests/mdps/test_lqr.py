import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import admjax as adm
from admjax import policy_search as ps


def matrices(seed, n=3, m=2):
    rng = np.random.default_rng(seed)
    Rs, Ra, noise = (
        x @ x.T + 0.1 * np.eye(len(x)) for x in map(rng.standard_normal, [(n, n), (m, m), (n, n)])
    )
    return rng.standard_normal((n, n)), rng.standard_normal((n, m)), -Rs, -Ra, noise


def scalar(Ts=1, Ta=1, Rs=-1, Ra=-1, **rest):
    return adm.LinearQuadratic(Ts, Ta, Rs, Ra, **rest)


def test_the_limit_matches_scipy_within_its_bound(precision):
    bounds = []
    for seed in range(20):
        gamma = [0.5, 0.9, 0.999][seed % 3]
        model = adm.LinearQuadratic(*matrices(seed), gamma)
        Ts, Ta, Rs, Ra, noise, gamma = (np.float64(x) for x in jax.tree.leaves(model)[:6])
        V = -scipy.linalg.solve_discrete_are(gamma**0.5 * Ts, gamma**0.5 * Ta, -Rs, -Ra)
        value = np.trace(V) + gamma / (1 - gamma) * np.trace(noise @ V)
        found = jax.device_get(adm.solve(model))
        assert max(abs(found.V - V).max(), abs(found.value - value)) <= found.error_bound
        bounds.append(found.error_bound / abs(value))
        L = -np.linalg.solve(Ra + gamma * Ta.T @ V @ Ta, gamma * Ta.T @ V @ Ts)
        np.testing.assert_allclose(found.L, L, atol=1e-9 if precision == "float64" else 1e-3)
    assert max(bounds) < 1e-9 if precision == "float64" else np.median(bounds) < 1e-3


@pytest.mark.thorough
def test_a_horizon_earns_its_value_in_simulation(key):
    model = adm.LinearQuadratic(
        *matrices(0), 0.9, 4, start_mean=[1, 0, -2], start_cov=np.ones((3, 3))
    )
    best = adm.solve(model)
    runs = adm.rollout(model, best.policy, key=key, episodes=20_000)
    assert abs(runs.value - best.value) < 4 * runs.standard_error
    assert abs(adm.evaluate(model, best.policy).value - best.value) <= best.error_bound < 1e-8


def test_a_noisy_policy_has_the_regulators_value():
    regulator = adm.problems.simple_regulator()
    found = adm.evaluate(regulator, ps.LinearGaussian(-0.5, 0.5 - 1e-5)).value
    np.testing.assert_allclose(found, regulator.exact_value([-0.5, 0.5]), rtol=1e-12)


def test_infinite_values_are_reported():
    golden = -(1 + 5**0.5) / 2
    noisy = scalar(noise_cov=2)
    assert adm.solve(noisy).value == -np.inf
    np.testing.assert_allclose(adm.solve(noisy).V, [[golden]])
    np.testing.assert_allclose(adm.solve(scalar()).value, golden)
    np.testing.assert_allclose(adm.solve(noisy, average=True).value, 2 * golden)
    for Ts, gamma in [(2, 0.9), (1, 1), (-1, 1)]:
        with pytest.raises(RuntimeError, match="infinite"):
            adm.solve(scalar(Ts, Ta=0, gamma=gamma))
    found = adm.solve(scalar(2, Ta=0), throw=False)
    assert (found.value, found.converged, found.error_bound) == (-np.inf, False, np.inf)
    np.testing.assert_allclose(adm.solve(scalar(1.02, Ta=0, gamma=0.9)).V, 1 / (0.9 * 1.02**2 - 1))
    with pytest.raises(RuntimeError, match="the policy does not"):
        adm.evaluate(scalar(), [[0.5]])


def test_free_actions_and_free_states():
    np.testing.assert_allclose(adm.solve(scalar(Ra=0)).L, [[-1]])
    Ts, Ta = np.diag([0.999, 50, 0]), np.zeros((3, 2))
    found = adm.solve(adm.LinearQuadratic(Ts, Ta, np.diag([-1, 0, 0]), 0))
    assert abs(found.value - 1 / (0.999**2 - 1)) <= found.error_bound < 1e-6


@pytest.mark.parametrize("horizon", [None, pytest.param(4, marks=pytest.mark.thorough)])
def test_derivatives_match_central_differences(horizon):
    first, direction = (*matrices(1), 0.8), (*matrices(2), 0.3)

    def outputs(x):
        model = adm.LinearQuadratic(
            *(a + x * b for a, b in zip(first, direction, strict=True)), horizon
        )
        found = adm.solve(model)
        return found.value + found.L[0, 1] + found.V[0, 2]

    slope = (outputs(1e-6) - outputs(-1e-6)) / 2e-6
    both = jax.jit(lambda x: (jax.grad(outputs)(x), jax.jacfwd(outputs)(x)))(0.0)
    np.testing.assert_allclose(both, slope, rtol=1e-6)


def test_a_traced_model_is_checked_on_the_device():
    found = jax.vmap(lambda Ra: adm.solve(scalar(Ra=Ra), throw=False))(jnp.array([-1.0, 1.0]))
    assert found.converged.tolist() == [True, False]
    assert np.isnan(found.value[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Rs": 1}, "Rs must be negative semidefinite.*negate a cost"),
        ({"Ts": np.eye(2), "Ta": [1, 1]}, r"Ta has a column for each action.*\(2, 1\)"),
        ({"Ts": np.eye(2), "Ta": np.ones((3, 1))}, r"Ta must .* \(2, 1\), not \(3, 1\)"),
        ({"noise_cov": -1}, "noise_cov is a covariance"),
        ({"start_cov": [[1, 1], [0, 1]]}, "start_cov .* symmetric"),
        ({"Ts": np.nan}, "Ts must be finite"),
        ({"gamma": 2}, "gamma must be in"),
    ],
)
def test_bad_matrices_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        scalar(**changes)


def test_other_problems_are_pointed_elsewhere():
    with pytest.raises(TypeError, match=r"CartPole has no exact values.*policy_search"):
        adm.solve(adm.problems.cart_pole())


def test_a_subclass_with_dynamics_of_its_own_is_simulated_and_not_solved(key):
    class Stuck(adm.LinearQuadratic):
        def transition(self, state, action, noise):
            return super().transition(state, 0 * action, noise)

    class Landing(adm.LinearQuadratic):
        def final_reward(self, state):
            return -state @ state

    stuck, landing = (
        kind(1, 1, -1, 0, horizon=3, start_mean=1, start_cov=0) for kind in (Stuck, Landing)
    )
    assert adm.rollout(stuck, adm.mdps.LinearPolicy([[-1]]), key=key).value == -3
    for problem in stuck, landing:
        with pytest.raises(TypeError, match="matrices give all"):
            adm.mdps.lqr(problem)
    with pytest.raises(ValueError, match="L has 2 columns"):
        adm.rollout(stuck, adm.mdps.LinearPolicy([[0, 0]]), key=key)
