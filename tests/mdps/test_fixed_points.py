"""The uncertified solve, on models that it must sweep."""

import jax.numpy as jnp
import numpy as np

from admjax.core._iteration.budget import Budget
from admjax.mdps._solve.fixed_points import dense_backup, fixed_point
from admjax.models._operators import dense


def test_sweeps_reach_the_values_and_actions_that_linear_solves_do(monkeypatch):
    rng = np.random.default_rng(0)
    T, R = rng.dirichlet(np.ones(5), (5, 3)), rng.normal(size=(5, 3))
    R[0, R[0].argmax()] = -np.inf
    backup = dense_backup(jnp.asarray(T), jnp.asarray(R), jnp.asarray(0.9))
    exact, best, _ = fixed_point(backup, jnp.zeros(5), Budget())
    np.testing.assert_allclose(exact, (R + 0.9 * T @ exact).max(1))

    monkeypatch.setattr(dense, "_MOST_FACTORISED", 0)
    U, actions, status = fixed_point(backup, jnp.zeros(5), Budget())
    assert status.converged and actions.tolist() == best.tolist()
    np.testing.assert_allclose(U, exact, rtol=1e-9)
    assert fixed_point(backup, jnp.zeros(5), Budget(max_iterations=9))[2].failed


def test_sweeps_end_though_rounding_holds_the_values_in_a_cycle(monkeypatch):
    monkeypatch.setattr(dense, "_MOST_FACTORISED", 0)
    swap, R = jnp.float32([[[0, 1]], [[1, 0]]]), jnp.float32([[1], [-1]])
    backup = dense_backup(swap, R, jnp.float32(0.99))
    U, _, status = fixed_point(backup, jnp.zeros(2, jnp.float32), Budget(max_iterations=10**5))
    assert status.converged
    np.testing.assert_allclose(U, R[:, 0] / 1.99, rtol=1e-4)
