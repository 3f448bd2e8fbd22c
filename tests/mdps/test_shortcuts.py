"""Whatever a solve does between backups, its answer stays within its bound."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import admjax as adm
from admjax._numerics.linear import pseudo_inverse
from admjax._numerics.reductions import extremes
from admjax.mdps._methods import shortlist
from admjax.models._operators import sparse as sparse_operator

thorough = pytest.mark.thorough


def assert_within_bound(model, solution):
    """Policy iteration in SciPy, from the solution's policy, gives the truth."""
    n, gamma, R = model.n_states, float(model.gamma), np.asarray(model.R, float)
    if isinstance(model, adm.DiscreteMDP):
        T = sparse.csr_array(np.asarray(model.T, float).reshape(-1, n))
    else:
        starts = np.arange(0, model.probs.size + 1, model.probs.shape[2])
        lists = np.array(model.probs, float).ravel(), np.array(model.successors).ravel(), starts
        T = sparse.csr_array(lists, (R.size, n))
    T = sparse.diags_array(~np.asarray(model.terminal).repeat(R.shape[1]) / T.sum(1)) @ T
    policy, states, mask = np.asarray(solution.policy), np.arange(n), np.asarray(model.mask)
    for _ in range(4):
        chain = sparse.eye_array(n) - gamma * T[states * R.shape[1] + policy]
        U = spsolve(chain.tocsc(), R[states, policy])
        Q = np.where(mask, R + gamma * (T @ U).reshape(R.shape), -np.inf)
        policy = Q.argmax(1)
    assert abs(np.asarray(solution.U) - U).max() <= float(solution.error_bound)
    assert abs(np.asarray(solution.Q)[mask] - Q[mask]).max() <= float(solution.error_bound)


def wide_rows(kind, gamma=0.99):
    rng, n = np.random.default_rng(0), 512
    T, R, options = rng.random((n, 4, n)), rng.random((n, 4)), {}
    if kind == "the worst reward wins":
        R[0], R[1:, 3], T[:, 3, 0] = 50, -1, 100
    elif kind == "ties":
        R[:] = rng.random((n, 1))
    elif kind == "masks and ends":
        mask = (rng.random((n, 4)) < 0.1) | (np.arange(4) == 2)
        options = {"mask": mask, "terminal": np.arange(n) < 9}
    return adm.DiscreteMDP(T / T.sum(-1, keepdims=True), R, gamma, **options)


@pytest.mark.parametrize("kind", ["plain", "the worst reward wins", "ties", "masks and ends"])
def test_a_shortlist_of_actions_misses_nothing(kind):
    model = wide_rows(kind)
    solution = adm.solve(model)
    assert_within_bound(model, solution)
    if kind == "plain":
        assert solution.iterations <= 3
    if kind == "the worst reward wins":
        assert (solution.policy[1:] == 3).all()


@thorough
def test_a_sparse_shortlist_saves_backups_and_misses_nothing(precision, monkeypatch):
    monkeypatch.setattr(shortlist, "_LEAST_OUTCOMES", 0)
    monkeypatch.setattr(sparse_operator, "_LEAST_TRUSTED", 0)
    rng, shape = np.random.default_rng(0), (401, 8, 16)
    tables = rng.integers(401, size=shape), rng.dirichlet(np.ones(16), shape[:2])
    R, some = rng.random(shape[:2]), (rng.random(shape[:2]) < 0.5) | (np.arange(8) == 3)
    for rewards, mask, ends in (
        (R, R >= 0, 0),
        (1e-9 * R, some, 0),
        (R.round(), some, 0),
        (R, some, 9),
    ):
        model = adm.SparseMDP(*tables, rewards, 0.9, mask=mask, terminal=np.arange(401) < ends)
        solution = adm.solve(
            model, tol=(3e-5 if precision == "float32" else 1e-6) * 10 * rewards.max()
        )
        assert_within_bound(model, solution)
        assert ends or solution.iterations <= 4

    # A table that no constructor has seen is still audited.
    spoilt = eqx.tree_at(lambda each: each.probs, model, model.probs.at[300, 3, 0].add(0.1))
    with pytest.raises(RuntimeError, match="state 300, action 3"):
        adm.solve(spoilt, tol=1.0)


def test_a_large_table_with_one_bad_row_is_found_under_jit():
    model = wide_rows("plain")
    value = jax.jit(lambda T: adm.mdps.lookahead(adm.replace(model, T=T), model.start))
    for change in [-1.0, 1.0], [0.1, 0.0], [np.nan, 0.0]:
        with pytest.raises(RuntimeError, match="state 300, action 2"):
            value(model.T.at[300, 2, :2].add(jnp.array(change))).block_until_ready()


def line(n, moves, gamma):
    """Each action steps by -1, 0, 1 or 2 with its own chances. Costs grow with the state."""
    states = np.arange(n)[:, None, None]
    successors = np.broadcast_to(np.clip(states + np.arange(-1, 3), 0, n - 1), (n, 3, 4))
    rewards = -states[:, 0] / 100 - np.array([0, 1, 4])
    return adm.SparseMDP(successors, np.broadcast_to(moves, (n, 3, 4)), rewards, gamma)


QUEUE = [[0.2, 0.5, 0.3, 0], [0.35, 0.35, 0.3, 0], [0.6, 0.1, 0.3, 0]]
PERIODIC = [[0.5, 0, 0.5, 0], [0.6, 0, 0.4, 0], [0.9, 0, 0.1, 0]]
CONVEYOR = [[0, 0, 0, 1], [0, 0, 1, 0], [1, 0, 0, 0]]


@thorough
def test_extrapolation_shortens_a_slow_solve():
    model = line(2**14, QUEUE, 0.999)
    solution = adm.mdps.modified_policy_iteration(model)
    assert_within_bound(model, solution)
    # Plain sweeps, at most 100 a round, would need over 150 rounds: 0.999 ** 15_000 is 3e-7.
    assert solution.iterations < 75


@thorough
@pytest.mark.parametrize("n", [300, 2**14])
@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.999, pytest.param(0.9999, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "moves", [QUEUE, PERIODIC, CONVEYOR], ids=["queue", "periodic", "conveyor"]
)
@pytest.mark.sweep
def test_extrapolation_is_safe_on_chains_that_barely_mix(precision, n, gamma, moves):
    model = line(n, moves, gamma)
    assert_within_bound(model, adm.solve(model))
    assert_within_bound(model, adm.mdps.modified_policy_iteration(model))


@thorough
@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.9999])
@pytest.mark.parametrize("kind", ["plain", "the worst reward wins", "ties", "masks and ends"])
@pytest.mark.sweep
def test_a_shortlist_at_any_discount_and_precision(precision, gamma, kind):
    model = wide_rows(kind, gamma)
    assert_within_bound(model, adm.solve(model))


def test_joint_extremes_pass_nan_on(precision):
    values = np.linspace(-1, 2, 50_000, dtype=precision)
    spoilt = np.where(np.arange(50_000) == 123, np.nan, values)
    np.testing.assert_array_equal(jax.jit(extremes)(values, spoilt), [[-1, 2], [np.nan, np.nan]])


@pytest.mark.parametrize("shape", [(5, 3), pytest.param((3, 5), marks=thorough)])
def test_the_derivative_of_a_pseudo_inverse(shape):
    matrix, change = np.random.default_rng(0).normal(size=(2, *shape))
    ahead, behind = (np.linalg.pinv(matrix + h * change) for h in (1e-6, -1e-6))
    slope = jax.jit(lambda a, b: jax.jvp(pseudo_inverse, (a,), (b,))[1])(matrix, change)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-7)
