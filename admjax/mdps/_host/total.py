"""Total reward on the host. A discount is a chance to end, so this is discounted reward too."""

from typing import NamedTuple

import numpy as np

from ...models._host import (
    FEW_STATES,
    ROUNDOFF,
    ByRow,
    ChainSolver,
    Choice,
    RowFlags,
    Rows,
    StateFlags,
    Vector,
    repeatable,
    route,
)
from .._model.failures import Code
from .._model.rounding import LOOSEST_ACCURACY
from .certificate import UNDERFLOW, Backed, back_up, errors_of
from .optimiser import Control, Found, Optimiser
from .reduction import Reduction, reduce, with_certain_values

_MOST_ATTEMPTS = 4
# An error is about the last change times the length of an episode, so sweeps aim well below `tol`.
_MARGIN = 1e-3
# With a discount, a gain this far below the smallest reward is not worth a round.
_NEGLIGIBLE = 1e-20


class Totals(NamedTuple):
    """A solve's answer, in float64. Lost states are worth minus infinity.

    Attributes:
        policy: It earns `U`. Ties go to a way to an end where one is needed, and then to the first.
        bound: On the error of `U` and `Q`, the rounding of the model's numbers included.
        state: The one that a code names.
    """

    U: Vector
    Q: ByRow
    policy: Choice
    bound: float
    residual: float
    rounds: int
    code: Code
    state: int = 0


class _Certified(NamedTuple):
    found: Found
    backed: Backed
    bound: float
    goal: float
    rounds: int


@np.errstate(all="ignore")
def solve_total(
    rows: Rows,
    start: StateFlags,
    *,
    discounted: bool = False,
    tol: float | None = None,
    initial: Vector | None = None,
    tie: float = 1e-11,
    control: Control = Control(),  # noqa: B008
) -> Totals | None:
    """The greatest total, or `None` if that rests on a cycle that both pays and costs.

    Args:
        start: The states that must not be lost.
        discounted: Whether the leaks stand for a discount, and not only for ends.
        tie: Values that differ by at most this share tie.
    """
    reduction, too_coarse = reduce(rows), Code.IMPRECISE if discounted else Code.TOO_LONG
    lost, mixed = reduction.lost, reduction.mixed
    if (lost & start).any():
        return _failed(rows, Code.ENDLESS, np.argmax(lost & start))
    if reduction.paying.any():
        return _failed(rows, Code.UNBOUNDED, rows.states[np.argmax(reduction.paying)])
    if lost.any() and mixed.any() and (mixed & repeatable(rows, lost[rows.states])[0]).any():
        return None

    best, sure = _certified(reduction, tol, initial, control), None
    if (best is None or best.bound > best.goal) and (fixed := with_certain_values(reduction)):
        other = _certified(fixed[0], tol, None, control)
        if other is not None and (best is None or other.bound <= best.bound):
            best, (reduction, sure) = other, fixed
    if best is None or best.bound == np.inf:
        if mixed.any():
            return None
        if best is None or not best.found.settled or _lasts_too_long(reduction.rows, best.found):
            return _failed(rows, too_coarse)

    (U, chosen, _), left = best.found, reduction.rows
    backed = best.backed if left is rows else back_up(rows, U)
    Q = rows.rewards + backed.ahead + rows.stays * U[rows.states]
    if lost.any():
        Q[lost[rows.states] | rows.any(lost[rows.columns])] = -np.inf
    tied = _tied(rows, reduction, U, Q, backed, chosen, sure, tie)
    policy = rows.first(tied) if discounted else _ending(rows, reduction, U, tied)

    size, gains = abs(U).max(), best.backed.gains
    # `Q` is one backup further. An entry far larger than any value has its own rounding on top.
    paid = min(rows.sizes.max(), 2 * size + (rows.sizes - abs(rows.rewards)).max())
    share = rows.roundoff + rows.rounding.max()
    bound = best.bound + share * (2 * size + paid) + 1e50 * UNDERFLOW * (paid > 0)
    code = Code.CONVERGED
    if best.bound == np.inf and discounted:
        code = Code.IMPRECISE
    elif tol is None and LOOSEST_ACCURACY * (size + left.sizes[chosen].max()) < best.bound < np.inf:
        code = too_coarse
    residual = abs(left.best(gains)).max()
    return Totals(np.where(lost, -np.inf, U), Q, policy, bound, residual, best.rounds, code)


def _certified(
    reduction: Reduction, tol: float | None, initial: Vector | None, control: Control
) -> _Certified | None:
    """Solve, and go on more finely while the bound misses its goal for want of that."""
    rows, best, slack = reduction.rows, None, 0.0
    optimiser = Optimiser(rows, control, *reduction[-3:])
    is_coarse = rows.roundoff > 1e-10
    share, amount = (
        (1e-10 if is_coarse else 1e-12, np.inf) if tol is None else (1e-9, _MARGIN * tol)
    )
    if rows.leaks.all():
        slack = _NEGLIGIBLE * rows.sizes.min(initial=1, where=rows.sizes > 0)
    U = np.zeros(rows.n_states) if initial is None else initial
    for _ in range(_MOST_ATTEMPTS):
        try:
            found = optimiser.maximise(rows.rewards, U, share, amount, slack=slack)
        except FloatingPointError:
            break
        (U, policy, _), swept, rounds = found, optimiser.sweeping, optimiser.rounds
        goal = tol / 2 if tol is not None else (1e-3 if is_coarse else 1e-8) * abs(U).max()
        backed, unsettled = back_up(rows, U), np.zeros_like(U)
        changes = abs(backed.gains[policy])
        if is_rough := swept and (changes > backed.rounding[policy]).any():
            unsettled = np.minimum(share * abs(U), amount)
            unsettled *= min((changes / (rows.rates[policy] * unsettled + UNDERFLOW)).max(), 1) / 2
        bound = errors_of(optimiser, U, policy, backed, unsettled, goal).max()
        if best is None or bound <= best.bound:
            best = _Certified(found, backed, bound if bound >= 0 else np.inf, goal, rounds)
        if bound <= goal or not swept or not (is_rough or bound == np.inf):
            break
        finer = min(goal / bound / 4, 0.1)
        share, amount = share * finer, amount * finer if finer else amount
        optimiser.sweeping &= share > 16 * ROUNDOFF
    return best


def _tied(
    rows: Rows,
    reduction: Reduction,
    U: Vector,
    Q: ByRow,
    backed: Backed,
    chosen: Choice,
    sure: RowFlags | None,
    tie: float,
) -> RowFlags:
    """The best rows, among which are those of the policy that was certified."""
    # A long episode adds up what each step gives away, so a tie is held to that step's rounding.
    slack = np.minimum(tie * abs(U)[rows.states], 64 * backed.noise + tie * rows.sizes)
    tied = (backed.gains >= -slack) & (-np.inf < Q)
    trusted = reduction.origins[chosen]
    if sure is not None:
        fixed = reduction.rows.having(sure)
        tied &= ~fixed[rows.states]
        trusted = np.append(trusted[~fixed], reduction.origins[sure])
    tied[trusted] = True
    return tied | reduction.idle


def _ending(rows: Rows, reduction: Reduction, U: Vector, tied: RowFlags) -> Choice:
    """The tied rows that lead to an end, or else to rest."""
    idle = reduction.idle
    # Where the only cycles are those of states that rest, a large model is not worth the search.
    any_will_do = (
        rows.n_states > FEW_STATES and not reduction.may_loop and not rows.rates[idle].any()
    )
    if np.count_nonzero(tied) == rows.n_states:
        return rows.first(tied)
    if any_will_do:
        moving = rows.first(tied & ~idle)
        return np.where(moving < len(idle), moving, rows.first(idle))
        return rows.first(tied)
    policy, ends = route(rows, tied, reduction.lost)
    if ends.all():
        return policy
    at_rest = ~ends & rows.having(idle) & (U <= 0)
    later, _ = route(rows, tied, ends | at_rest)
    return np.where(ends, policy, np.where(at_rest, rows.first(idle), later))


def _lasts_too_long(rows: Rows, found: Found) -> bool:
    chain = rows.take(found.policy)
    try:
        return ChainSolver(chain).solve(chain.rates).max() * chain.rounding.max() > LOOSEST_ACCURACY
    except FloatingPointError:
        return True


def _failed(rows: Rows, code: Code, state: int | np.integer = 0) -> Totals:
    U, Q = np.full(rows.n_states, np.nan), np.full(len(rows.states), np.nan)
    policy = rows.first(np.ones(len(Q), bool))
    return Totals(U, Q, policy, np.inf, np.inf, 0, code, int(state))
