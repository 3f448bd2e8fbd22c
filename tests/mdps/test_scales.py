"""With the default tolerance, every state is accurate on its own scale, whatever others hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rational import ALMOST_ONE, best_values, policy_values, wild_case
from reference import A, S, savings

import admjax as adm
from admjax import mdps

thorough = pytest.mark.thorough
seeds = st.integers(0, 10**6)
many = settings(max_examples=40)
solve_average = functools.partial(adm.solve, average=True)
SHARES = {"float32": 1e-3, "float64": 1e-5}


def assert_close(found, truth, sizes, share, case):
    """A value that is negligible beside every reward need only stay so."""
    smallest = abs(case.R[case.R != 0]).min(initial=1)
    allowed = share * (sizes.astype(float) + 1e-11 * smallest)
    errors = abs(np.asarray(found, float) - truth.astype(float))
    assert (errors <= allowed).all(), (found, truth.astype(float))


@pytest.mark.parametrize(
    ("solver", "form"),
    [
        (adm.solve, "dense"),
        (adm.solve, "sparse"),
        (mdps.modified_policy_iteration, "dense"),
        (mdps.modified_policy_iteration, "sparse"),
        pytest.param(adm.solve, "table_free", marks=thorough),
        pytest.param(mdps.value_iteration, "sparse", marks=thorough),
        pytest.param(mdps.gauss_seidel_value_iteration, "dense", marks=thorough),
        pytest.param(mdps.policy_iteration, "sparse", marks=thorough),
        pytest.param(mdps.linear_program, "dense", marks=thorough),
    ],
)
@many
@given(seeds, st.sampled_from([0.0, 0.5, 0.9, 0.99]))
def test_discounted(precision, solver, form, seed, gamma):
    case = wild_case(seed)
    solution, (U, sizes) = solver(getattr(case, form)(gamma)), best_values(case, gamma)
    assert_close(solution.U, U, sizes, SHARES[precision], case)
    earned, own_sizes = policy_values(case, gamma, solution.policy)
    assert_close(earned, U, np.maximum(sizes, own_sizes), SHARES[precision], case)
    assert abs(np.asarray(solution.U, float) - U).max() <= float(solution.error_bound)
    assert abs(float(solution.value) - U.mean()) <= float(solution.error_bound)


@pytest.mark.parametrize("form", [pytest.param("dense", marks=thorough), "sparse"])
@many
@given(seeds, st.sampled_from([0.5, 0.99]))
def test_evaluation(precision, form, seed, gamma):
    case = wild_case(seed)
    policy = case.mask.argmax(1)
    truth = policy_values(case, gamma, policy)
    for cap in None, 10**6:  # A cap keeps the solve on the device.
        found = adm.evaluate(getattr(case, form)(gamma), policy, max_iterations=cap).U
        assert_close(found, *truth, SHARES[precision], case)


@pytest.mark.parametrize(
    ("solver", "form"),
    [
        (adm.solve, "dense"),
        (adm.solve, "sparse"),
        (mdps.modified_policy_iteration, "dense"),
        (mdps.modified_policy_iteration, "sparse"),
        pytest.param(mdps.policy_iteration, "sparse", marks=thorough),
    ],
)
@many
@given(seeds, st.sampled_from([None, -1]))
def test_total_reward(precision, solver, form, seed, sign):
    case = wild_case(seed, terminal=1, rare=0.1, sign=sign)
    U, sizes = best_values(case, ALMOST_ONE)
    model, lost = adm.replace(getattr(case, form)(1.0), start=0), U < -1e40
    if (U > 1e40).any():
        with pytest.raises(RuntimeError, match="diverge"):
            solver(model)
        return
    solution = solver(model)
    assert (np.isneginf(solution.U) == lost).all()
    found, earned = np.asarray(solution.U), policy_values(case, ALMOST_ONE, solution.policy)[0]
    for values in found, earned:
        assert_close(values[~lost], U[~lost], sizes[~lost], SHARES[precision], case)
    assert abs(found[~lost].astype(float) - U[~lost]).max() <= float(solution.error_bound) + 1e-50


@pytest.mark.parametrize("form", [pytest.param("dense", marks=thorough), "sparse"])
@pytest.mark.parametrize("solver", [solve_average, mdps.relative_value_iteration])
@many
@given(seeds, st.sampled_from([0.1, 1e-9]))
def test_average_reward(precision, solver, form, seed, rare):
    case = wild_case(seed, rare=rare)
    gains, sizes = best_values(case, ALMOST_ONE) * (1 - ALMOST_ONE)
    solution = solver(getattr(case, form)(1.0))
    earned, own_sizes = policy_values(case, ALMOST_ONE, solution.policy) * (1 - ALMOST_ONE)
    for found in solution.gains, earned:
        assert_close(found, gains, np.maximum(sizes, own_sizes), SHARES[precision], case)
    assert abs(float(solution.gain) - gains.mean()) <= float(solution.error_bound) + 1e-40


CRITERIA = {
    "discounted": (0.9, adm.solve, "U"),
    "total": (1.0, adm.solve, "U"),
    "average": (1.0, solve_average, "gains"),
    "horizon": (1.0, functools.partial(adm.solve, horizon=40), "U"),
}


def solved(case, criterion):
    gamma, solver, field = CRITERIA[criterion]
    start = np.argmax(case.terminal)
    return np.asarray(getattr(solver(adm.replace(case.sparse(gamma), start=start)), field))


@pytest.mark.parametrize("criterion", CRITERIA)
@settings(max_examples=15)
@given(seeds, st.sampled_from([1e-12, 1e12]))
def test_invariances(precision, criterion, seed, factor):
    case = wild_case(seed, terminal=1, rare=0.1, sign=-1)
    # Nothing leads to the last state.
    case = case._replace(successors=case.successors % (S - 1))
    values, rtol = solved(case, criterion), 2 * SHARES[precision]
    same = functools.partial(np.testing.assert_allclose, rtol=rtol)
    same(solved(case._replace(rewards=case.rewards * factor), criterion), values * factor)

    rewards = case.rewards.copy()
    rewards[-1] *= factor
    same(solved(case._replace(rewards=rewards), criterion)[:-1], values[:-1])

    order = np.random.default_rng(seed).permutation(S)
    moved = type(case)(*(table[order] for table in case))
    moved = moved._replace(successors=np.argsort(order)[moved.successors].astype(np.int32))
    same(solved(moved, criterion), values[order])


@pytest.mark.parametrize(
    "form", [adm.models.to_sparse, pytest.param(adm.models.to_dense, marks=thorough)]
)
def test_savings_with_values_over_ten_orders_of_magnitude(float32, form):
    successors, probs, rewards, mask = savings()
    solution = adm.solve(form(adm.SparseMDP(successors, probs, rewards, 0.96, mask=mask)))
    at, U = (np.arange(len(mask)), np.asarray(solution.policy)), np.zeros(len(mask))
    for _ in range(1500):
        U = rewards[at] + 0.96 * (probs[at] * U[successors[at]]).sum(-1)
    np.testing.assert_allclose(solution.U, U, rtol=1e-4)
    # No single change of action gains anything that could add up to a part in a thousand.
    best = np.where(mask, rewards + 0.96 * (probs * U[successors]).sum(-1), -np.inf).max(1)
    np.testing.assert_allclose(best, U, rtol=1e-6)


def beside_a_penalty(gamma, prize=2.0):
    """States 0 and 1 should pass up a small reward. Nothing leads to state 3."""
    successors = np.array([[0, 1], [0, 2], [0, 2], [3, 3]])[..., None]
    rewards = jnp.array([[1, 0], [0, 0], [0, prize], [-1e9, -1e9]])
    return adm.SparseMDP(successors, np.ones((4, 2, 1)), rewards, gamma, start=0)


@thorough
def test_values_and_slopes_beside_a_penalty_under_jit(float32):
    values = jax.jit(
        lambda gamma: jax.jvp(lambda g: adm.solve(beside_a_penalty(g)).U, (gamma,), (1.0,))
    )
    U, slopes = values(0.9)
    np.testing.assert_allclose(U[:3], [16.2, 18, 20], rtol=1e-5)
    np.testing.assert_allclose(slopes[:3], [198, 200, 200], rtol=1e-4)


@thorough
def test_soft_and_robust_values_beside_a_penalty(float32):
    soft = mdps.soft_value_iteration(beside_a_penalty(0.9), temperature=1e-3)
    robust = adm.validation.robust_dynamic_programming([beside_a_penalty(0.9, p) for p in (2, 3)])
    for solution in soft, robust:
        np.testing.assert_allclose(solution.U[:3], [16.2, 18, 20], rtol=1e-5)


@thorough
def test_a_long_corridor_leads_to_its_prize_from_the_far_end(float32):
    n, states = 250, np.arange(250)
    successors = np.stack([np.maximum(states - 1, 0), np.minimum(states + 1, n - 1)], 1)[..., None]
    rewards = 1.0 * (successors[..., 0] == n - 1)
    model = adm.SparseMDP(successors, np.ones((n, 2, 1)), rewards, 0.9, terminal=states == n - 1)
    for solution in adm.solve(model), mdps.modified_policy_iteration(model):
        np.testing.assert_allclose(solution.U[:-1], 0.9 ** states[-2::-1], rtol=1e-4)
        assert solution.policy[:-1].all()


def test_a_near_tie_goes_the_same_way_under_every_criterion():
    rewards = np.broadcast_to([1, 1 + 1e-12, 0], (S, A))
    model = adm.DiscreteMDP(np.eye(S)[:, None].repeat(A, 1), rewards, 0.9)
    assert not adm.solve(model).policy.any()
    assert not adm.solve(model, average=True).policy.any()
    assert not adm.solve(model, horizon=40).policy.table.any()


@pytest.mark.thorough
@pytest.mark.parametrize("gamma", [0.9, 1])
def test_a_near_tie_goes_the_same_way_in_every_solver(gamma):
    T, rewards = [[[0, 1], [0, 1]]] * 2, [[1, 1 + 1e-12], [0, 0]]
    model, mdps = adm.DiscreteMDP(T, rewards, gamma, terminal=[False, True]), adm.mdps
    policies = [
        mdps.value_iteration(model).policy,
        mdps.gauss_seidel_value_iteration(model).policy,
        mdps.policy_iteration(model, initial_policy=[1, 1]).policy,
        mdps.linear_program(model).policy,
        mdps.entropic_value_iteration(model, aversion=1).policy,
        mdps.greedy_policy(model, [1, 0]),
        adm.validation.robust_dynamic_programming([model, model]).policy,
    ]
    assert not np.any(policies)
