"""Total reward on the host. A discount is a chance to end, so this is discounted reward too."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._host import (
    FEW_STATES,
    ROUNDOFF,
    ByRow,
    Choice,
    RowFlags,
    Rows,
    StateFlags,
    Vector,
    flagged,
    repeatable,
)
from .._model.failures import Code
from .._model.rounding import LOOSEST_ACCURACY
from .certificate import UNDERFLOW, Backed, back_up, errors_of
from .endings import first_exit, nearest_end
from .optimiser import Control, Found, Optimiser
from .reduction import (
    Reduction,
    reduce,
    with_best_ending_at,
    with_certain_values,
    without_slight_costs,
)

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
        may_rest: Whether the policy may go round a free cycle of several states for ever.
    """

    U: Vector
    Q: ByRow
    policy: Choice
    bound: float
    residual: float
    rounds: int
    code: Code
    state: int = 0
    may_rest: bool = False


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
    reduction = reduce(rows)
    if reduction.paying.any():
        found = _failed(rows, Code.UNBOUNDED, rows.states[np.argmax(reduction.paying)])
    else:
        found = _solved(rows, reduction, discounted, tol, initial, tie, control)
    if (at_risk := reduction.lost & start).any():
        found = found or _failed(rows, Code.ENDLESS)
        return found._replace(code=Code.ENDLESS, state=int(np.argmax(at_risk)), bound=np.inf)
    return found


def _solved(
    rows: Rows,
    reduction: Reduction,
    discounted: bool,
    tol: float | None,
    initial: Vector | None,
    tie: float,
    control: Control,
) -> Totals | None:
    lost, mixed = reduction.lost, reduction.mixed
    too_coarse = Code.IMPRECISE if discounted else Code.TOO_LONG
    if lost.any() and mixed.any() and (mixed & repeatable(rows, lost[rows.states])[0]).any():
        return None

    best, sure = _certified(reduction, tol, initial, control), None
    if (best is None or best.bound > best.goal) and (fixed := with_certain_values(reduction)):
        other = _certified(fixed[0], tol, None, control)
        if other is not None and (best is None or other.bound <= best.bound):
            best, (reduction, sure) = other, fixed
    if best is None or (best.bound == np.inf and not best.found.settled):
        return None if mixed.any() else _failed(rows, too_coarse)
    # In a large model, a search for the nearest end would take as long as the solve.
    searches = not discounted and (rows.n_states <= FEW_STATES or best.bound == np.inf)
    if best.bound == np.inf:
        if (earned := _earned(reduction.rows, best.found.policy, tol, control)) is None:
            return None if mixed.any() else _failed(rows, too_coarse)
        best = best._replace(bound=_enclosed(reduction, best.found.U, earned, tol, control))
        if best.bound == np.inf and mixed.any():
            return None

    (U, chosen, _), left = best.found, reduction.rows
    Q = (
        rows.rewards
        + (best.backed.ahead if left is rows else rows.expect(U))
        + rows.stays * U[rows.states]
    )
    if lost.any():
        Q[lost[rows.states] | rows.any(lost[rows.columns])] = -np.inf
    tied = _tied(reduction, best, sure, tie, strict=reduction.may_loop and not searches)
    policy = (nearest_end if searches else first_exit)(rows, reduction, U, tied)

    size, gains = abs(U).max(), best.backed.gains
    # `Q` is one backup further. An entry far larger than any value has its own rounding on top.
    paid = min(rows.sizes.max(), 2 * size + (rows.sizes - abs(rows.rewards)).max())
    share = rows.roundoff + 2 * rows.rounding.max()
    bound = (
        best.bound
        + share * (max(U.max(), 0) - min(U.min(), 0) + paid)
        + 1e50 * UNDERFLOW * (paid > 0)
    )
    code = Code.CONVERGED
    if best.bound == np.inf and discounted:
        code = Code.IMPRECISE
    elif tol is None and LOOSEST_ACCURACY * (size + left.sizes[chosen].max()) < best.bound < np.inf:
        code = too_coarse
    residual = abs(left.best(gains)).max()
    U, may_rest = np.where(lost, -np.inf, U), bool(rows.rates[reduction.idle].any())
    return Totals(U, Q, policy, bound, residual, best.rounds, code, may_rest=may_rest)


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
    U = _first_values(reduction) if initial is None else initial
    for _ in range(_MOST_ATTEMPTS):
        try:
            found = optimiser.maximise(rows.rewards, U, share, amount, slack=slack)
        except FloatingPointError:
            break
        (U, policy, _), swept, rounds = found, optimiser.sweeping, optimiser.rounds
        goal = tol / 2 if tol is not None else (1e-3 if is_coarse else 1e-8) * abs(U).max()
        backed, unsettled = back_up(rows, U), np.zeros_like(U)
        if policy is None:
            found = found._replace(policy=(policy := rows.greedy(backed.gains / rows.rates)))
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


def _earned(rows: Rows, policy: Choice, tol: float | None, control: Control) -> _Certified | None:
    """The policy's own values, unless its episodes are too long for those to mean anything."""
    found = _certified(reduce(rows.take(policy)), tol, None, control)
    return found if found and found.bound <= LOOSEST_ACCURACY * abs(found.found.U).max() else None


def _enclosed(
    reduction: Reduction, U: Vector, earned: _Certified, tol: float | None, control: Control
) -> float:
    """A bound from a policy's values below, and from those of a more generous problem above."""
    generous = [functools.partial(with_best_ending_at, share=share) for share in (1e-8, 1e-4)]
    for relax in [without_slight_costs] if reduction.may_loop else generous:
        if (relaxed := relax(reduction, U)) and (above := _certified(relaxed, tol, U, control)):
            bound = max(abs(each.found.U - U).max() + each.bound for each in (above, earned))
            if bound <= min(LOOSEST_ACCURACY * abs(U).max(), tol or np.inf):
                return bound
    return np.inf


def _first_values(reduction: Reduction) -> Vector:
    """From above, sweeps would go round a cycle for as long as that cost less than the way out."""
    rows = reduction.rows
    if not reduction.may_loop:
        return np.zeros(rows.n_states)
    costs = np.minimum(rows.best(rows.rewards / rows.rates), 0)
    return 3 * costs * np.where(reduction.ranks < rows.n_states, reduction.ranks + 1, 0)


def _tied(
    reduction: Reduction, best: _Certified, sure: RowFlags | None, tie: float, *, strict: bool
) -> RowFlags:
    """The best of the original rows, among which are those of the policy that was certified.

    If they are `strict`, the certificate has shown that no policy can stay among them for ever.
    """
    rows, (U, chosen, _), (_, gains, _, noise) = reduction.rows, best.found, best.backed
    # A long episode adds up what each step gives away, so a tie is held to that step's rounding.
    slack = np.minimum(
        tie * abs(U)[rows.states], noise if strict else 64 * noise + tie * rows.sizes
    )
    tied = gains >= -slack
    tied[chosen] = True
    if sure is not None:
        tied = np.where(rows.having(sure)[rows.states], sure, tied)
    if len(tied) == len(reduction.idle) and not reduction.idle.any():
        return tied
    return flagged(reduction.origins[np.flatnonzero(tied)], len(reduction.idle)) | reduction.idle


def _failed(rows: Rows, code: Code, state: int | np.integer = 0) -> Totals:
    U, Q = np.full(rows.n_states, np.nan), np.full(len(rows.states), np.nan)
    policy = rows.first(np.ones(len(Q), bool))
    return Totals(U, Q, policy, np.inf, np.inf, 0, code, int(state))
