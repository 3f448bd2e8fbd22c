"""On random MDPs, every solver and representation agrees with brute force within its bound."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reference import (
    A,
    K,
    S,
    all_policies,
    gains_of,
    optimal_values,
    policy_values,
    random_case,
    totals_of,
)

import admjax as adm
from admjax import mdps

seeds = st.integers(0, 10**6)
discounts = st.sampled_from([0.0, 0.5, 0.9, 0.99, 0.999])
many = settings(max_examples=60)

PAIRINGS = [
    (adm.solve, "dense"),
    (adm.solve, "sparse"),
    (adm.solve, "table_free"),
    (mdps.modified_policy_iteration, "dense"),
    (mdps.modified_policy_iteration, "sparse"),
    (mdps.value_iteration, "sparse"),
    (mdps.gauss_seidel_value_iteration, "dense"),
    (mdps.policy_iteration, "sparse"),
    (mdps.linear_program, "dense"),
]


def error(found, truth):
    return float(np.max(abs(np.asarray(found, np.longdouble) - truth)))


@pytest.mark.parametrize(("solver", "form"), PAIRINGS)
@many
@given(seeds, discounts)
@example(seed=646, gamma=0.999)  # Rounding holds a periodic chain in a cycle.
def test_discounted(precision, solver, form, seed, gamma):
    case = random_case(seed)
    solution, U = solver(getattr(case, form)(gamma)), optimal_values(case, gamma)
    bound = float(solution.error_bound)
    assert solution.converged
    assert solution.U.dtype == precision
    assert error(solution.U, U) <= bound
    Q = case.R + gamma * case.T @ U
    used = case.mask & ~case.terminal[:, None]
    assert (
        error(solution.Q[used], Q[used])
        <= bound + 8 * np.finfo(precision).eps * abs(case.rewards).max()
    )
    assert np.isneginf(solution.Q[~case.mask]).all()

    scale = max(abs(U).max(), abs(case.rewards).max())
    assert bound <= scale * (2e-8 if precision == "float64" else 3e-6 / (1 - gamma))
    assert case.mask[np.arange(S), solution.policy].all()
    assert error(policy_values(case, gamma, solution.policy), U) <= 6 * bound + 2e-8 * scale


@pytest.mark.parametrize("solver", [adm.solve, mdps.value_iteration])
@many
@given(seeds, discounts, st.integers(1, 30), st.sampled_from([1e-1, 1e-3, 1e-5, 1e-12]))
def test_the_bound_holds_however_the_solve_ends(precision, solver, seed, gamma, cap, tol):
    case = random_case(seed)
    initial = np.random.default_rng(seed).normal(size=S) * 10.0 ** (seed % 5)
    options = {"tol": tol, "initial": initial, "max_iterations": cap, "throw": False}
    solution = solver(case.sparse(gamma), **options)
    assert error(solution.U, optimal_values(case, gamma)) <= solution.error_bound
    assert not solution.converged or solution.error_bound <= tol


@pytest.mark.parametrize(
    ("evaluate", "form"), [(adm.evaluate, "dense"), (mdps.iterative_policy_evaluation, "sparse")]
)
@many
@given(seeds, discounts)
def test_evaluating_a_stochastic_policy(precision, evaluate, form, seed, gamma):
    case = random_case(seed)
    weights = np.random.default_rng(seed).random((S, A)) * case.mask
    policy = weights / weights.sum(1, keepdims=True)
    solution = evaluate(getattr(case, form)(gamma), policy)
    assert error(solution.U, policy_values(case, gamma, policy)) <= solution.error_bound


REWARDS_AT_ONE = {
    "costs": lambda rng: -rng.random((S, A, K)) - 0.1,
    "free cycles": lambda rng: -1.0 * rng.integers(0, 2, (S, A, 1)).repeat(K, 2),
    "mixed": lambda rng: rng.normal(-1, 1, (S, A, 1)).repeat(K, 2) * (rng.random((S, A, 1)) < 0.6),
}


@pytest.mark.parametrize(
    ("solver", "form"),
    [
        (adm.solve, "dense"),
        (adm.solve, "sparse"),
        (mdps.modified_policy_iteration, "dense"),
        (mdps.modified_policy_iteration, "sparse"),
        (mdps.value_iteration, "sparse"),
    ],
)
@many
@given(seeds, st.sampled_from(list(REWARDS_AT_ONE)))
@example(seed=50, kind="mixed")  # A periodic cycle pays, and a free loop ties with it.
@example(seed=166, kind="mixed")
@example(seed=1007, kind="mixed")  # Episodes are long, so each sweep gains little.
def test_undiscounted(precision, solver, form, seed, kind):
    case = random_case(seed, terminal=1, rewards=REWARDS_AT_ONE[kind])
    policies, T, R = all_policies(case)
    best_gain, U = gains_of(T, R).max(0), totals_of(T, R).max(0)
    model = getattr(case, form)(1.0)
    if abs(best_gain).max() > 1e-9:
        with pytest.raises(RuntimeError, match=r"diverge.*average=True.*horizon="):
            solver(model)
        return
    try:
        solution = solver(model)
    except RuntimeError as failure:
        # From zero, sweeps can be held up by a free cycle only where rewards have both signs.
        assert (solver, kind) == (mdps.value_iteration, "mixed")
        assert "no policy earns" in str(failure)
        return
    close = (1e-8 if precision == "float64" else 1e-3) * (1 + abs(U).max())
    assert error(solution.U, U) <= min(solution.error_bound + 1e-13, close)
    earned = totals_of(T, R)[(policies == np.asarray(solution.policy)).all(1)][0]
    assert error(earned, U) <= close


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("swept", [False, True])
@many
@given(seeds)
def test_average(precision, swept, form, seed):
    case = random_case(seed)
    policies, T, R = all_policies(case)
    gains = gains_of(T, R)
    model = getattr(case, form)(0.5)
    solution = mdps.relative_value_iteration(model) if swept else adm.solve(model, average=True)
    scale = abs(case.R).max()
    close = (1e-7 if precision == "float64" else 2e-3) * scale
    assert error(solution.gains, gains.max(0)) <= close
    assert error(solution.gain, gains.max(0).mean()) <= solution.error_bound + 1e-14 * scale
    assert error(gains[(policies == np.asarray(solution.policy)).all(1)][0], gains.max(0)) <= close


@pytest.mark.parametrize("form", ["dense", "sparse"])
@many
@given(seeds, st.sampled_from([0.5, 0.99, 1.0]))
def test_finite_horizon(precision, form, seed, gamma):
    case, U = random_case(seed), np.zeros(S, np.longdouble)
    for _ in range(40):
        U = np.where(case.mask, case.R + gamma * case.T @ U, -np.inf).max(1)
    model = getattr(case, form)(gamma)
    solution = adm.solve(model, horizon=40)
    assert error(solution.U, U) <= solution.error_bound
    evaluated = adm.evaluate(model, solution.policy)
    assert error(evaluated.U, U) <= solution.error_bound + evaluated.error_bound


@many
@given(seeds, st.sampled_from([0.5, 0.9, 0.99]), st.sampled_from([0.01, 1.0, 30.0]))
def test_soft_values_are_the_reward_and_entropy_of_their_own_softmax(precision, seed, gamma, heat):
    case = random_case(seed)
    solution = mdps.soft_value_iteration(case.sparse(gamma), temperature=heat)
    U = np.asarray(solution.U, np.longdouble)
    for _ in range(5):  # Newton's method, from the answer.
        Q = np.where(case.mask, case.R + gamma * case.T @ U, -np.inf)
        logs = (Q - Q.max(1, keepdims=True)) / heat
        logs -= np.log(np.exp(logs).sum(1, keepdims=True))
        bonus = np.where(case.mask, -heat * logs, 0)[..., None]
        U = policy_values(case._replace(rewards=case.rewards + bonus), gamma, np.exp(logs))
    assert error(solution.U, U) <= solution.error_bound
    assert not solution.policy[~case.mask].any()
    assert jnp.allclose(solution.policy.sum(1), 1, atol=1e-5)


@settings(max_examples=20)
@given(seeds, st.sampled_from([0.5, 0.99]))
def test_occupancy_solves_the_flow_equations(seed, gamma):
    case = random_case(seed)
    policy = case.mask / case.mask.sum(1, keepdims=True)
    T = np.einsum("sa,sat->st", policy, case.T)
    visits = np.linalg.solve(np.eye(S) - gamma * T.T, np.full(S, 1 / S)) * ~case.terminal
    found = mdps.occupancy(case.sparse(gamma), adm.RandomPolicy())
    np.testing.assert_allclose(found, visits[:, None] * policy, atol=1e-6)
