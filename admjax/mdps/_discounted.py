"""Discounted values, certified by the bounds of MacQueen and Porteus.

If one backup changes every value by between `low` and `high`, the fixed point lies between
`c * low` and `c * high` above the result, with `c = gamma / (1 - gamma)`. That holds for any
input, so a solver may take any shortcut between backups.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import on_cpu, when
from .._numerics.reductions import extremes, magnitude
from ..core._kernel import LARGEST_REDUCTION, as_one_kernel
from ._kernels import Actions, Dense, Padded, Scalar, Table, Values
from ._loop import Answer, Settings, iterate
from ._methods import Exact, GaussSeidel, Method, Modified, best_actions, is_slow
from ._process import DEFAULT_ACCURACY, Process, Rounding
from ._shortlist import BRISK, back_up_shortlist, has_shortlist
from ._solution import Trace
from ._sweeps import relax_quickly
from ._verdict import Code, Verdict

# The bounds shrink until rounding stops them, and that is noticed, so no cap is needed.
_NO_CAP = 2**31 - 1
# Plain sweeps are known to converge from any start, so extrapolation ends after this many rounds.
_MOST_LEAPING = 256


class _Bounds(NamedTuple):
    """The fixed point is within `bound` of the backup's output plus `shift`.

    Attributes:
        low, high: The least and the greatest change.
        noise: The rounding error of one change.
        size: The magnitude of the input.
        scale: The magnitude of the fixed point.
        tol: The bound to reach.
    """

    shift: Scalar
    bound: Scalar
    low: Scalar
    high: Scalar
    noise: Scalar
    size: Scalar
    scale: Scalar
    tol: Scalar

    @property
    def span(self) -> Scalar:
        return self.high - self.low


class _Backup(NamedTuple):
    """The loop's state.

    Attributes:
        onward: What the next step starts from: `after`, or if `damped` half the way there.
        actions: The policy to evaluate next.
        offset: What was taken off the input to centre it.
        stalled: Sweeps since the error last fell, counted while rounding could be the cause.
        damped: Whether to take half steps, which break a cycle that rounding holds a chain in.
        slow: Whether the last evaluation used all its sweeps.
        brisk: Whether the span has so far shrunk fast with no policy evaluated.
    """

    before: Values
    Q: Table
    after: Values
    onward: Values
    actions: Actions
    bounds: _Bounds
    residual: Scalar
    offset: Scalar
    least_error: Scalar
    stalled: Scalar
    damped: Bool[Array, ""]
    slow: Bool[Array, ""]
    brisk: Bool[Array, ""]
    distance: Scalar
    verdict: Verdict
    row: Trace | None


def solve_discounted(
    process: Process, rounding: Rounding, method: Method, settings: Settings, outcome: Verdict
) -> Answer:
    """Iterate until the bounds meet the tolerance. Does nothing if `outcome` is decided."""
    arguments = process, rounding, method, settings, outcome
    if not (on_cpu() and _is_small(process)):
        return _solve(*arguments)
    # Dispatching a small model's operations one by one would take most of the time.
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    return as_one_kernel(lambda arrays: _solve(*eqx.combine(arrays, rest)), arrays)


def _is_small(process: Process) -> bool:
    return isinstance(process.kernel, Padded) and process.R.size <= LARGEST_REDUCTION


def _solve(
    process: Process, rounding: Rounding, method: Method, settings: Settings, outcome: Verdict
) -> Answer:
    gamma, zero = process.gamma, jnp.zeros_like(process.gamma)
    patience = 20 + 8 / (1 - gamma)
    # Rounding scales with the input, so where there is much of it, the input is shifted to about 0.
    rounds_much = zero.dtype == jnp.float32 or isinstance(process.kernel, Dense)
    centres = rounds_much and not method.textbook and not settings.trace_rows

    def back_up(
        before: Values, Q: Table, old: _Backup | None, work: Array, offset: Scalar
    ) -> _Backup:
        after, actions = method.combine(Q, process), best_actions(Q)
        bounds = _certify(process, rounding, method, settings, before, after)
        residual = jnp.maximum(bounds.high, -bounds.low)
        least, stalled, shown, brisk = jnp.inf + zero, zero, actions, jnp.bool_(True)
        if old is not None:
            least, stalled = old.least_error, old.stalled
            brisk = old.brisk & (BRISK * bounds.span < old.bounds.span)
            if isinstance(method, GaussSeidel):
                residual = magnitude(before - old.before)
            shown = old.actions if isinstance(method, Exact) else actions
        by_residual = settings.residual_tol is not None
        error, spread = (residual, residual) if by_residual else (bounds.bound, bounds.span)
        stuck = (error >= least) & (spread * (1 - gamma) <= 4 * bounds.noise)
        stalled = jnp.where(stuck, stalled + jnp.minimum(work, patience / 3), 0)
        judged = _judge(
            outcome, settings, rounding, gamma, bounds, residual, stuck, stalled > patience
        )
        damped = (stalled > patience / 4) | (old is not None and old.damped)
        row = Trace(before if method.shows_input else after, shown, residual)
        return _Backup(
            before=before,
            Q=Q,
            after=after,
            onward=jnp.where(damped, (before + after) / 2, after),
            actions=actions,
            bounds=bounds,
            residual=residual,
            offset=offset,
            least_error=jnp.minimum(least, error),
            stalled=stalled,
            damped=damped,
            slow=is_slow(work),
            brisk=brisk,
            distance=error
            / (bounds.tol if settings.residual_tol is None else settings.residual_tol),
            verdict=judged,
            row=row if settings.trace_rows else None,
        )

    def evaluate(method: Modified, old: _Backup, leaps: Array) -> tuple[Values, Array]:
        span, goal = old.bounds.span, old.bounds.tol * (1 - gamma)

        def by_policy(carry: tuple[Values, Array]) -> tuple[Values, Array]:
            follow = functools.partial(process.under, old.actions)
            relax = functools.partial(relax_quickly, before=old.before, leaps=leaps)
            return method.evaluate(follow, carry[0], span, goal, old.slow, relax)

        def by_shortlist(carry: tuple[Values, Array]) -> tuple[Values, Array]:
            return back_up_shortlist(process, old.Q, old.actions, carry[0], span, goal)

        skips = old.brisk & method.may_skip(process)
        U, work = when(~old.damped & ~skips, by_policy, (old.onward, jnp.int32(0)))
        if method.may_skip(process) and has_shortlist(process):
            U, work = when(~old.damped & skips, by_shortlist, (U, work))
        return U, work + 1

    def step(old: _Backup, iteration: Int[Array, ""]) -> _Backup:
        U, work, offset = old.onward, jnp.int32(1), zero
        if isinstance(method, GaussSeidel):
            U = method.sweep(process, old.before, jnp.full_like(U, -jnp.inf))
            U = jnp.where(old.damped, (old.before + U) / 2, U)
        elif isinstance(method, Modified):
            U, work = evaluate(method, old, iteration <= _MOST_LEAPING)
        if centres:
            offset = process.centre(U)
        return back_up(U - offset, process.lookahead(U - offset), old, work, offset)

    if settings.initial is None:
        before, Q = jnp.zeros_like(process.start), process.R
    else:
        before = jnp.where(process.terminal, 0, settings.initial)
        Q = process.lookahead(before)
    first = back_up(before, Q, None, jnp.int32(1), zero)
    if method.shows_input:
        first = first._replace(verdict=outcome, least_error=jnp.inf + zero)
    if settings.initial_policy is not None:
        first = first._replace(actions=settings.initial_policy)

    last, outcome, iterations, trace = iterate(
        step, first, settings, counted=not method.shows_input, default_iterations=_NO_CAP
    )
    U, Q, bound, residual = _estimate(process, method, settings, last, outcome.converged)
    # By each state's own value, so that a huge one elsewhere does not make ties of small choices.
    slack = 2 * (1 - gamma) * jnp.minimum(DEFAULT_ACCURACY * abs(U), last.bounds.tol)
    policy = method.policy(Q, slack + 4 * unit_roundoff(U.dtype) * abs(U))
    return Answer(U, Q, policy, process.terminal, bound, residual, iterations, outcome, trace)


def _certify(
    process: Process,
    rounding: Rounding,
    method: Method,
    settings: Settings,
    before: Values,
    after: Values,
) -> _Bounds:
    gamma, u = process.gamma, unit_roundoff(before.dtype)
    (low, high), (least, greatest), (_, size) = extremes(after - before, after, abs(before))
    largest_change = jnp.maximum(high, -low)
    out = jnp.maximum(greatest, -least)
    noise = rounding.of_backup(size, out) + method.extra_rounding(process, out) + u * largest_change

    c = gamma / (1 - gamma)
    shift = c * (low + high) / 2
    scale = jnp.maximum(greatest + shift, -least - shift)
    # Rows that miss 1 contract at a slightly different rate.
    gap = (1 - gamma) - gamma * rounding.miss
    # The model's own numbers were rounded too: its probabilities and gamma move the values.
    per_step = noise + c * rounding.miss * largest_change + 1.5 * u * scale
    bound = c * (high - low) / 2 + per_step / gap + u * (scale + 4 * abs(shift))
    tol = DEFAULT_ACCURACY * scale if settings.tol is None else settings.tol
    return _Bounds(shift, jnp.where(gap > 0, bound, jnp.inf), low, high, noise, size, scale, tol)


def _judge(
    outcome: Verdict,
    settings: Settings,
    rounding: Rounding,
    gamma: Scalar,
    bounds: _Bounds,
    residual: Scalar,
    stuck: Bool[Array, ""],
    given_up: Bool[Array, ""],
) -> Verdict:
    u = unit_roundoff(gamma.dtype)
    at_floor = (bounds.span <= 2 * u * bounds.scale) | (stuck & (bounds.span <= 4 * bounds.noise))
    # A warm start far above the answer has rounding of its own, which further sweeps remove.
    at_floor &= bounds.size <= 2 * bounds.scale
    if settings.residual_tol is not None:
        met, hopeless = residual < settings.residual_tol, given_up
    elif settings.tol is not None:
        met = bounds.bound <= bounds.tol
        hopeless = given_up | (at_floor & (1.5 * u * bounds.scale > bounds.tol * (1 - gamma)))
    else:
        hopeless = given_up | at_floor
        says_something = bounds.bound <= bounds.scale + rounding.reward_size + rounding.cancelled
        met = (bounds.bound <= bounds.tol) | (hopeless & says_something)
    outcome = outcome.unless_decided(~jnp.isfinite(bounds.scale + bounds.span), Code.OVERFLOW)
    outcome = outcome.unless_decided(met, Code.CONVERGED)
    return outcome.unless_decided(hopeless, Code.IMPRECISE, number=bounds.bound)


def _estimate(
    process: Process, method: Method, settings: Settings, last: _Backup, converged: Array
) -> tuple[Values, Table, Scalar, Scalar]:
    """`U`, `Q`, their error bound and residual: at the middle of the bounds, or as iterated.

    The plain iterate is often far better than its bound, and keeps exact zeros exact, so it is
    preferred where it costs little. The book's methods also show it when they stop early.
    """
    gamma, bounds = process.gamma, last.bounds
    plain = gamma * last.offset
    plain_bound = bounds.bound + abs(bounds.shift - plain)
    as_in_book = (~converged | (settings.residual_tol is not None)) & method.textbook
    affordable = jnp.maximum(2 * bounds.bound, bounds.tol) if settings.tol is None else bounds.tol
    keeps = as_in_book | (plain_bound <= affordable)
    shift = jnp.where(keeps, plain, bounds.shift)
    bound = jnp.where(keeps, plain_bound, bounds.bound)
    U = jnp.where(process.terminal, 0, last.after + shift)
    Q = jnp.where(process.terminal[:, None], last.Q, last.Q + shift)
    drift = (1 - gamma) * shift
    residual = jnp.maximum(gamma * bounds.high - drift, drift - gamma * bounds.low)
    if isinstance(method, GaussSeidel):
        U = jnp.where(as_in_book, last.before, U)
        bound += jnp.where(as_in_book, jnp.maximum(bounds.high, -bounds.low), 0)
    return U, Q, bound, jnp.where(as_in_book, last.residual, residual)
