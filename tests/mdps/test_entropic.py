"""Risk-sensitive values, against closed forms and plain sweeps in extended precision."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import S, random_case
from scipy import sparse

import admjax as adm
from admjax.mdps import entropic_value_iteration

thorough = pytest.mark.thorough


def swept(case, gamma, aversion, steps=400):
    probs, U = case.probs.astype(np.longdouble), np.zeros(S, np.longdouble)
    for _ in range(steps):
        z = np.where(probs > 0, -aversion * (case.rewards + gamma * U[case.successors]), -np.inf)
        top = z.max(-1, keepdims=True)
        mean = (probs * np.expm1(z - top)).sum(-1) / probs.sum(-1)
        Q = -(top[..., 0] + np.log1p(mean)) / aversion
        U = np.where(case.terminal, 0, np.where(case.mask, Q, -np.inf).max(1))
    return U.astype(float)


def test_values_are_within_their_bound_at_any_aversion(precision):
    for seed in range(40):
        case = random_case(seed)
        scale = abs(case.rewards).max()
        aversion = (-1) ** seed * 10.0 ** (seed % 9 - 5) / scale
        solution = entropic_value_iteration(case.sparse(0.9), aversion=aversion)
        error = abs(solution.U - swept(case, 0.9, aversion)).max()
        assert error <= solution.error_bound
        assert error <= (1e-4 if precision == "float32" else 2e-7) * scale


def coin(p=0.5, low=0.0, high=3.0, gamma=0.9):
    return adm.SparseMDP([[[0, 0]]], jnp.array([[[p, 1 - p]]]), jnp.array([[[low, high]]]), gamma)


@thorough
def test_the_slope_in_the_aversion_keeps_its_digits_through_zero(float32):
    value = jax.value_and_grad(lambda a: entropic_value_iteration(coin(), aversion=a).value)
    aversions = np.array([-30, -1e-3, -1e-7, 1e-20, 1e-5, 4e-3, 0.5, 30, 1e6])
    values, slopes = jax.vmap(value)(jnp.asarray(aversions))
    # A fair toss is worth its mean, less log(cosh(1.5 a)) / a.
    x = 1.5 * aversions
    log_cosh = np.where(abs(x) < 1e-3, x**2 / 2, np.logaddexp(x, -x) - np.log(2))
    np.testing.assert_allclose(values, 10 * (1.5 - log_cosh / aversions), rtol=1e-5, atol=1e-5)
    expected = 10 * (log_cosh - x * np.tanh(x)) / aversions**2
    np.testing.assert_allclose(slopes, expected, rtol=1e-3, atol=1e-6)
    chex.assert_trees_all_close(value(0.0), (15, -10 * 1.5**2 / 2), rtol=1e-5)


@thorough
@pytest.mark.parametrize(("p", "loss"), [(1e-10, -10), (1e-30, -1e3), (1e-3, -1e9), (0, -1e30)])
def test_a_rare_loss_counts_in_full(float32, p, loss):
    value = entropic_value_iteration(coin(p, loss, 0.0, gamma=0.5), aversion=1.0).value
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(value, -2 * np.logaddexp(np.log(p) - loss, np.log1p(-p)), 1e-5)


@thorough
@pytest.mark.parametrize(("p", "aversion"), [(1e-4, 0.01), (1e-6, 1.0)])
def test_a_rare_jackpot_spoils_neither_the_slope_nor_the_bound(float32, p, aversion):
    def value(aversion):
        solution = entropic_value_iteration(coin(p, 1e9, 1.0), aversion=aversion)
        return solution.value, solution.error_bound

    (found, bound), slope = jax.value_and_grad(value, has_aux=True)(aversion)
    assert abs(found - 10 * (1 - np.log1p(-p) / aversion)) <= bound < 0.01 / aversion
    np.testing.assert_allclose(slope, 10 * np.log1p(-p) / aversion**2, rtol=1e-3)


@thorough
def test_a_penalty_that_is_avoided_does_not_loosen_the_bound(float32):
    model = adm.SparseMDP([[[0, 0]] * 2], [[[0.5, 0.5]] * 2], [[[1, 1], [0, -1e9]]], 0.9)
    assert abs(entropic_value_iteration(model, aversion=0.1, tol=0.01).value - 10) <= 0.01


@thorough
def test_a_dead_end_is_avoided_unless_risk_is_sought(float32):
    successors = [[[1, 2], [2, 2]], [[1, 1]] * 2, [[2, 2]] * 2]
    rewards = [[[0, 10], [1, 1]], [[-1, -1]] * 2, [[0, 0]] * 2]
    flags = {"terminal": [False, False, True], "start": 0}
    model = adm.SparseMDP(successors, np.full((3, 2, 2), 0.5), rewards, 1, **flags)
    for aversion in 0.0, 1.0:
        assert entropic_value_iteration(model, aversion=aversion).U.tolist() == [1, -np.inf, 0]
    with pytest.raises(RuntimeError, match="state 0 may lead to a dead end"):
        entropic_value_iteration(model, aversion=-1.0)


@thorough
def test_with_no_discount_it_is_the_certainty_equivalent_of_the_total(precision):
    # Each step costs 1 and is the last with a chance of a half.
    T, flags = [[[0.5, 0.5]], [[0, 1]]], {"terminal": [False, True], "start": 0}
    waiting = adm.DiscreteMDP(T, [[-1], [0]], 1, **flags)
    value = entropic_value_iteration(waiting, aversion=0.5).value
    np.testing.assert_allclose(value, -2 * np.log(np.exp(0.5) / (2 - np.exp(0.5))), rtol=1e-5)
    # Past an aversion of log(2), a long wait is feared without limit.
    assert entropic_value_iteration(waiting, aversion=0.69).converged
    for reward, aversion in (-1, 0.7), (1, -0.7):
        with pytest.raises(RuntimeError, match="diverge at gamma=1: from state 0, long episodes"):
            entropic_value_iteration(
                adm.replace(waiting, rewards=[[reward], [0]]), aversion=aversion
            )


@thorough
def test_a_fair_gamble_that_never_ends_is_no_free_rest():
    gambling = adm.SparseMDP(
        [[[0, 0], [1, 1]]] * 2,
        np.full((2, 2, 2), 0.5),
        [[[-1, 1], [-2, -2]]] * 2,
        1,
        terminal=[False, True],
        start=0,
    )
    assert adm.solve(gambling).value == 0
    solution = entropic_value_iteration(gambling, aversion=1.0)
    assert solution.policy[0] == 1 and solution.value == pytest.approx(-2)


@thorough
def test_a_long_horizon_keeps_its_digits_and_its_derivative(float32):
    def value(aversion):
        return entropic_value_iteration(coin(gamma=1), aversion=aversion, horizon=20_000).value

    step = 1.5 - 2 * np.log(np.cosh(0.75)), 4 * (np.log(np.cosh(0.75)) - 0.75 * np.tanh(0.75))
    found = jax.value_and_grad(value)(0.5)
    np.testing.assert_allclose(found[0], 20_000 * step[0], rtol=1e-6)
    np.testing.assert_allclose(found[1], 20_000 * step[1], rtol=1e-3)


@thorough
def test_rows_of_very_different_widths_are_read_whole():
    n, rng = 400, np.random.default_rng(0)
    T = np.roll(np.eye(n), 1, 1)
    for state, width in enumerate([2, 16, 17, 18, 257, n]):
        T[state], reached = 0, rng.permutation(n)[:width]
        T[state, reached] = rng.dirichlet(np.ones(width))
    R = rng.normal(size=(n, 1))
    listed = adm.models.from_scipy([sparse.csr_array(T)], R, 0.9)
    assert listed.overflow is not None
    models = listed, adm.DiscreteMDP(T[:, None], R, 0.9)
    found = (entropic_value_iteration(model, aversion=2.0, tol=1e-9).U for model in models)
    chex.assert_trees_all_close(*found, atol=2e-9)


@thorough
def test_an_aversion_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="aversion must be finite"):
        entropic_value_iteration(coin(), aversion=np.inf)
    with pytest.raises(RuntimeError, match="finite"):
        jax.vmap(lambda a: entropic_value_iteration(coin(), aversion=a))(jnp.array([1, np.nan]))
