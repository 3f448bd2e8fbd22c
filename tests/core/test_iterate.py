"""The convergence loop, its budget and the rule for ties."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from admjax._numerics.ties import first_best
from admjax.core._iteration.budget import Budget
from admjax.core._iteration.loop import iterate
from admjax.core._iteration.status import CONVERGED, FIRST_FAILURE, OUT_OF_ITERATIONS, Status


def halved(x, budget, **options):
    def step(x, status, iteration):
        status = status.unless_decided(x < 0, FIRST_FAILURE, at=iteration)
        return x / 2, status.unless_decided(x / 2 <= budget.tol, CONVERGED)

    return iterate(step, x, budget, status=Status.start(at=0), row=lambda x: x, **options)


@pytest.mark.parametrize("check_every", [1, 4])
def test_each_member_ends_in_its_own_way_however_seldom_the_loop_is_tested(check_every):
    budget, starts = Budget.of(tol=1, max_iterations=5, trace=5), jnp.array([8.0, 1024, -2])
    x, status, stats = jax.vmap(lambda x: halved(x, budget, check_every=check_every))(starts)
    assert status.code.tolist() == [CONVERGED, OUT_OF_ITERATIONS, FIRST_FAILURE]
    assert x.tolist() == [1, 32, -1] and stats.iterations.tolist() == [3, 5, 1]
    assert stats.trace[0].tolist() == [4, 2, 1, 1, 1] and status.details["at"][2] == 1
    with pytest.raises(RuntimeError, match="code 2"):
        jax.vmap(lambda one: one.raise_if_failed(lambda one: f"code {one.code}"))(status)


def test_new_limits_compile_nothing_and_only_a_clock_calls_the_host():
    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(halved, n=1))
    for tol, most in (1, 9), (0.5, 3):
        assert once(jnp.array(8.0), Budget.of(tol=tol, max_iterations=most))[0] == 1
    for budget, calls in (Budget.of(tol=1), False), (Budget.of(tol=1, max_seconds=1), True):
        assert ("callback" in str(jax.make_jaxpr(halved)(jnp.array(8.0), budget))) == calls


@pytest.mark.parametrize("xp", [np, jnp])
def test_ties_go_to_the_lowest_index_within_rounding(xp):
    rows = [[1, 1 + 1e-12], [1, 1 + 1e-9], [0, 1e-300], [-np.inf, -np.inf], [1, np.inf]]
    assert first_best(xp.array(rows)).tolist() == [0, 1, 1, 0, 1]
    assert first_best(xp.array([[1.0, 2.0]] * 2), xp.array([1, 0.5])).tolist() == [0, 1]
    for dtype in jnp.bfloat16, np.int32:
        assert first_best(xp.array([100, 101], dtype)) == 1
