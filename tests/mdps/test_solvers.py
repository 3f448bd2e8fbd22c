"""Options, errors and the paths that only large models take."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, S, optimal_values, policy_values, random_case
from scipy import sparse

import admjax as adm
from admjax import mdps
from admjax.core._iteration import progress as _progress
from admjax.models._operators import base, build
from admjax.models._operators import listed as listing

CASE = random_case(4, terminal=1)
MODEL, BEST = CASE.sparse(0.9), optimal_values(CASE, 0.9).astype(float)
Q = np.where(CASE.mask, CASE.R + 0.9 * CASE.T @ BEST, -np.inf)


def sweep(U):
    return np.where(CASE.mask, CASE.R + 0.9 * CASE.T @ U, -np.inf).max(1)


def test_lookahead_greedy_policy_and_advantage():
    np.testing.assert_allclose(mdps.lookahead(MODEL, BEST), Q)
    np.testing.assert_allclose(mdps.advantage(MODEL, BEST), Q - BEST[:, None], atol=1e-9)
    np.testing.assert_allclose(
        policy_values(CASE, 0.9, mdps.greedy_policy(MODEL, BEST)).astype(float), BEST
    )
    with pytest.raises(RuntimeError, match="state 2 is not finite"):
        mdps.lookahead(MODEL, np.where(np.arange(S) == 2, np.nan, BEST))


def test_the_trace_holds_every_sweep():
    solution = mdps.value_iteration(MODEL, residual_tol=1e-3, trace=True)
    assert len(solution.trace.U) == solution.iterations
    U = np.zeros(S)
    for row, residual in zip(solution.trace.U, solution.trace.residual, strict=True):
        np.testing.assert_allclose(row, sweep(U), atol=1e-9)
        assert residual == pytest.approx(abs(sweep(U) - U).max())
        U = sweep(U)
    np.testing.assert_array_equal(solution.U, solution.trace.U[-1])


def test_the_trace_of_policy_iteration_holds_each_policy_and_its_values():
    worst = np.where(CASE.mask, Q, np.inf).argmin(1)
    trace = mdps.policy_iteration(CASE.dense(0.9), initial_policy=worst, trace=True).trace
    assert trace.policy[0].tolist() == worst.tolist()
    assert len(trace.U) > 1
    for U, policy in zip(trace.U, trace.policy, strict=True):
        np.testing.assert_allclose(U, policy_values(CASE, 0.9, policy).astype(float), atol=1e-9)


def test_the_trace_of_backward_induction_counts_steps_left():
    trace = mdps.backward_induction(MODEL, horizon=2, trace=True).trace
    np.testing.assert_allclose(trace.U, [sweep(np.zeros(S)), sweep(sweep(np.zeros(S)))])


def test_a_warm_start_at_the_answer_needs_one_sweep():
    assert mdps.value_iteration(MODEL, initial=BEST).iterations == 1


def test_the_linear_program_finds_the_optimum_by_itself():
    for seed in range(10):
        assert mdps.linear_program(random_case(seed).dense(0.9)).iterations == 1
    np.testing.assert_allclose(jax.jit(lambda: mdps.linear_program(CASE.dense(0.9)).U)(), BEST)


def test_max_seconds_returns_what_it_has_and_shows_progress(monkeypatch):
    shown = []
    monkeypatch.setattr(_progress._bar, "update", lambda label, done: shown.append(float(done)))
    swap = adm.SparseMDP([[[1]], [[0]]], np.ones((2, 1, 1)), [[1], [0]], 1 - 1e-9)
    solution = mdps.value_iteration(swap, max_seconds=0.05, progress=True)
    assert not solution.converged
    assert abs(solution.U[0] - 0.5e9) <= solution.error_bound
    shown.clear()
    assert mdps.value_iteration(
        adm.replace(swap, gamma=0.9), max_seconds=600, progress=True
    ).converged
    jax.effects_barrier()
    assert shown == sorted(shown)
    assert shown[0] < 0.1 < 0.9 < shown[-1]


def test_a_problems_own_horizon_is_the_default():
    model = adm.replace(MODEL, horizon=2)
    np.testing.assert_allclose(adm.solve(model).U, sweep(sweep(np.zeros(S))))
    with pytest.raises(ValueError, match="horizon of 2"):
        mdps.value_iteration(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": -1}, "tol must be one positive number"),
        ({"horizon": 0}, "horizon must be from 1"),
        ({"horizon": 3, "average": True}, "no horizon"),
        ({"horizon": 10**9}, "past the limit"),
        ({"initial": [0.0]}, "each of 6 states"),
        ({"max_iteration": 5}, "Did you mean 'max_iterations'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        adm.solve(MODEL, **options)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("probs", -0.5, "at state 1, action 2, the probabilities"),
        ("probs", np.nan, "at state 1, action 2, the probabilities"),
        ("successors", S, "at state 1, action 2, the probabilities"),
        ("rewards", np.inf, "reward at state 1, action 2"),
        ("start", 5.0, "start must be"),
        ("gamma", 1.5, "gamma must be in .* not 1.5"),
        ("_mask", False, "state 1 has no available action"),
    ],
)
def test_the_model_is_checked_again_on_the_device(field, value, message):
    model = adm.replace(MODEL, mask=np.ones((S, A), bool))
    table = getattr(model, field)
    at = 1 if field == "_mask" else (1, 2, 0)[: table.ndim]
    broken = eqx.tree_at(lambda model: getattr(model, field), model, table.at[at].set(value))
    with pytest.raises(RuntimeError, match=message):
        adm.solve(broken)
    solution = adm.solve(broken, throw=False)
    assert not solution.converged
    assert solution.error_bound == np.inf


def test_values_that_overflow_are_an_error():
    with pytest.raises(RuntimeError, match="too large for float64"):
        adm.solve(adm.replace(MODEL, rewards=np.full(MODEL.rewards.shape, 1e308)))


def test_a_huge_penalty_does_not_loosen_the_bound(float32):
    solution = adm.solve(adm.DiscreteMDP([[[1], [1]]], [[-1e30, 1]], 0.9))
    assert abs(solution.U[0] - 10) <= solution.error_bound < 1e-4


class Timid(adm.Agent):
    def act(self, key, memory, observation, available):
        return jnp.argmax(available), memory


class Counting(adm.Agent):
    def init(self, key, spec):
        return 0

    def act(self, key, memory, observation, available):
        return 0, memory + 1


def test_every_form_of_policy_is_evaluated_or_refused():
    first = CASE.mask.argmax(1)
    for policy in first, first.tolist(), Timid(), lambda key, s: jnp.asarray(first)[s]:
        np.testing.assert_allclose(
            adm.evaluate(MODEL, policy).U, policy_values(CASE, 0.9, first).astype(float)
        )
    with pytest.raises(ValueError, match="draws its actions"):
        adm.evaluate(MODEL, lambda key, s: jax.random.randint(key, (), 0, A))
    with pytest.raises(ValueError, match="memory that changes"):
        adm.evaluate(MODEL, Counting())
    with pytest.raises(RuntimeError, match="policy is not valid at state 3"):
        adm.evaluate(MODEL, np.where(np.arange(S) == 3, A, first))


def test_at_gamma_one_the_policy_earns_the_value(key):
    lake = adm.problems.frozen_lake(p_intended=1, gamma=1)
    solution = adm.solve(lake)
    for policy in (
        solution.policy,
        mdps.value_iteration(lake).policy,
        mdps.greedy_policy(lake, solution.U),
    ):
        runs = adm.rollout(lake, policy, key=key, steps=100)
        assert (solution.value, runs.returns[0], runs.lengths[0]) == pytest.approx((1, 1, 6))


def cycle(rewards, leave):
    """Go round, or leave for a terminal state."""
    n = len(rewards)
    successors = np.stack([(np.arange(n + 1) + 1) % n, np.full(n + 1, n)], 1)[..., None]
    R = np.stack([[*rewards, 0], np.full(n + 1, leave)], 1)
    return adm.SparseMDP(successors, np.ones((n + 1, 2, 1)), R, 1, terminal=np.arange(n + 1) == n)


@pytest.mark.parametrize("solver", [adm.solve, mdps.value_iteration, mdps.soft_value_iteration])
def test_a_periodic_cycle_that_pays_is_found_promptly(solver):
    solution = solver(cycle([3, -1, -1], leave=0), throw=False)
    assert not solution.converged
    assert solution.iterations <= 512
    with pytest.raises(RuntimeError, match="a cycle earns reward for ever"):
        solver(cycle([3, -1, -1], leave=0))


def test_soft_values_at_gamma_one():
    U = mdps.soft_value_iteration(cycle([-1, -1, -1], leave=0)).U
    np.testing.assert_allclose(U[:3], -np.log(1 - np.exp(-1)))
    with pytest.raises(RuntimeError, match="diverge"):
        mdps.soft_value_iteration(cycle([0, 0, 0], leave=-1))


def test_a_free_cycle_does_not_hold_values_up():
    assert adm.solve(cycle([0, 0, 0], leave=-1)).U.tolist() == [0, 0, 0, 0]
    with pytest.raises(RuntimeError, match="no policy earns"):
        mdps.value_iteration(cycle([0, 0, 0], leave=-1), initial=[5, 5, 5, 0])


def test_the_average_of_a_periodic_chain():
    swap = adm.DiscreteMDP([[[0, 1]], [[1, 0]]], [[1], [3]], 1)
    solution = mdps.relative_value_iteration(swap)
    assert (solution.gain, *solution.U) == pytest.approx((2, 0, 1))
    np.testing.assert_allclose(mdps.occupancy(swap, [0, 0], average=True), 0.5)
    with pytest.raises(RuntimeError, match="average=True"):
        adm.solve(swap)


def test_the_gain_is_certified_despite_unreachable_states():
    walled = adm.solve(adm.problems.four_room(keep_walls=True), average=True)
    assert abs(walled.gain - 0.0748694) < 1e-6
    assert walled.error_bound < 1e-8
    assert walled.gains[0] == pytest.approx(0, abs=1e-9)


@pytest.mark.thorough
def test_rows_with_overflow():
    n, rng = 400, np.random.default_rng(0)
    ring = sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n)
    jump = sparse.vstack([rng.dirichlet(np.ones(n), 2), sparse.eye_array(n - 2, n)])
    model = adm.models.from_scipy([ring, jump], rng.random((n, 2)), 0.9)
    assert model.overflow is not None
    dense = adm.solve(adm.models.to_dense(model))
    for solver in adm.solve, mdps.gauss_seidel_value_iteration:
        np.testing.assert_allclose(solver(model).U, dense.U, rtol=3e-8)


def test_a_slow_dense_model_takes_linear_solves():
    n = 80
    model = adm.DiscreteMDP(np.roll(np.eye(n), 1, 1)[:, None], np.eye(n, 1), 0.99999)
    solution = mdps.modified_policy_iteration(model)
    assert solution.U[0] == pytest.approx(1 / (1 - 0.99999**n))
    assert solution.iterations < 6


@pytest.mark.thorough
@pytest.mark.parametrize("stored", [0, 10**6])
def test_a_problem_too_large_to_tabulate(monkeypatch, stored):
    monkeypatch.setattr(build, "_MOST_TABULATED", 0)
    monkeypatch.setattr(listing, "_MOST_STORED_OUTCOMES", stored)
    monkeypatch.setattr(base, "_CHUNK_OUTCOMES", 15)

    class Fresh(type(CASE.table_free(0.9))):
        """A type of its own, so that no earlier compilation is reused."""

    def value(scale):
        problem = Fresh(*map(jnp.asarray, CASE._replace(rewards=scale * CASE.rewards)), 0.9)
        return adm.solve(problem).value

    assert jax.value_and_grad(value)(jnp.float64(1)) == pytest.approx((BEST.mean(), BEST.mean()))


@pytest.mark.parametrize(("ends", "unit"), [(0, 1.0), (50, 1e-60), (0, 1e60)])
def test_a_large_model_loses_nothing_to_float32_sweeps(key, ends, unit):
    model = adm.problems.garnet(key, 2**14, 3, 4, 0.99)
    model = adm.replace(model, rewards=unit * model.rewards, terminal=np.arange(2**14) < ends)
    solution = adm.solve(model, tol=1e-10 * unit)
    U = np.asarray(solution.U)
    swept = model.R + 0.99 * (model.probs * U[model.successors]).sum(-1)
    assert abs(swept.max(1) - U).max() <= 2e-12 * unit
    # Each round sweeps up to 96 times, and 0.99 ** (96 * 30) is below 1e-12.
    assert solution.iterations < 40


def test_average_must_be_a_flag():
    with pytest.raises(TypeError, match="average must be True or False"):
        adm.solve(MODEL, average="false")


@pytest.mark.thorough
def test_occupancy_and_backward_induction_take_the_shared_options():
    endless = adm.DiscreteMDP([[[1.0]]], [[1.0]], 1.0)
    assert np.isnan(mdps.occupancy(endless, [0], throw=False)).all()
    assert not mdps.backward_induction(MODEL, horizon=10**5, max_seconds=1e-6).converged
