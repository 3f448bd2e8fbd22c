"""One policy that earns what a mixture of policies does (Derman, 1970).

It takes each action as often as the mixture does. With a discount that always works. For the
average it works unless the policies settle in different places, so each candidate is evaluated.
"""

from collections.abc import Iterator

import numpy as np

from ...models._host import ByRow, ChainSolver, Rows, Vector, closed_classes, flagged, repeatable
from .master import ByMember, Master
from .objectives import TOO_LONG, Best, Corner, Objectives, Unsolvable

# A state with no more than this share of the visits counts as never reached, if that does no harm.
_NEVER = 1e-12
# The share of their sizes by which the policy's totals may fall short of the mixture's.
_SHORTFALL = 1e-7


def stationary_policy(
    objectives: Objectives, master: Master, best: Best, visits: list[Vector]
) -> tuple[Corner, np.ndarray | None]:
    """The policy, and the states where it follows the mixture's `visits` if that is all it does.

    Where it never goes, it takes the actions that are best at the limits' prices.
    """
    wanted, signs = master.mixture(), np.append(1, -np.ones(len(master.limits)))
    allowed = _SHORTFALL * wanted.sizes + 1e-14 * np.append(0, master.scales)
    for shares, followed in _candidates(objectives, master, best, visits):
        found = objectives.evaluate(shares)
        if (signs * (wanted.totals - found.totals) <= allowed).all():
            return found, followed
    if not objectives.average:
        raise Unsolvable(TOO_LONG)
    raise Unsolvable(
        f"Within these limits the best average reward is {wanted.totals[0]:.6g}, but no policy "
        "was found that earns it from the state alone: it divides its time between places that it "
        "does not move between. Use gamma < 1 in place of average=True."
    )


def _candidates(
    objectives: Objectives, master: Master, best: Best, visits: list[Vector]
) -> Iterator[tuple[ByRow, np.ndarray | None]]:
    rows, amounts = objectives.rows, master.amounts()
    count = len(rows.states)

    def mixed(amounts: ByMember, visits: list[Vector]) -> ByRow:
        parts = zip(amounts, master.members, visits, strict=True)
        each = [np.bincount(x.policy, w * own, count) for w, x, own in parts if x is not None]
        return np.sum(each, 0)

    priced, used = 1.0 * flagged(best.policy, count), mixed(amounts, visits)
    yield _following(rows, used, priced, _NEVER * used.sum())
    yield _following(rows, used, priced)
    if not objectives.average:
        return

    # Each policy also has its own way to where it settles (Hordijk and Kallenberg, 1984).
    start = objectives.model.start
    ways = [start if x is None else _on_the_way(rows.take(x.policy), start) for x in master.members]
    arriving = _following(rows, mixed(amounts, ways), priced)[0]
    yield _following(rows, used, arriving)[0], None

    # If it costs nothing to move between those places, a policy that does so joins the mixture.
    roaming = _following(rows, 1.0 * repeatable(rows, best.tied)[0], priced)[0]
    leaving, rates = master.room_for(master.column(objectives.evaluate(roaming)))
    amount = amounts[leaving] / rates[leaving] / 2
    roamed = roaming * objectives.visits(rows.mixed(roaming))[rows.states]
    used = mixed(np.maximum(amounts - amount * rates, 0), visits) + amount * roamed
    yield _following(rows, used, arriving)[0], None


def _following(
    rows: Rows, used: ByRow, otherwise: ByRow, least: float = 0
) -> tuple[ByRow, np.ndarray]:
    """Each row's share of its state's use, and the states that have more than the `least`."""
    by_state = np.bincount(rows.states, used)
    reached = by_state > least
    shares = used / np.where(reached, by_state, 1)[rows.states]
    return np.where(reached[rows.states], shares, otherwise), reached


def _on_the_way(chain: Rows, start: Vector) -> Vector:
    """The visits to each state that the chain leaves for good."""
    closed = closed_classes(chain)
    return ~closed * abs(ChainSolver(chain.stopping(closed)).solve(start, transposed=True))
