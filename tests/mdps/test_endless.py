"""Dead ends, cycles that pay, and chains that mix slowly, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import mdps

pytestmark = pytest.mark.usefixtures("float32")
thorough = pytest.mark.thorough
on_host_and_device = pytest.mark.parametrize("solve", [adm.solve, mdps.modified_policy_iteration])


def walk(successors, rewards, start=0):
    """Four states with two sure actions each. The last is terminal."""
    moves = np.array([*successors, [3, 3]])[..., None]
    rewards = jnp.array([*rewards, [0, 0]], float)
    return adm.SparseMDP(moves, np.ones((4, 2, 1)), rewards, 1, start=start, terminal=[0, 0, 0, 1])


def ledge(cost=1.0, pit=-1.0, start=0):
    """Two steps lead to the goal, and the other action falls into state 2 for ever."""
    return walk([[2, 1], [2, 3], [2, 2]], [[5, -cost], [5, -cost], [pit, pit]], start)


@pytest.mark.parametrize(
    "solver",
    [
        adm.solve,
        mdps.modified_policy_iteration,
        pytest.param(mdps.value_iteration, marks=thorough),
        pytest.param(mdps.gauss_seidel_value_iteration, marks=thorough),
        pytest.param(mdps.policy_iteration, marks=thorough),
        pytest.param(mdps.linear_program, marks=thorough),
        pytest.param(mdps.soft_value_iteration, marks=thorough),
        pytest.param(lambda m: adm.validation.robust_dynamic_programming([m, m]), marks=thorough),
    ],
)
def test_a_dead_end_that_the_start_can_avoid_is_worth_minus_infinity(solver):
    solution = solver(ledge())
    assert solution.value == -2
    assert solution.U.tolist() == [-2, -1, -np.inf, 0]
    assert solution.Q[:3].tolist() == [[-np.inf, -2], [-np.inf, -1], [-np.inf, -np.inf]]
    assert np.isfinite(solution.policy).all()
    with pytest.raises(RuntimeError, match="from state 2 the episode never ends"):
        solver(ledge(start=2))
    with pytest.raises(RuntimeError, match="diverge"):
        solver(ledge(pit=1.0))


@thorough
def test_other_calls_take_a_dead_end():
    U = adm.solve(ledge()).U
    assert mdps.greedy_policy(ledge(), U)[:2].tolist() == [1, 1]
    assert mdps.advantage(ledge(), U)[:3].tolist() == [[-np.inf, 0], [-np.inf, 0], [0, 0]]
    assert adm.solve(ledge(), initial=U).value == -2
    assert adm.evaluate(ledge(), [1, 1, 0, 0]).Q[0].tolist() == [-np.inf, -2]
    assert mdps.occupancy(ledge(), [1, 1, 0, 0]).sum(1).tolist() == [1, 1, 0, 0]
    for solver in adm.solve, mdps.soft_value_iteration:
        assert jax.grad(lambda cost, solver=solver: solver(ledge(cost)).value)(1.0) == -2


@on_host_and_device
def test_an_endless_cycle_is_a_dead_end_only_if_it_loses(solve):
    def swing(back):
        return walk([[3, 1], [2, 2], [1, 1]], [[-1, 0], [1, 1], [back, back]])

    assert solve(swing(-3)).U.tolist() == [-1, -np.inf, -np.inf, 0]
    for back in -1, -0.5:
        with pytest.raises(RuntimeError, match="diverge"):
            solve(swing(back))


@pytest.mark.parametrize("prize", [1e7, 1e12])
@pytest.mark.parametrize("rewards", [(1, 0), (3, -2), (1000, -999)])
@on_host_and_device
def test_a_cycle_that_pays_is_found_beside_a_large_prize(solve, prize, rewards):
    model = walk([[1, 3], [0, 3], [3, 3]], [[rewards[0], prize], [rewards[1], prize], [0, 0]])
    with pytest.raises(RuntimeError, match="a cycle earns reward for ever"):
        solve(model)
    best = adm.solve(model, average=True)
    assert abs(best.gain - 0.5) <= best.error_bound < 1e-2
    assert best.policy[:2].tolist() == [0, 0]


@on_host_and_device
def test_a_cycle_that_only_gives_back_is_no_divergence(solve):
    model = walk([[1, 3], [0, 3], [3, 3]], [[2, 1e7], [-2, 1e7], [0, 0]])
    assert solve(model).value == pytest.approx(1e7 + 2, abs=2)


def repair(failure):
    """Up nine tenths of the time, however rare the failures are."""
    T = jnp.array([[[1 - failure, failure]], [[9 * failure, 1 - 9 * failure]]])
    return adm.DiscreteMDP(T, [[1.0], [0.0]], 1.0)


@pytest.mark.parametrize("failure", [1e-4, 1e-7, 1e-12])
def test_the_gain_of_a_chain_that_barely_mixes(failure):
    best = adm.solve(repair(failure), average=True)
    assert abs(best.gain - 0.9) <= best.error_bound < 1e-4
    assert best.U[1] == pytest.approx(-0.1 / failure, rel=1e-3)


@thorough
def test_a_chain_that_barely_mixes_has_its_shares_but_is_refused_under_jit():
    shares = mdps.occupancy(repair(1e-7), [0, 0], average=True)
    np.testing.assert_allclose(shares, [[0.9], [0.1]], rtol=1e-6)
    with pytest.raises(RuntimeError, match="mixes slowly"):
        jax.jit(lambda p: adm.solve(repair(p), average=True).gain)(1e-7).block_until_ready()


@thorough
def test_a_large_model_has_its_gain_beside_an_unreachable_penalty(key):
    model, n = adm.problems.garnet(key, 20_000, 3, 4, 0.9), 20_000
    successors = np.minimum(model.successors, n - 2)
    successors[-1], plain = n - 1, np.array(model.R)
    gains = [
        adm.solve(adm.SparseMDP(successors, model.probs, R, 1, start=0), average=True).gain
        for R in (plain, np.where(np.arange(n)[:, None] == n - 1, -1e9, plain))
    ]
    np.testing.assert_allclose(*gains, rtol=1e-6)


@thorough
def test_a_leak_that_rounding_would_stop_is_refused_by_sweeps():
    probs, rewards = [[[1 - 1e-7, 1e-7]], [[1, 0]]], [[[0, 1]], [[0, 0]]]
    leak = adm.SparseMDP([[[0, 1]], [[1, 1]]], probs, rewards, 1, terminal=[False, True])
    with pytest.raises(RuntimeError, match="too long"):
        mdps.modified_policy_iteration(leak)
    best = adm.solve(leak)
    assert abs(best.U[0] - 1) <= best.error_bound < 1e-5


@on_host_and_device
def test_a_discount_too_near_one_is_refused_unless_episodes_are_short(solve):
    with pytest.raises(RuntimeError, match="rounding in float32"):
        solve(adm.replace(ledge(), gamma=1 - 1e-7))
    short = adm.replace(ledge(pit=0.0), gamma=1 - 1e-6)
    assert solve(short).value == pytest.approx(5)


def queue(holding, gamma):
    """Faster service costs more. `holding` is the cost of each length."""
    lengths, service = np.arange(64)[:, None], np.array([0.2, 0.3, 0.4, 0.6])
    stay, up, down = (np.eye(64)[np.clip(lengths + step, 0, 63)] for step in (0, 1, -1))
    T = 0.3 * up + service[:, None] * down + (0.7 - service[:, None]) * stay
    R = -holding[:, None] - np.array([0, 1, 3, 9])
    return T, R, adm.DiscreteMDP(T, R, gamma, start=0)


@thorough
@on_host_and_device
def test_a_queue_with_a_huge_penalty_at_a_discount_near_one(solve):
    T, R, model = queue(np.arange(64) + 3e8 * (np.arange(64) == 63), 0.99999)
    policy = np.full(64, 3)
    for _ in range(20):
        U = np.linalg.solve(np.eye(64) - 0.99999 * T[range(64), policy], R[range(64), policy])
        policy = (R + 0.99999 * T @ U).argmax(1)
    np.testing.assert_allclose(solve(model).U, U, rtol=0.02)


@thorough
def test_large_costs_in_rare_states_do_not_hide_a_swamped_gain():
    _, _, model = queue(np.arange(64.0) ** 4, 1)
    # At full speed the length is geometric, with a fourth moment of 75. An empty queue saves 9.
    assert adm.solve(model, average=True).gain == pytest.approx(-75 - 9 / 2)
    with pytest.raises(RuntimeError, match="leaves the gain uncertain"):
        jax.jit(lambda model: adm.solve(model, average=True).gain)(model).block_until_ready()


@thorough
@on_host_and_device
def test_the_gamblers_ruin_over_long_episodes(solve):
    money = np.arange(2001)
    successors = np.clip(money[:, None, None] + np.array([1, -1]), 0, 2000)
    probs, won = np.broadcast_to([0.49, 0.51], successors.shape), 1.0 * (successors == 2000)
    ruin = adm.SparseMDP(successors, probs, won, 1, terminal=money % 2000 == 0, start=1900)
    assert solve(ruin).value == pytest.approx((0.49 / 0.51) ** 100, rel=2e-3)


@thorough
@pytest.mark.parametrize("cost", [1e-9, 1e-10, 1e-12])
@on_host_and_device
def test_costs_that_vanish_beside_the_prize_still_leave_a_way_to_it(solve, cost):
    cliff = ["SHHHHHHG", *["F" * 8] * 7]
    lake = adm.models.to_dense(adm.problems.frozen_lake(cliff, p_intended=0.8, gamma=1))
    solution = solve(adm.replace(lake, rewards=lake.R - cost))
    assert solution.value == pytest.approx(1, abs=1e-3)
    assert adm.evaluate(lake, solution.policy).value == pytest.approx(1, abs=1e-3)
