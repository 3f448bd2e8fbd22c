"""Discounted values, certified by the bounds of MacQueen and Porteus.

If one backup changes every value by between `low` and `high`, the fixed point lies between
`c * low` and `c * high` above the result, with `c = gamma / (1 - gamma)`. That holds for any
input, so a solver may take any shortcut between backups.

Those bounds are shared by all the states, so they say little of a value far below the largest.
Where there is one, the default tolerance goes on *by state*, until each has settled on its own
scale.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import on_cpu, select, when
from .._numerics.reductions import extremes, magnitude
from ..core._kernel import LARGEST_REDUCTION, as_one_kernel
from ._kernels import Actions, Dense, Padded, Scalar, Table, Values, rows_of
from ._loop import Answer, Settings, iterate
from ._methods import Exact, GaussSeidel, Method, Modified, best_actions, is_slow, tie_share
from ._process import DEFAULT_ACCURACY, LOOSEST_ACCURACY, Process, Rounding
from ._scales import least_scale, relative_change, term_sizes
from ._shortlist import BRISK, back_up_shortlist, has_shortlist
from ._solution import Trace
from ._sweeps import relax_quickly
from ._verdict import Code, Verdict

# The bounds shrink until rounding stops them, and that is noticed, so no cap is needed.
_NO_CAP = 2**31 - 1
# Plain sweeps are known to converge from any start, so extrapolation ends after this many rounds.
_MOST_LEAPING = 256
# The share of its own size to which the default tolerance finds even the smallest value.
_ACCURACY_BY_STATE = 1e-6


class _Bounds(NamedTuple):
    """The fixed point is within `bound` of the backup's output plus `shift`.

    Attributes:
        low, high: The least and the greatest change.
        noise: The rounding error of one change.
        size: The magnitude of the input.
        scale: The magnitude of the fixed point.
        tol: The bound to reach.
        error: The likely error, where `bound` is the worst.
        smallest: The least magnitude of the fixed point at a state that is not terminal.
        allowed: The error that this can bear.
    """

    shift: Scalar
    bound: Scalar
    low: Scalar
    high: Scalar
    noise: Scalar
    size: Scalar
    scale: Scalar
    tol: Scalar
    error: Scalar
    smallest: Scalar
    allowed: Scalar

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
        by_state: The rounds begun since the shared bounds were met.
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
    by_state: Int[Array, ""]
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
    by_default = settings.tol is None and settings.residual_tol is None
    u = unit_roundoff(zero.dtype)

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
        noise, rounds = bounds.noise, jnp.int32(0) if old is None else old.by_state
        watches_states = by_default and old is not None
        if watches_states:
            change = _change_by_state(process, method, before, Q, after, actions, rounds > 0)
            own = change, change, (rounding.terms + 3) * u
            error, spread, noise = select(rounds > 0, own, (error, spread, noise))
        stuck = (error >= least) & (spread * (1 - gamma) <= 4 * noise)
        stalled = jnp.where(stuck, stalled + jnp.minimum(work, patience / 3), 0)
        judged = _judge(
            outcome, settings, rounding, process, bounds, residual, stuck, stalled > patience
        )
        damped = (stalled > patience / 4) | (old is not None and old.damped)
        least = jnp.minimum(least, error)
        if watches_states:
            at_floor = (error <= 8 * u) | (stuck & (error <= 4 * noise)) | (stalled > patience)
            own = _judge_by_state(outcome, gamma, bounds, error, at_floor, rounds)
            judged = select(rounds > 0, own, judged)
        if by_default:
            begins = (
                outcome.running & judged.converged & (rounds == 0) & (bounds.error > bounds.allowed)
            )
            afresh = outcome, jnp.inf + zero, zero, jnp.bool_(False)
            judged, least, stalled, damped = select(
                begins, afresh, (judged, least, stalled, damped)
            )
            rounds += begins | (rounds > 0)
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
            least_error=least,
            stalled=stalled,
            damped=damped,
            slow=is_slow(work),
            brisk=brisk & (rounds == 0),
            by_state=rounds,
            distance=residual / settings.residual_tol if by_residual else bounds.bound / bounds.tol,
            verdict=judged,
            row=row if settings.trace_rows else None,
        )

    def evaluate(method: Modified, old: _Backup, leaps: Array) -> tuple[Values, Array]:
        span, goal = old.bounds.span, old.bounds.tol * (1 - gamma)

        def by_policy(carry: tuple[Values, Array]) -> tuple[Values, Array]:
            follow = functools.partial(process.under, old.actions)
            # Enough sweeps that their headway shows above rounding.
            least = jnp.where(
                old.by_state > 0, (2 << jnp.minimum(old.by_state, 8)) + patience / 50, 0
            )
            relax = functools.partial(relax_quickly, before=old.before, leaps=leaps, least=least)
            return method.evaluate(follow, carry[0], span, goal, old.slow, relax)

        def by_shortlist(carry: tuple[Values, Array]) -> tuple[Values, Array]:
            return back_up_shortlist(process, old.Q, old.actions, carry[0], span, goal)

        skips = old.brisk & method.may_skip(process)
        U, work = when(
            ~old.damped & ~skips & (old.by_state != 1), by_policy, (old.onward, jnp.int32(0))
        )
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
        if by_default and not method.textbook:
            U = jnp.where(old.by_state == 1, _uncentred(process, old), U)
        if centres:
            offset = jnp.where(old.by_state > 0, 0, process.centre(U))
        return back_up(U - offset, process.lookahead(U - offset), old, work, offset)

    if settings.initial is None:
        before, Q = jnp.zeros_like(process.start), process.R
    else:
        before = jnp.where(process.terminal, 0, settings.initial)
        Q = process.lookahead(before)
    first = back_up(before, Q, None, jnp.int32(1), zero)
    if method.shows_input:
        first = first._replace(verdict=outcome, least_error=jnp.inf + zero, by_state=jnp.int32(0))
    if settings.initial_policy is not None:
        first = first._replace(actions=settings.initial_policy)

    last, outcome, iterations, trace = iterate(
        step, first, settings, counted=not method.shows_input, default_iterations=_NO_CAP
    )
    U, Q, bound, residual = _estimate(process, method, settings, last, outcome.converged)
    # By each state's own value, so that a huge one elsewhere does not make ties of small choices.
    slack = 2 * (1 - gamma) * jnp.minimum(DEFAULT_ACCURACY * abs(U), last.bounds.tol)
    policy = method.policy(Q, slack + tie_share(U.dtype) * abs(U))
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
    bound = jnp.where(gap > 0, bound + process.start_rounding * scale, jnp.inf)
    tol = DEFAULT_ACCURACY * scale if settings.tol is None else settings.tol
    error = c * (high - low) / 2 + 4 * u * scale / (1 - gamma)
    smallest = jnp.zeros_like(scale)
    if settings.tol is None:
        [(smallest, _)] = extremes(jnp.where(process.terminal, jnp.inf, abs(after + shift)))
    allowed = jnp.maximum(_ACCURACY_BY_STATE, 64 * u / (1 - gamma)) * smallest
    return _Bounds(shift, bound, low, high, noise, size, scale, tol, error, smallest, allowed)


def _judge(
    outcome: Verdict,
    settings: Settings,
    rounding: Rounding,
    process: Process,
    bounds: _Bounds,
    residual: Scalar,
    stuck: Bool[Array, ""],
    given_up: Bool[Array, ""],
) -> Verdict:
    gamma, u = process.gamma, unit_roundoff(process.gamma.dtype)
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
        # Rounding adds up over 1 / (1 - gamma) steps, unless episodes end far sooner.
        may_end = (bounds.smallest <= bounds.error) | process.terminal.any()
        is_short = may_end & (2 * u * bounds.scale <= LOOSEST_ACCURACY * rounding.reward_size)
        is_close = is_short | (2 * u <= LOOSEST_ACCURACY * (1 - gamma))
        met = (bounds.bound <= bounds.tol) | (hopeless & says_something & is_close)
    outcome = outcome.unless_decided(~jnp.isfinite(bounds.scale + bounds.span), Code.OVERFLOW)
    outcome = outcome.unless_decided(met, Code.CONVERGED)
    return outcome.unless_decided(hopeless, Code.IMPRECISE, number=bounds.bound)


def _change_by_state(
    process: Process,
    method: Method,
    before: Values,
    Q: Table,
    after: Values,
    actions: Actions,
    needed: Bool[Array, ""],
) -> Scalar:
    def measure(carry: tuple[Values, Scalar]) -> tuple[Values, Scalar]:
        # The input is changed on its way through, or XLA would do all this whether needed or not.
        U = carry[0]
        scales = rows_of(term_sizes(process, U, Q), actions)[:, 0] + method.bonus(process)
        return scales, relative_change(after - U, scales, least_scale(process))

    return when(needed, measure, (before, jnp.zeros_like(process.gamma)))[1]


def _judge_by_state(
    outcome: Verdict,
    gamma: Scalar,
    bounds: _Bounds,
    change: Scalar,
    at_floor: Bool[Array, ""],
    rounds: Int[Array, ""],
) -> Verdict:
    met = change <= _ACCURACY_BY_STATE / 4 * (1 - gamma)
    met &= jnp.maximum(bounds.high, -bounds.low) <= 2 * bounds.tol * (1 - gamma)
    outcome = outcome.unless_decided(~jnp.isfinite(bounds.scale + bounds.span), Code.OVERFLOW)
    outcome = outcome.unless_decided(met | at_floor, Code.CONVERGED)
    # By now the discount alone has shrunk any error through the whole range of the numbers.
    too_many = rounds * (1 - gamma) > 4 * jnp.log(jnp.finfo(gamma.dtype).max)
    return outcome.unless_decided(too_many, Code.IMPRECISE, number=bounds.bound)


def _uncentred(process: Process, last: _Backup) -> Values:
    """Where to go on from by state. What may be only the error of larger values becomes 0."""
    bounds, plain = last.bounds, process.gamma * last.offset
    U = last.after + jnp.where(abs(bounds.shift - plain) <= 2 * bounds.error, plain, bounds.shift)
    return jnp.where(process.terminal | (abs(U) <= 3 * bounds.error), 0, U)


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
    affordable = bounds.tol
    if settings.tol is None:
        affordable = jnp.maximum(2 * bounds.bound, bounds.tol)
        affordable = jnp.minimum(affordable, bounds.bound + bounds.allowed / 4)
    keeps = as_in_book | (plain_bound <= affordable) | (last.by_state > 1)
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
