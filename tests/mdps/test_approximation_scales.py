"""Approximate and linear-quadratic values whose parts differ greatly in size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import admjax as adm
from admjax import mdps

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
STATES = 24


def beside_a_pit(seed, scale, gamma=0.95):
    """A model whose state 13 costs a billion times the rest and is never reached, and its `U`."""
    rng = np.random.default_rng(seed)
    successors = rng.choice(np.delete(np.arange(STATES), 13), (STATES, 3, 2))
    probs, R = rng.dirichlet([1, 1], (STATES, 3)), rng.uniform(0.5, 1.5, (STATES, 3))
    successors[13], R[13], R[::2, 0] = 13, -1e9, -1e9
    U = np.zeros(STATES)
    for _ in range(int(30 / (1 - gamma))):
        U = (scale * R + gamma * (probs * U[successors]).sum(-1)).max(1)
    return adm.SparseMDP(successors, probs, scale * R, gamma, start=0), U


def indicators(state):
    return jax.nn.one_hot(jnp.round(state).astype(int), STATES)


@pytest.mark.parametrize(
    "build",
    [
        mdps.MultilinearInterpolation,
        pytest.param(mdps.NearestNeighbors, marks=thorough),
        pytest.param(
            lambda *grid: mdps.LinearRegression(*grid, jax.tree_util.Partial(indicators)),
            marks=thorough,
        ),
    ],
)
def test_each_point_settles_on_its_own_scale(build):
    approximator = build(adm.Box(0.0, STATES - 1.0), STATES)
    for seed, (scale, gamma) in enumerate([(1e-12, 0.95), (1, 0.5), (1e12, 0.99), (1, 0.999)]):
        mdp, U = beside_a_pit(seed, scale, gamma)
        found = mdps.approximate_value_iteration(mdp, approximator)
        np.testing.assert_allclose(jax.vmap(found.U)(approximator.points), U, rtol=3e-4)


@thorough
def test_values_that_drift_never_count_as_settled():
    toll = adm.DiscreteMDP(np.eye(2)[:, None], [[-1], [-1]], 1.0)
    grid = mdps.NearestNeighbors(adm.Box(0.0, 1.0), 2)
    found = mdps.approximate_value_iteration(toll, grid, max_iterations=3 * 10**6, throw=False)
    assert not found.converged


@thorough
def test_regression_takes_features_of_any_size():
    wide = adm.Box(0.0, 1e4)
    U = mdps.LinearRegression(wide, 9, lambda x: x ** jnp.arange(4))
    fitted = U.fit(3 + (np.float64(U.points) / 1e4) ** 3)
    np.testing.assert_allclose([fitted(0.0), fitted(5e3)], [3, 3.125], rtol=1e-5)


def test_points_that_float32_cannot_tell_apart_are_refused():
    far = adm.Box(5e6, 5e6 + 1)
    for points in 41, 5e6 + np.linspace(0, 1, 41):
        with pytest.raises(ValueError, match=r"float32 lacks the precision for .* along axis 0"):
            mdps.NearestNeighbors(far, points)


def riccati(Ts, Ta, Rs, Ra, gamma):
    return -scipy.linalg.solve_discrete_are(gamma**0.5 * Ts, gamma**0.5 * Ta, -Rs, -Ra)


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=thorough)])
def test_the_regulator_does_not_depend_on_the_units(traced):
    solve = jax.jit(mdps.lqr) if traced else mdps.lqr
    for seed in range(12):
        rng = np.random.default_rng(seed)
        Ts, Ta = rng.normal(size=(3, 3)) / 2, rng.normal(size=(3, 2))
        # Powers of two change no digit.
        s, a, pay = (2.0 ** rng.integers(-15, 16, size) for size in (3, 2, 1))
        matrices = Ts * s / s[:, None], Ta * a / s[:, None], -np.diag(s**2), -np.diag(a**2)
        found = solve(
            adm.LinearQuadratic(*matrices[:2], *(pay * x for x in matrices[2:]), gamma=0.9)
        )
        V = riccati(Ts, Ta, -np.eye(3), -np.eye(2), 0.9)
        np.testing.assert_allclose(
            np.array(found.V) / np.outer(s, s) / pay, V, atol=1e-5 * abs(V).max()
        )
        assert found.error_bound < 1e-2 * abs(found.value)


@thorough
def test_a_huge_cost_on_one_part_is_solved_or_refused():
    """Both actions move both parts, so float32 cannot see the cheap one behind the dear one."""
    matrices = np.eye(2), np.array([[1.0, 1], [1, -1]]), -np.diag([2.0**30, 1]), -np.eye(2)
    model = adm.LinearQuadratic(*matrices, gamma=0.5)
    np.testing.assert_allclose(np.diag(mdps.lqr(model).V), np.diag(riccati(*matrices, 0.5)), 1e-6)
    assert not jax.jit(lambda model: mdps.lqr(model, throw=False))(model).converged
    inside = jax.jit(lambda: mdps.lqr(model).V)()
    np.testing.assert_array_equal(inside, mdps.lqr(model).V)


@thorough
def test_a_slow_regulator_is_solved():
    """The state costs so little that the best policy takes millions of steps."""
    V = mdps.lqr(adm.LinearQuadratic(np.eye(3), np.eye(3, 2), np.diag([-1e-12, -1, 0]), -1)).V
    np.testing.assert_allclose(np.diag(V), [-1e-6, -(1 + 5**0.5) / 2, 0], rtol=1e-5)
