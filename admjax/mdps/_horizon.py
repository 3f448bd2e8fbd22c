"""A fixed number of steps, by backward induction.

Here `Q` has the action first, and the states keep the shape of the problem's lattice if it has one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import stop_gradients, unit_roundoff
from .._numerics.implicit import with_derivatives
from .._numerics.reductions import extremes, magnitude
from .._numerics.summation import row_sum, two_sum
from .._numerics.xla.barriers import prevent_folding
from ..core import FiniteProblem, TimedPolicy
from ..core._interfaces import horizon_reward
from ..core._iteration import close_progress, show_progress
from ._kernels import Scalar, Values, by_state
from ._loop import Settings, clock
from ._methods import Method, Soft, tie_share
from ._process import LOOSEST_ACCURACY, PolicyTable, Process, Rounding
from ._solution import Solution, Trace
from ._verdict import Code, Verdict

# Up to this many actions are compared one by one, which XLA fuses into a single pass.
_MOST_UNROLLED = 8
# Past this many steps in float32, what all the values share is kept apart from them.
_LONG = 1000

_ByAction = Float[Array, "a *state"]


class _Stage(NamedTuple):
    """The values with some steps left, their magnitude, and a bound on their error.

    Attributes:
        level: What is to be added to every value, as a sum and what that lost to rounding.
        drift: For each state, how many steps have moved it the same way as the one before.
    """

    U: Float[Array, "*state"]
    size: Scalar
    bound: Scalar
    level: tuple[Scalar, Scalar] | None = None
    drift: Int[Array, "*state"] | None = None

    @property
    def values(self) -> Float[Array, "*state"]:
        return self.U if self.level is None else self.U + sum(self.level)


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
    u, fixed = unit_roundoff(process.R.dtype), stop_gradients(process)
    shape, plain_lookahead = process.prepared_lookahead()
    is_long = horizon > _LONG and process.R.dtype == jnp.float32
    # With no final reward this is a constant, and XLA would take seconds to fold the search.
    finite = prevent_folding(jnp.isfinite(final))
    outcome = outcome.unless_decided(~finite.all(), Code.BAD_FINAL, state=jnp.argmin(finite))

    # The level passes through a backup as it is, but for the derivatives in gamma and a row's sum.
    passed = process.gamma * process.expect(jnp.ones_like(process.start)) if is_long else process.R
    slopes = (passed - stop_gradients(passed)).T.reshape(-1, *shape)

    def lookahead(stage: _Stage) -> _ByAction:
        """Without the level."""
        Q = plain_lookahead(stage.U)
        return Q if stage.level is None else Q + stage.level[0] * slopes

    def decide(
        Q: _ByAction, time: Array, level: Scalar | None
    ) -> tuple[Array, Array, Scalar | float]:
        """The values and policy of one step, and what choosing them adds to the error."""
        if policy is None and isinstance(method, Soft):
            U = method.combine(by_state(Q), process)
            extra = stop_gradients(method).extra_rounding(fixed, magnitude(stop_gradients(U)))
            return U.reshape(shape), method.policy(by_state(Q)), extra
        if policy is None:
            best, actions = _best(stop_gradients(Q))
            # The derivative follows the chosen action, and the value is the best.
            chosen = _chosen(Q, actions)
            return best + (chosen - stop_gradients(chosen)), actions, 0.0
        table = policy.table[time] if isinstance(policy, TimedPolicy) else policy
        if table.ndim == 1:
            return _chosen(Q, table.reshape(shape)), table.reshape(shape), 0.0
        Q = jnp.where(process.available, by_state(Q), 0)
        mixed = row_sum(lambda p, q: p * abs(q), *stop_gradients((table, Q))).max()
        U = row_sum(jnp.multiply, table, Q)
        if level is not None:
            U += fixed.gamma * level * (table - stop_gradients(table)).sum(1)
        return U.reshape(shape), table, (2 * table.shape[1] + 2) * u * mixed

    def step(later: _Stage, time: Array) -> tuple[_Stage, Any]:
        U, table, extra = decide(lookahead(later), time, later.level and later.level[0])
        size = magnitude(stop_gradients(U))
        # The rounding of the model's own numbers counts too.
        noise = rounding.of_backup(later.size, size) + 1.5 * u * later.size + extra
        if settings.progress:
            show_progress("solve", (horizon - time - 1) / horizon, (horizon - time) / horizon)
        bound = fixed.gamma * (1 + rounding.miss) * later.bound + noise
        stage = later._replace(U=U, size=size, bound=bound)
        if is_long:
            stage = _levelled(stage, fixed.gamma, rounding.miss * later.size)
        moved = stop_gradients(stage.values - later.values)
        row = Trace(stage.values, table, magnitude(moved)) if settings.trace_rows else None
        return stage, (table if policy is None else None, row)

    def step_in_time(deadline: Array, later: _Stage, time: Array) -> tuple[_Stage, Any]:
        """Once the time is up, the bound is infinite and all steps but the first are left empty."""
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, later, time)[1])
        late = later._replace(bound=jnp.inf + 0 * fixed.gamma), empty
        # Reading the clock costs a call to the host, so it is not read again once it is too late.
        in_time = lax.cond(
            jnp.isfinite(later.bound), lambda: clock(later.bound + time) < deadline, lambda: False
        )
        return lax.cond(in_time | (time == 0), lambda: step(later, time), lambda: late)

    def body(carry: tuple[_Stage, _Stage], time: Array) -> tuple[tuple[_Stage, _Stage], Any]:
        later, latest = carry
        stage, rows = advance(later, time)
        if later.drift is not None:
            moves = jnp.sign(stage.U - later.U) * jnp.sign(later.U - latest.U)
            stage = stage._replace(drift=later.drift + (moves > 0))
        # `Q` needs the values that the last step began with.
        return (stage, later), rows

    final, zero = final.astype(process.R.dtype).reshape(shape), jnp.zeros_like(process.gamma)
    first, advance = (
        _Stage(final, magnitude(prevent_folding(stop_gradients(final))), zero),
        step,
    )
    if is_long:
        first = first._replace(level=(zero, zero))
    if horizon * u > LOOSEST_ACCURACY:
        first = first._replace(drift=jnp.zeros(shape, jnp.int32))
    if settings.max_seconds is not None:
        advance = functools.partial(step_in_time, clock(first.bound) + settings.max_seconds)
    (last, later), (tables, trace) = lax.scan(
        jax.checkpoint(body, prevent_cse=False),  # pyright: ignore[reportPrivateImportUsage]
        (first, first),
        jnp.arange(horizon, dtype=jnp.int32),
        reverse=True,
    )
    U, Q = last.values, lookahead(later)
    if later.level is not None:
        Q += fixed.gamma * sum(later.level)
    bound = last.bound + (process.start_rounding + 4 * u * is_long) * magnitude(stop_gradients(U))
    if settings.progress:
        close_progress(bound)

    def flat(rows: Array) -> Array:
        return rows.reshape(horizon, -1) if rows.shape[1:] == shape else rows

    outcome = outcome.unless_decided(~jnp.isfinite(U).all(), Code.OVERFLOW)
    if settings.max_seconds is not None:
        outcome = outcome.unless_decided(~jnp.isfinite(bound), Code.OUT_OF_TIME)
    if settings.tol is not None:
        outcome = outcome.unless_decided(bound > settings.tol, Code.IMPRECISE, number=bound)
    elif last.drift is not None:
        # Rounding adds up while a value keeps moving one way, as a sum does.
        errors = u * last.drift * abs(stop_gradients(last.U))
        outcome = outcome.unless_decided(
            (errors > LOOSEST_ACCURACY * abs(stop_gradients(U))).any(), Code.TOO_LONG
        )
    outcome = outcome.unless_decided(True, Code.CONVERGED)
    found = U.ravel(), by_state(Q)
    values = outcome.blank_if_invalid(found)
    U, Q = with_derivatives(found, values, None, outcome.converged, expression=lambda x, *_: x)
    solution = Solution(
        U=U,
        Q=Q,
        policy=TimedPolicy(flat(tables)) if policy is None else policy,
        value=process.at_start(U),
        error_bound=outcome.vouched(bound),
        residual=jnp.zeros_like(bound),
        iterations=jnp.int32(horizon),
        converged=outcome.converged,
        trace=jax.tree.map(lambda rows: flat(rows)[::-1], trace),
    )
    return solution, outcome


def _levelled(stage: _Stage, gamma: Scalar, missed: Scalar) -> _Stage:
    """Discount the level, and move it to the value nearest 0, so that none loses digits to it."""
    assert stage.level is not None
    (level, lost), u = stage.level, unit_roundoff(gamma.dtype)
    [(least, greatest)] = extremes(stage.U)
    shift, decay = jnp.clip(-gamma * level, least, greatest), (1 - gamma) * level
    # Unless it is 1, gamma was rounded too.
    noise = u * (stage.size + 3 * (abs(shift) + abs(decay)) + (gamma < 1) * abs(level))
    return stage._replace(
        U=stage.U - shift,
        size=jnp.maximum(greatest - shift, shift - least),
        bound=stage.bound + noise + missed,
        level=two_sum(level, shift - decay + gamma * lost),
    )


def _best(Q: _ByAction) -> tuple[Float[Array, "*state"], Int[Array, "*state"]]:
    """The greatest value, and the lowest action that is within rounding of it."""
    unrolled = len(Q) <= _MOST_UNROLLED
    best = functools.reduce(jnp.maximum, Q) if unrolled else Q.max(0)
    enough = best - tie_share(Q.dtype) * abs(best)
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
