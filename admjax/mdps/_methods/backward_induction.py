"""Backward induction over a fixed number of steps.

    U_0 = the final rewards
    U_k(s) = max_a R(s, a) + gamma sum_s' T(s' | s, a) U_{k-1}(s')

A horizon has no fixed point, so this is a plain `scan` of the backup, and is differentiated as one.
Here `Q` has the action first, and the states keep the shape of the problem's lattice if it has one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.implicit import with_derivatives
from ..._numerics.reductions import magnitude
from ..._numerics.summation import row_sum
from ..._numerics.ties import least_tied
from ..._numerics.xla.barriers import prevent_folding
from ...core import FiniteProblem, TimedPolicy
from ...core._iteration import Budget, Status, clock, close_progress, show_progress
from ...models._operators import Scalar, Values, by_state
from .._backups.base import Backup
from .._criteria.base import Settings
from .._model.failures import Code, blank_if_invalid, bound_or_infinity
from .._model.model import Model, PolicyTable
from .._model.rounding import LOOSEST_ACCURACY
from .._solution import Solution, Trace
from .._solve.method import Method, Question, Solver
from .._solve.options import Options, horizon_of
from .._solve.running import run
from .stages import Stage, first_stage

# Up to this many actions are compared one by one, which XLA fuses into a single pass.
_MOST_UNROLLED = 8
_ByAction = Float[Array, "a *state"]


def backward_induction(
    mdp: FiniteProblem,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
    progress: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
) -> Solution:
    """The best values and `TimedPolicy` for a fixed number of steps.

    Args:
        horizon: The number of steps; by default the problem's own.
        tol: Fail if rounding may have cost more than this.
        trace: Whether to keep the values with 1, 2, ... steps left.
        max_seconds, progress, throw, mesh: As in `Options`.

    Example:
        >>> import admjax as adm
        >>> plan = adm.mdps.backward_induction(adm.problems.factory_machine(), horizon=3)
        >>> plan.policy.table.tolist()  # repair only while three steps are left
        [[0, 1], [0, 0], [0, 0]]
    """
    horizon = horizon_of(mdp, horizon)
    if horizon is None:
        raise ValueError("backward_induction needs horizon=, because the problem has none.")
    options = Options(
        tol=tol, max_seconds=max_seconds, trace=trace, progress=progress, throw=throw, mesh=mesh
    )
    return run(mdp, BackwardInduction(horizon=horizon), **options)


def unless_horizon(method: Method, mdp: FiniteProblem, horizon: int | None) -> Solver:
    """Backward induction if a horizon is asked for or the problem has one, and else `method`."""
    horizon = horizon_of(mdp, horizon)
    return method if horizon is None else BackwardInduction(horizon=horizon)


class BackwardInduction(Solver):
    """Reverse mode keeps one vector for each step."""

    def solve(
        self, backup: Backup, question: Question, settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        horizon, final = self.horizon, question.final
        assert horizon is not None and final is not None
        model, budget, policy = backup.model, settings.budget, question.policy
        fixed, u = stop_gradients(backup), unit_roundoff(model.R.dtype)
        first, lookahead = first_stage(backup, final, horizon)

        def step(later: Stage, time: Array) -> tuple[Stage, Any]:
            U, table, mixing_error = _decide(backup, policy, lookahead(later), time, later)
            size = magnitude(stop_gradients(U))
            # The rounding of the model's own numbers counts too.
            noise = fixed.rounding(later.size, size) + 1.5 * u * later.size + mixing_error
            bound = fixed.model.gamma * (1 + model.rounding.miss) * later.bound + noise
            stage = later._replace(U=U, size=size, bound=bound).levelled(fixed.model, later)
            if budget.progress:
                show_progress("solve", (horizon - time - 1) / horizon, (horizon - time) / horizon)
            moved = stop_gradients(stage.values - later.values)
            row = Trace(stage.values, table, magnitude(moved)) if budget.trace else None
            return stage, (table if policy is None else None, row)

        advance = step if budget.max_seconds is None else _in_time(step, first, budget.max_seconds)

        def body(carry: tuple[Stage, Stage], time: Array) -> tuple[tuple[Stage, Stage], Any]:
            stage, rows = advance(carry[0], time)
            # `Q` needs the values that the last step began with.
            return (stage.drifted(*carry), carry[0]), rows

        (last, later), (tables, trace) = lax.scan(
            jax.checkpoint(body, prevent_cse=False),  # pyright: ignore[reportPrivateImportUsage]
            (first, first),
            jnp.arange(horizon, dtype=jnp.int32),
            reverse=True,
        )
        Q = lookahead(later)
        if later.level is not None:
            Q += fixed.model.gamma * sum(later.level)
        bound, status = _judge(model, last, final, budget, status)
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
            value=model.at_start(U),
            error_bound=bound_or_infinity(status, bound),
            residual=jnp.zeros_like(bound),
            iterations=jnp.int32(horizon),
            converged=status.converged,
            trace=jax.tree.map(lambda rows: flat(rows)[::-1], trace),
        )
        return solution, status


def _decide(
    backup: Backup,
    policy: PolicyTable | TimedPolicy | None,
    Q: _ByAction,
    time: Array,
    later: Stage,
) -> tuple[Array, Array, Scalar | float]:
    """The values and policy of one step, and what mixing actions adds to the error."""
    model, shape = backup.model, later.U.shape
    if policy is None and not backup.greedy:
        return backup.combine(by_state(Q)).reshape(shape), backup.policy(by_state(Q)), 0.0
    if policy is None:
        best, actions = _best(stop_gradients(Q))
        # The derivative follows the chosen action, and the value is the best.
        chosen = _chosen(Q, actions)
        return best + (chosen - stop_gradients(chosen)), actions, 0.0
    table = policy.table[time] if isinstance(policy, TimedPolicy) else policy
    if table.ndim == 1:
        return _chosen(Q, table.reshape(shape)), table.reshape(shape), 0.0
    Q = jnp.where(model.available, by_state(Q), 0)
    mixed = row_sum(lambda p, q: p * abs(q), *stop_gradients((table, Q))).max()
    U = row_sum(jnp.multiply, table, Q)
    if later.level is not None:
        U += stop_gradients(model.gamma) * later.level[0] * (table - stop_gradients(table)).sum(1)
    return U.reshape(shape), table, (2 * table.shape[1] + 2) * unit_roundoff(U.dtype) * mixed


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


def _judge(
    model: Model, last: Stage, final: Values, budget: Budget, status: Status
) -> tuple[Scalar, Status]:
    """The error bound, and how the solve ended."""
    U, u = stop_gradients(last.values), unit_roundoff(last.U.dtype)
    bound = last.bound + (model.start_rounding + 4 * u * (last.level is not None)) * magnitude(U)
    # With no final reward this is a constant, and XLA would take seconds to fold the search.
    finite = prevent_folding(jnp.isfinite(final))
    status = status.unless_decided(~finite.all(), Code.BAD_FINAL, state=jnp.argmin(finite))
    status = status.unless_decided(~jnp.isfinite(U).all(), Code.OVERFLOW)
    if budget.max_seconds is not None:
        status = status.unless_decided(~jnp.isfinite(bound), Code.OUT_OF_TIME)
    if budget.tol is not None:
        status = status.unless_decided(bound > budget.tol, Code.IMPRECISE, number=bound)
    elif last.drift is not None:
        # Rounding adds up while a value keeps moving one way, as a sum does.
        errors = u * last.drift * abs(stop_gradients(last.U))
        status = status.unless_decided((errors > LOOSEST_ACCURACY * abs(U)).any(), Code.TOO_LONG)
    return bound, status.unless_decided(True, Code.CONVERGED)


def _best(Q: _ByAction) -> tuple[Float[Array, "*state"], Int[Array, "*state"]]:
    """The greatest value, and `first_best` along the first axis."""
    unrolled = len(Q) <= _MOST_UNROLLED
    best = functools.reduce(jnp.maximum, Q) if unrolled else Q.max(0)
    enough = least_tied(best)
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
