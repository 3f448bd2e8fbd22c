"""Iterating towards discounted values, until `_discounted_bounds` accepts a backup."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import run_if, select
from .._numerics.reductions import magnitude
from .._numerics.xla.backend import backend_of
from .._numerics.xla.one_kernel import LARGEST_REDUCTION, as_one_kernel
from ._discounted_bounds import Bounds, certify, change_by_state, judge, judge_by_state
from ._kernels import Actions, Dense, Padded, Scalar, Table, Values
from ._loop import Answer, Settings, iterate
from ._methods import Exact, GaussSeidel, Method, Modified, best_actions, is_slow, tie_share
from ._process import DEFAULT_ACCURACY, LOOSEST_ACCURACY, Process, Rounding
from ._shortlist import BRISK, back_up_shortlist, has_shortlist
from ._solution import Trace
from ._sweeps import relax_quickly
from ._verdict import Verdict

# The bounds shrink until rounding stops them, and that is noticed, so no cap is needed.
_NO_CAP = 2**31 - 1
# Plain sweeps are known to converge from any start, so extrapolation ends after this many rounds.
_MOST_LEAPING = 256
# The most sweeps to wait for a change that rounding could explain to shrink further.
_LONGEST_WAIT = 20_000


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
    bounds: Bounds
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
    if not (backend_of().whole_loop and _is_small(process)):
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
        bounds = certify(process, rounding, method, settings, before, after)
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
        distance = error / (bounds.tol if settings.residual_tol is None else settings.residual_tol)
        noise, rounds = bounds.noise, jnp.int32(0) if old is None else old.by_state
        watches_states = by_default and old is not None
        if watches_states:
            change = change_by_state(process, method, before, Q, after, actions, rounds > 0)
            own = change, change, (rounding.terms + 3) * u
            error, spread, noise = select(rounds > 0, own, (error, spread, noise))
        stuck = (error >= least) & (spread * (1 - gamma) <= 4 * noise)
        if watches_states:
            # A new policy may well change more than the last did.
            stuck &= (rounds == 0) | (error <= 64 * noise) | (actions == old.actions).all()  # pyright: ignore[reportOptionalMemberAccess]
        stalled = jnp.where(stuck, stalled + jnp.minimum(work, patience / 3), 0)
        judged = judge(
            outcome, settings, rounding, process, bounds, residual, stuck, stalled > patience
        )
        damped = (stalled > patience / 4) | (old is not None and old.damped)
        least = jnp.minimum(least, error)
        if watches_states:
            # Near a gamma of 1, even a change of a few roundoffs leaves a long way to go.
            at_floor = error <= jnp.clip(LOOSEST_ACCURACY / 8 * (1 - gamma), 2 * u, 8 * u)
            wait = jnp.where(error <= 4 * noise, jnp.minimum(patience / 8, _LONGEST_WAIT), patience)
            at_floor |= stalled > wait
            own = judge_by_state(outcome, gamma, bounds, error, at_floor, rounds)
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
            distance=distance,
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
        U, work = run_if(
            ~old.damped & ~skips & (old.by_state != 1), by_policy, (old.onward, jnp.int32(0))
        )
        if method.may_skip(process) and has_shortlist(process):
            U, work = run_if(~old.damped & skips, by_shortlist, (U, work))
        return U, work + 1

    def step(old: _Backup, iteration: Int[Array, ""]) -> _Backup:
        U, work, offset = old.onward, jnp.int32(1), zero
        if isinstance(method, GaussSeidel):
            U = method.sweep(process, old.before, jnp.full_like(U, -jnp.inf))
            U = jnp.where(old.damped, (old.before + U) / 2, U)
        elif isinstance(method, Modified):
            U, work = evaluate(method, old, iteration <= _MOST_LEAPING)
        if by_default and not method.textbook:
            U = jnp.where(old.by_state == 1, _uncentred(process, U, old), U)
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


def _uncentred(process: Process, U: Values, last: _Backup) -> Values:
    """Where to go on from by state. What may be only the error of larger values becomes 0."""
    bounds, plain = last.bounds, process.gamma * last.offset
    U += jnp.where(abs(bounds.shift - plain) <= 2 * bounds.error, plain, bounds.shift)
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
