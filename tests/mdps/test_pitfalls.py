"""Small inputs on which other libraries have gone wrong, through every solver."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import mdps

SOLVERS = [
    adm.solve,
    mdps.value_iteration,
    mdps.gauss_seidel_value_iteration,
    mdps.policy_iteration,
    functools.partial(mdps.modified_policy_iteration, sweeps=3),
    mdps.linear_program,
]
every_solver = pytest.mark.parametrize("solver", SOLVERS)


def padded(T, R, gamma, *, terminal=(), forbidden=()):
    """The model with its last action repeated and free terminal states added, to one shape."""
    T, R = np.array(T, float), np.array(R, float)
    n, actions = len(T), np.minimum(np.arange(2), R.shape[1] - 1)
    T = np.pad(T[:, actions], ((0, 3 - n), (0, 0), (0, 3 - n)))
    ends, mask = np.isin(np.arange(3), terminal) | (np.arange(3) >= n), np.ones((3, 2), bool)
    mask[0, list(forbidden)] = False
    R = np.pad(R[:, actions], ((0, 3 - n), (0, 0)))
    successors = np.broadcast_to(np.arange(3), T.shape)
    dense = adm.DiscreteMDP(T, R, gamma, terminal=ends, mask=mask, start=0)
    return dense, adm.SparseMDP(successors, T, R, gamma, terminal=ends, mask=mask, start=0)


SWAP = [[[0, 1]], [[1, 0]]]
CASES = {
    "settled span": (
        padded([[[0.6, 0.4]], [[0.4, 0.6]]], [[1], [3]], 0.99),
        [198.753117, 201.246883],
        0,
    ),
    "periodic": (padded(SWAP, [[2], [2]], 0.9), [20, 20], 0),
    "no reward": (padded(SWAP, [[0], [0]], 0.9), [0, 0], 0),
    "slow": (padded([[[1]]], [[1]], 0.999), [1000], 0),
    "masked": (padded([[[1], [1]]], [[-1, 0]], 0.9, forbidden=[1]), [-10], 0),
    "paying terminal": (padded([[[0, 1]], [[0, 1]]], [[1], [5]], 0.9, terminal=[1]), [1, 0], 0),
    "rounded tie": (padded([[[1], [1]]], [[0.3, 0.1 + 0.2]], 0.9), [3], 0),
    "exact tie": (padded([[[1], [1]]], [[0.3, 0.3]], 0.9), [3], 0),
}


@every_solver
@pytest.mark.parametrize("name", CASES)
def test_small_discounted_models(solver, name):
    models, U, action = CASES[name]
    for model in models:
        solution = solver(model)
        np.testing.assert_allclose(solution.U[: len(U)], U, rtol=2e-8, atol=1e-6)
        assert solution.policy[0] == action


@pytest.mark.parametrize("solver", [adm.solve, mdps.value_iteration])
def test_a_small_span_is_not_a_settled_value(solver):
    model = adm.DiscreteMDP([[[0.6, 0.4]], [[0.4, 0.6]]], [[1], [3]], 0.99)
    np.testing.assert_allclose(solver(model, tol=1e-6).U, [198.753117, 201.246883], atol=2e-6)


def test_a_capped_solve_is_marked_under_jit_and_vmap():
    def capped(reward):
        model = adm.DiscreteMDP(jnp.ones((1, 1, 1)), reward.reshape(1, 1), 0.999)
        return mdps.value_iteration(model, residual_tol=1e-6, max_iterations=100, throw=False)

    solution = jax.jit(jax.vmap(capped))(jnp.array([1.0, 0.0]))
    assert solution.converged.tolist() == [False, True]
    assert solution.U[0, 0] == pytest.approx(95.207853, abs=1e-6)
    assert solution.residual[0] == pytest.approx(0.999**99)
    assert solution.error_bound[0] >= 1000 - solution.U[0, 0]


def test_float32_claims_no_more_than_it_can(float32):
    model = adm.DiscreteMDP([[[1]]], [[1]], 0.999)
    stalled = mdps.value_iteration(model, residual_tol=1e-9)
    assert stalled.residual == 0
    assert 0 < abs(stalled.U[0] - 1000) <= stalled.error_bound < 1
    with pytest.raises(RuntimeError, match=r"rounding in float32.*jax_enable_x64"):
        adm.solve(model, tol=1e-6)


STAY_OR_ADVANCE = [
    [[1, 0, 0], [0.5, 0.5, 0]],
    [[0, 1, 0], [0, 0.5, 0.5]],
    [[0, 0, 1], [0, 0, 1]],
]


@every_solver
@pytest.mark.parametrize("terminal", [[2], []])
def test_a_policy_that_never_ends_is_not_in_the_way(solver, terminal):
    model, _ = padded(STAY_OR_ADVANCE, [[-1, -1], [-1, -1], [0, 0]], 1, terminal=terminal)
    solution = solver(model)
    np.testing.assert_allclose(solution.U, [-4, -2, 0], atol=1e-9)
    assert abs(solution.U[0] + 4) <= solution.error_bound < 1e-8
    assert solution.policy[:2].tolist() == [1, 1]


def test_a_policy_that_never_ends_has_no_value():
    model, _ = padded(STAY_OR_ADVANCE, [[-1, -1], [-1, -1], [0, 0]], 1)
    with pytest.raises(RuntimeError, match="from state 0 the episode never ends"):
        adm.evaluate(model, [0, 0, 0])
    assert mdps.policy_iteration(model, initial_policy=[0, 0, 0]).U.tolist() == [-4, -2, 0]


@pytest.mark.thorough
def test_an_unavailable_action_has_no_weight_and_no_nan(key):
    model, _ = CASES["masked"][0]

    def soft(reward):
        solution = mdps.soft_value_iteration(adm.replace(model, rewards=model.rewards * reward))
        return solution.value + solution.policy.sum(), solution.policy

    slope, policy = jax.grad(soft, has_aux=True)(1.0)
    assert slope == pytest.approx(-10)
    assert policy[0].tolist() == [1, 0]
    assert mdps.greedy_policy(model, jnp.zeros(3))[0] == 0
    assert not adm.rollout(model, adm.RandomPolicy(), key=key, steps=50, record=True).actions.any()


@pytest.mark.thorough
def test_a_terminal_state_pays_nothing_in_rollouts_or_horizons(key):
    for model in CASES["paying terminal"][0]:
        assert adm.rollout(model, [0, 0, 0], key=key, steps=9).returns.tolist() == [1]
        assert adm.solve(model, horizon=9).U.tolist() == [1, 0, 0]


@pytest.mark.thorough
def test_a_long_ring_is_never_made_dense():
    n = 200_000
    successors = ((np.arange(n) + 1) % n).reshape(n, 1, 1)
    ring = adm.SparseMDP(successors, np.ones((n, 1, 1)), np.eye(n, 1), 0.9)
    solution = adm.solve(ring)
    np.testing.assert_allclose(solution.U[np.array([0, -1, -2])], [1, 0.9, 0.81], atol=1e-7)
    assert not mdps.greedy_policy(ring, solution.U).any()


def test_ties_settle_at_once_and_alike_under_jit():
    for name in "rounded tie", "exact tie":
        model = CASES[name][0][0]
        assert mdps.policy_iteration(model).iterations <= 2
    model = CASES["rounded tie"][0][0]
    assert jax.jit(lambda: adm.solve(model).policy)()[0] == 0


def test_derivatives_of_one_state():
    def value(reward, gamma):
        return adm.solve(adm.DiscreteMDP(jnp.ones((1, 1, 1)), [[reward]], gamma)).value

    assert jax.grad(value, (0, 1))(1.0, 0.9) == pytest.approx((10, 100))


@pytest.mark.thorough
def test_new_numbers_compile_nothing(compilations):
    rng = np.random.default_rng(0)
    T = rng.dirichlet(np.ones(4), (4, 2))
    for call in range(200):
        model = adm.DiscreteMDP(T, rng.normal(size=(4, 2)), rng.uniform(0.1, 0.99))
        solution = adm.solve(model, tol=rng.uniform(1e-6, 1e-3), max_iterations=100 + call)
        adm.rollout(model, solution.policy, key=jax.random.key(call), steps=5)
        if call == 0:
            assert compilations
            compilations.clear()
            live = len(jax.live_arrays())
    assert not compilations
    assert len(jax.live_arrays()) <= live + 20
