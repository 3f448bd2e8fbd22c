"""A fixed number of steps, by backward induction.

Here `Q` has the action first, and the states keep the shape of the problem's lattice if it has one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import dot, frozen, unit_roundoff
from .._numerics.implicit import with_derivatives
from .._numerics.reductions import magnitude
from .._numerics.summation import row_sum
from ..core import FiniteProblem, TimedPolicy, _progress
from ..core._problem import horizon_reward
from ._kernels import Scalar, Values, by_state
from ._loop import Settings, clock
from ._methods import Method, Soft
from ._process import PolicyTable, Process, Rounding
from ._solution import Solution, Trace
from ._verdict import Code, Verdict

# Up to this many actions are compared one by one, which XLA fuses into a single pass.
_MOST_UNROLLED = 8

_ByAction = Float[Array, "a *state"]


class _Stage(NamedTuple):
    """The values with some steps left, their magnitude, and a bound on their error."""

    U: Float[Array, "*state"]
    size: Scalar
    bound: Scalar


def final_values(problem: FiniteProblem) -> Values:
    """What each state is worth with no steps left."""

    def value(state: Array) -> Scalar:
        return horizon_reward(problem, state, ~jnp.asarray(problem.is_terminal(state), bool))

    return jax.vmap(value)(jnp.arange(problem.n_states, dtype=jnp.int32))


def solve_horizon(
    process: Process,
    rounding: Rounding,
    method: Method,
    settings: Settings,
    outcome: Verdict,
    horizon: int,
    policy: PolicyTable | TimedPolicy | None,
    final: Values,
) -> tuple[Solution, Verdict]:
    """Optimise or, given a policy, evaluate. Reverse mode keeps one vector for each step."""
    u, fixed = unit_roundoff(process.R.dtype), frozen(process)
    shape, lookahead = process.prepared_lookahead()
    # With no final reward this is a constant, and XLA would take seconds to fold the search.
    finite = lax.optimization_barrier(jnp.isfinite(final))
    outcome = outcome.unless_decided(~finite.all(), Code.BAD_FINAL, state=jnp.argmin(finite))

    def decide(Q: _ByAction, time: Array) -> tuple[Array, Array, Scalar | float]:
        """The values and policy of one step, and what choosing them adds to the error."""
        if policy is None and isinstance(method, Soft):
            U = method.combine(by_state(Q), process)
            extra = frozen(method).extra_rounding(fixed, magnitude(frozen(U)))
            return U.reshape(shape), method.policy(by_state(Q)), extra
        if policy is None:
            best, actions = _best(frozen(Q))
            # The derivative follows the chosen action, and the value is the best.
            chosen = _chosen(Q, actions)
            return best + (chosen - frozen(chosen)), actions, 0.0
        table = policy.table[time] if isinstance(policy, TimedPolicy) else policy
        if table.ndim == 1:
            return _chosen(Q, table.reshape(shape)), table.reshape(shape), 0.0
        Q = jnp.where(process.available, by_state(Q), 0)
        mixed = row_sum(lambda p, q: p * abs(q), *frozen((table, Q))).max()
        U = row_sum(jnp.multiply, table, Q).reshape(shape)
        return U, table, (2 * table.shape[1] + 2) * u * mixed

    def step(later: _Stage, time: Array) -> tuple[_Stage, Any]:
        U, table, extra = decide(lookahead(later.U), time)
        size = magnitude(frozen(U))
        # The rounding of the model's own numbers counts too.
        noise = rounding.of_backup(later.size, size) + 1.5 * u * later.size + extra
        if settings.progress:
            _progress.report("solve", (horizon - time - 1) / horizon, (horizon - time) / horizon)
        row = Trace(U, table, magnitude(frozen(U - later.U))) if settings.trace_rows else None
        bound = fixed.gamma * (1 + rounding.miss) * later.bound + noise
        return _Stage(U, size, bound), (table if policy is None else None, row)

    def step_in_time(deadline: Array, later: _Stage, time: Array) -> tuple[_Stage, Any]:
        """Once the time is up, the bound is infinite and all steps but the first are left empty."""
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, later, time)[1])
        late = later._replace(bound=jnp.inf + 0 * fixed.gamma), empty
        # Reading the clock costs a call to the host, so it is not read again once it is too late.
        in_time = lax.cond(
            jnp.isfinite(later.bound), lambda: clock(later.bound + time) < deadline, lambda: False
        )
        return lax.cond(in_time | (time == 0), lambda: step(later, time), lambda: late)

    def body(carry: tuple[_Stage, Array], time: Array) -> tuple[tuple[_Stage, Array], Any]:
        stage, rows = advance(carry[0], time)
        # `Q` needs the values that the last step began with.
        return (stage, carry[0].U), rows

    final = final.astype(process.R.dtype).reshape(shape)
    first, advance = _Stage(final, magnitude(frozen(final)), jnp.zeros_like(process.gamma)), step
    if settings.max_seconds is not None:
        advance = functools.partial(step_in_time, clock(first.bound) + settings.max_seconds)
    ((U, _, bound), later), (tables, trace) = lax.scan(
        jax.checkpoint(body, prevent_cse=False),  # pyright: ignore[reportPrivateImportUsage]
        (first, final),
        jnp.arange(horizon, dtype=jnp.int32),
        reverse=True,
    )
    if settings.progress:
        _progress.finish(bound)

    def flat(rows: Array) -> Array:
        return rows.reshape(horizon, -1) if rows.shape[1:] == shape else rows

    outcome = outcome.unless_decided(~jnp.isfinite(U).all(), Code.OVERFLOW)
    if settings.max_seconds is not None:
        outcome = outcome.unless_decided(~jnp.isfinite(bound), Code.OUT_OF_TIME)
    if settings.tol is not None:
        outcome = outcome.unless_decided(bound > settings.tol, Code.IMPRECISE, number=bound)
    outcome = outcome.unless_decided(True, Code.CONVERGED)
    found = U.ravel(), by_state(lookahead(later))
    values = outcome.blank_if_invalid(found)
    U, Q = with_derivatives(found, values, None, outcome.converged, expression=lambda x, *_: x)
    solution = Solution(
        U=U,
        Q=Q,
        policy=TimedPolicy(flat(tables)) if policy is None else policy,
        value=dot(process.start, U),
        error_bound=outcome.vouched(bound),
        residual=jnp.zeros_like(bound),
        iterations=jnp.int32(horizon),
        converged=outcome.converged,
        trace=jax.tree.map(lambda rows: flat(rows)[::-1], trace),
    )
    return solution, outcome


def _best(Q: _ByAction) -> tuple[Float[Array, "*state"], Int[Array, "*state"]]:
    """The greatest value, and the lowest action that is within rounding of it."""
    unrolled = len(Q) <= _MOST_UNROLLED
    best = functools.reduce(jnp.maximum, Q) if unrolled else Q.max(0)
    enough = best - 4 * unit_roundoff(Q.dtype) * abs(best)
    if not unrolled:
        return best, lax.argmax(enough[None] <= Q, 0, jnp.int32)
    actions = jnp.full(best.shape, len(Q) - 1, jnp.int32)
    for action in reversed(range(len(Q) - 1)):
        actions = jnp.where(Q[action] >= enough, action, actions)
    return best, actions


def _chosen(Q: _ByAction, actions: Int[Array, "*state"]) -> Float[Array, "*state"]:
    if len(Q) > _MOST_UNROLLED:
        return jnp.take_along_axis(Q, actions[None], 0, mode="promise_in_bounds")[0]
    values = Q[0]
    for action in range(1, len(Q)):
        values = jnp.where(actions == action, Q[action], values)
    return values
