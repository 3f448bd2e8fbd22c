"""What the graph alone says of total reward, and the smaller problem that is left.

A set that a policy can stay in for free gives the Bellman equation many solutions. Each such end
component becomes one state, with the set's exits and the choice to rest at 0. A state is *lost* if
every policy risks losing reward for ever, and the others are solved without the rows that may lead
to it. On the rows that remain, a policy either ends or loses for ever.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ...models._host import (
    ByRow,
    RowFlags,
    Rows,
    StateFlags,
    Vector,
    avoiding,
    flagged,
    repeatable,
    steps_to,
    surely_ending,
)

# A cost of fewer roundoffs than this, beside the values around it, is slight.
_SLIGHT = 32


class Reduction(NamedTuple):
    """The same states with fewer rows. Flags by row are for the original ones.

    Attributes:
        origins: The original of each row.
        idle: The rows of the free end components.
        paying: The rows that pay, on cycles that never cost.
        mixed: The rows that pay, if some may lie on cycles that cost too.
        components, ranks, may_loop: As for `Optimiser`.
    """

    rows: Rows
    origins: Int[np.ndarray, " row"]
    idle: RowFlags
    paying: RowFlags
    mixed: RowFlags
    lost: StateFlags
    components: Any = None
    ranks: Any = None
    may_loop: bool = False


def reduce(rows: Rows) -> Reduction:
    """In time about in proportion to the entries."""
    count, inner = len(rows.states), rows.leaks == 0
    none, nowhere = np.zeros(count, bool), np.zeros(rows.n_states, bool)
    found = Reduction(rows, np.arange(count), none, none, none, nowhere)
    if not inner.any():
        return found
    labels = rows.components
    acyclic = labels.max() == rows.n_states - 1
    inner &= rows.rates == 0 if acyclic else ~rows.any(labels[rows.sources] != labels[rows.columns])
    found = found._replace(components=labels)
    if not inner.any():
        return found

    # A fair bet pays 0, whichever way its terms round.
    free = inner & (abs(rows.rewards) <= rows.roundoff * rows.sizes)
    pays, costs = (inner & ~free & (sign * rows.rewards > 0) for sign in (1, -1))
    idle, classes = repeatable(rows, free | pays)
    if (paying := idle & pays).any():
        idle, classes = repeatable(rows, free)
    left, origins = _collapsed(rows, idle, classes)
    found = found._replace(rows=left, origins=origins, idle=idle, paying=paying)
    if not (costs.any() or paying.any()):
        return found

    # No state is lost if each can leave its strong component, and that is a short search.
    safe, inner, lost = left.rates > 0, inner[origins] & (left.leaks == 0), nowhere
    exits, cyclic = left.having(~inner), np.bincount(labels)[labels] > 1
    steps = steps_to(left, inner, exits & cyclic)
    if not (exits | (steps < rows.n_states)).all():
        safe, steps = surely_ending(left, safe)
        lost = steps == rows.n_states
    left = left.stopping(~safe, np.where(lost[left.states], 0, -np.inf))
    return found._replace(rows=left, mixed=pays, lost=lost, ranks=steps, may_loop=True)


def with_best_ending_at(reduction: Reduction, U: Vector, share: float) -> Reduction | None:
    """Where only the ending pays, give the best one to the states within `share` of it.

    No value falls by that, and such states can tie for exponentially long.
    """
    rows = reduction.rows
    if (payoffs := _payoffs(rows)) is None:
        return None
    best = np.nanmax(payoffs)
    best += 4 * rows.roundoff * abs(best)
    raised = (best - share * abs(best) <= U)[rows.states]
    return reduction._replace(rows=rows.stopping(raised, best)) if raised.any() else None


def without_slight_costs(reduction: Reduction, U: Vector) -> Reduction | None:
    """With the cycles made free whose costs vanish in the rounding of `U`. No value falls by that.

    They still give no right to rest. `None` if there are none.
    """
    rows, labels = reduction.rows, reduction.components
    sizes = np.zeros(rows.n_states)
    np.maximum.at(sizes, labels, rows.best(rows.expect(abs(U))) + abs(U))
    slight = -rows.rewards <= _SLIGHT * rows.roundoff * sizes[labels[rows.states]]
    idle, classes = repeatable(rows, slight & (rows.rewards + rows.roundoff * rows.sizes <= 0))
    if not idle.any():
        return None
    left, _ = _collapsed(rows, idle, classes, rest=-np.inf)
    return reduction._replace(rows=left.stopping(left.rates == 0, -np.inf))


def _collapsed(
    rows: Rows, idle: RowFlags, classes: Int[np.ndarray, " s"], rest: float = 0.0
) -> tuple[Rows, Int[np.ndarray, " row"]]:
    """The first state of each class takes all its exits, and the others move to that one."""
    stopped, index = rows.stopping(idle, rest), np.arange(rows.n_states)
    if not rows.rates[idle].any():
        return stopped, np.arange(len(idle))
    heads = np.full_like(index, rows.n_states)
    np.minimum.at(heads, classes, index)
    heads, firsts = heads[classes], rows.first(idle)
    links = firsts[heads != index]
    states = heads[rows.states]
    states[links] = rows.states[links]
    columns = heads[stopped.columns]
    weights, leaks = stopped.weights * (columns != states[rows.owners]), stopped.leaks.copy()
    rewards = stopped.rewards.copy()
    weights[rows.starts[links]], leaks[links], rewards[links] = 1, 0, 0
    kept = np.flatnonzero(~idle | flagged(firsts, len(idle) + 1)[:-1])
    kept = kept[np.argsort(states[kept], kind="stable")]
    moved = stopped.changed(states=states, columns=columns, weights=weights)
    return moved.changed(leaks=leaks, rewards=rewards).take(kept), kept


def with_certain_values(reduction: Reduction) -> tuple[Reduction, RowFlags] | None:
    """Where only the ending pays, fix the states that are sure of the best one, or of the worst.

    They are the states worth 1 or 0 in a question of reachability, however long the way. Also
    returns the rows of the reduction that those states may take. `None` if there are none.
    """
    rows = reduction.rows
    if (payoffs := _payoffs(rows)) is None:
        return None
    best, worst, near = np.nanmax(payoffs), np.nanmin(payoffs), 4 * rows.roundoff
    usable = np.isfinite(rows.rewards)
    # No policy goes on for ever, so to avoid every lesser ending is to reach the best.
    safe = avoiding(rows, usable & ~(payoffs < best - near * abs(best)))
    better = rows.having(payoffs > worst + near * abs(worst))
    doomed = (steps_to(rows, usable, better) == rows.n_states)[rows.states]
    fixed = rows.having(safe)[rows.states] | doomed
    if not rows.weights[fixed[rows.owners]].any():
        return None
    left = rows.stopping(fixed, np.where(doomed, worst, best))
    left = left.changed(sizes=np.where(fixed, 8, 1) * left.sizes)
    return reduction._replace(rows=left), safe | (doomed & usable)


def _payoffs(rows: Rows) -> ByRow | None:
    """What each row pays if it ends, or NaN if it cannot. `None` unless nothing else pays."""
    usable = np.isfinite(rows.rewards)
    ending = usable & (rows.leaks > 0)
    if rows.rewards[usable & ~ending].any():
        return None
    return np.divide(rows.rewards, rows.leaks, out=np.full(len(usable), np.nan), where=ending)
