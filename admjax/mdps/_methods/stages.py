"""The steps of a horizon: their error bound, and keeping the digits of a long one in float32."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.implicit import with_derivatives
from ..._numerics.reductions import extremes, magnitude
from ..._numerics.summation import two_sum
from ..._numerics.xla.barriers import prevent_folding
from ...core import TimedPolicy
from ...core._iteration import Budget, Status, clock, close_progress, show_progress
from ...models._operators import Scalar, Values, by_state
from .._backups.base import Backup
from .._backups.schedule import Schedule
from .._model.failures import Code, blank_if_invalid, bound_or_infinity
from .._model.model import Model
from .._model.rounding import LOOSEST_ACCURACY
from .._solution import Solution, Trace

# Past this many steps in float32, what all the values share is kept apart from them.
_LONG = 1000

ByAction = Float[Array, "a *state"]


class Decision(NamedTuple):
    """The values and policy of one step, and what mixing actions adds to the error."""

    U: Float[Array, "*state"]
    policy: Array
    error: Scalar | float = 0.0


class Stage(NamedTuple):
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

    def levelled(self, model: Model, later: "Stage") -> "Stage":
        """Discount the level, and move it to the value nearest 0, so that none loses digits."""
        if self.level is None:
            return self
        (level, lost), gamma, u = self.level, model.gamma, unit_roundoff(self.U.dtype)
        [(least, greatest)] = extremes(self.U)
        shift, decay = jnp.clip(-gamma * level, least, greatest), (1 - gamma) * level
        # Unless it is 1, gamma was rounded too.
        noise = u * (self.size + 3 * (abs(shift) + abs(decay)) + (gamma < 1) * abs(level))
        return self._replace(
            U=self.U - shift,
            size=jnp.maximum(greatest - shift, shift - least),
            bound=self.bound + noise + model.rounding.miss * later.size,
            level=two_sum(level, shift - decay + gamma * lost),
        )


class _Lookahead:
    """A backup's value of each action before a stage, without the stage's level."""

    def __init__(self, backup: Backup, levelled: bool) -> None:
        self.backup, (self.shape, self._lookahead) = backup, backup.by_action()
        if levelled:
            # The level passes through a backup as it is, but has a part in the derivatives.
            passed = backup.model.gamma * backup.model.expect(jnp.ones_like(backup.model.start))
            self._slopes = (passed - stop_gradients(passed)).T.reshape(-1, *self.shape)

    def __call__(self, stage: Stage) -> ByAction:
        Q = self._lookahead(stage.U)
        if stage.level is None:
            return Q
        if self.backup.affine:
            return Q + stage.level[0] * self._slopes
        whole = jnp.where(jnp.isfinite(Q), self._lookahead(stage.values), 0)
        return stop_gradients(Q) + (whole - stop_gradients(whole))


class Stages:
    """One solve over a horizon, while it is traced.

    Attributes:
        backup, lookahead: Those of step 0.
        first: The stage with no steps left.
    """

    def __init__(
        self, backup: Backup | Schedule, final: Values, horizon: int, budget: Budget
    ) -> None:
        self.schedule = backup if isinstance(backup, Schedule) else None
        self.backup = backup.at(0) if isinstance(backup, Schedule) else backup
        self.final, self.horizon, self.budget, model = final, horizon, budget, self.backup.model
        self.levelled = horizon > _LONG and model.gamma.dtype == jnp.float32
        self.lookahead = _Lookahead(self.backup, self.levelled)
        shape = self.lookahead.shape
        U, zero = final.astype(model.R.dtype).reshape(shape), jnp.zeros_like(model.gamma)
        self.first = Stage(U, magnitude(prevent_folding(stop_gradients(U))), zero)
        if horizon * unit_roundoff(zero.dtype) > LOOSEST_ACCURACY:
            self.first = self.first._replace(drift=jnp.zeros(shape, jnp.int32))
        if self.levelled:
            self.first = self.first._replace(level=(zero, zero))

    def scan_backward(
        self,
        decide: Callable[[Backup, ByAction, Stage, Array], Decision],
        policy: Any,
        status: Status,
    ) -> tuple[Solution, Status]:
        """`decide(backup, Q, later, time)` from the last step back.

        Its tables are kept if no `policy` is.
        """
        horizon, budget, first = self.horizon, self.budget, self.first
        u = unit_roundoff(first.U.dtype)

        def step(later: Stage, time: Array) -> tuple[Stage, Any]:
            lookahead = self.lookahead
            if self.schedule is not None:
                lookahead = _Lookahead(self.schedule.at(time), self.levelled)
            fixed = stop_gradients(lookahead.backup)
            U, table, mixing_error = decide(lookahead.backup, lookahead(later), later, time)
            size = magnitude(stop_gradients(U))
            # The rounding of the model's own numbers counts too.
            noise = fixed.rounding(later.size, size) + 1.5 * u * later.size + mixing_error
            bound = fixed.model.gamma * (1 + fixed.model.rounding.miss) * later.bound + noise
            stage = later._replace(U=U, size=size, bound=bound).levelled(fixed.model, later)
            if budget.progress:
                show_progress("solve", (horizon - time - 1) / horizon, (horizon - time) / horizon)
            moved = stop_gradients(stage.values - later.values)
            row = Trace(stage.values, table, magnitude(moved)) if budget.trace else None
            return stage, (table if policy is None else None, row)

        advance = step if budget.max_seconds is None else _in_time(step, first, budget.max_seconds)

        def body(carry: tuple[Stage, Stage], time: Array) -> tuple[tuple[Stage, Stage], Any]:
            (later, latest), (stage, rows) = carry, advance(carry[0], time)
            if later.drift is not None:
                moves = jnp.sign(stage.U - later.U) * jnp.sign(later.U - latest.U)
                stage = stage._replace(drift=later.drift + (moves > 0))
            # `Q` needs the values that the last step began with.
            return (stage, later), rows

        (last, later), (tables, trace) = lax.scan(
            jax.checkpoint(body, prevent_cse=False),
            (first, first),
            jnp.arange(horizon, dtype=jnp.int32),
            reverse=True,
        )
        Q = self.lookahead(later)
        if later.level is not None:
            Q += stop_gradients(self.backup.model.gamma) * sum(later.level)
        bound, status = self._judge(last, status)
        if budget.progress:
            close_progress(bound)

        def flat(rows: Array) -> Array:
            return rows.reshape(horizon, -1) if rows.shape[1:] == first.U.shape else rows

        found = last.values.ravel(), by_state(Q)
        values = blank_if_invalid(status, found)
        U, Q = with_derivatives(found, values, None, status.converged, expression=lambda x, *_: x)
        solution = Solution(
            U=U,
            Q=Q,
            policy=TimedPolicy(flat(tables)) if policy is None else policy,
            value=self.backup.model.at_start(U),
            error_bound=bound_or_infinity(status, bound),
            residual=jnp.zeros_like(bound),
            iterations=jnp.int32(horizon),
            converged=status.converged,
            trace=jax.tree.map(lambda rows: flat(rows)[::-1], trace),
        )
        return solution, status

    def _judge(self, last: Stage, status: Status) -> tuple[Scalar, Status]:
        """The error bound, and how the solve ended."""
        U, u, budget = stop_gradients(last.values), unit_roundoff(last.U.dtype), self.budget
        share = self.backup.model.start_rounding + 4 * u * (last.level is not None)
        bound = last.bound + share * magnitude(U)
        # With no final reward this is a constant, and XLA would take seconds to fold the search.
        finite = prevent_folding(jnp.isfinite(self.final))
        status = status.unless_decided(~finite.all(), Code.BAD_FINAL, state=jnp.argmin(finite))
        status = status.unless_decided(~jnp.isfinite(U).all(), Code.OVERFLOW)
        if budget.max_seconds is not None:
            status = status.unless_decided(~jnp.isfinite(bound), Code.OUT_OF_TIME)
        if budget.tol is not None:
            status = status.unless_decided(bound > budget.tol, Code.IMPRECISE, number=bound)
        elif last.drift is not None:
            # Rounding adds up while a value keeps moving one way, as a sum does.
            swamped = u * last.drift * abs(stop_gradients(last.U)) > LOOSEST_ACCURACY * abs(U)
            status = status.unless_decided(swamped.any(), Code.TOO_LONG)
        return bound, status.unless_decided(True, Code.CONVERGED)


def _in_time(step: Callable[[Stage, Array], Any], first: Stage, seconds: Scalar) -> Any:
    """Once the time is up, the bound is infinite and all steps but the first are left empty."""
    deadline = clock(first.bound) + seconds

    def timed(later: Stage, time: Array) -> tuple[Stage, Any]:
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, later, time)[1])
        late = later._replace(bound=jnp.full_like(later.bound, jnp.inf)), empty
        # Reading the clock costs a call to the host, so it is not read again once it is too late.
        in_time = lax.cond(
            jnp.isfinite(later.bound), lambda: clock(later.bound + time) < deadline, lambda: False
        )
        return lax.cond(in_time | (time == 0), lambda: step(later, time), lambda: late)

    return timed
