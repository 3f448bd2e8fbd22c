"""Both searches, in turn."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import state_bounds
from .groups import Groups
from .lower import LowerSearch, Root
from .rows import Numbers
from .tables import SearchTables
from .upper import UpperSearch

# It is over once neither search has got anywhere in this many rounds.
_PATIENCE = 30
# The lower bound is the policy, so it gets more of the time.
_UPPER_PRICE = 1.5


class Bounds(NamedTuple):
    """All that is known after a round. No later round changes it, so a stop at any time is safe.

    Attributes:
        blind: Lower bounds on the value of repeating each action, by `[action, state]`.
        root: The best policy, if it is not one of those.
        rounding: The gap that rounding alone may leave.
        seen: The upper bound of an agent that sees the state.
    """

    lower: float
    upper: float
    blind: Numbers
    groups: Groups | None = None
    root: Root | None = None
    rounding: float = 0.0
    seen: float = np.inf


def first_bounds(tables: SearchTables) -> Bounds:
    """What the least and the largest rewards give, at no cost."""
    weight, worst = tables.total_discount, tables.R[tables.reachable].min(0)[:, None]
    blind = tables.down(np.where(tables.reachable, worst, tables.R.min(0)[:, None]) * weight)
    return Bounds(tables.down(worst.max() * weight), tables.up(tables.R.max() * weight), blind)


def rounds(tables: SearchTables) -> Iterator[Bounds]:
    """Ever tighter bounds, until neither search can go on."""
    if tables.horizon == 1 or tables.gamma == 0:
        # Only the first action counts.
        best = (tables.start @ tables.R).max()
        slack = tables.rounding(best, tables.R, terms=len(tables.R))
        yield Bounds(best - slack, best + slack, tables.down(tables.R.T), rounding=4 * slack)
        return
    blind, observed = state_bounds.blind(tables), state_bounds.fully_observed(tables)
    terms = tables.start.nnz
    lower = tables.down((tables.start @ blind.T).max(), blind, terms=terms)
    upper = tables.up(best := (tables.start @ observed.T).max(), observed, terms=terms)
    rounding = 8 * (upper - best) * tables.span
    yield (known := Bounds(lower, upper, blind, rounding=rounding, seen=upper))
    informed = state_bounds.informed(tables, observed)
    upper = tables.up((tables.start @ informed.T).max(), informed, terms=terms)
    yield (known := known._replace(upper=upper))

    groups, corners = Groups(tables), informed.max(0)
    below = LowerSearch(groups, blind, informed)
    above = UpperSearch(groups, corners, state_bounds.stays_known(tables, observed), below.values)
    lower_effort, upper_effort = _Effort(1), _Effort(_UPPER_PRICE)
    while min(lower_effort.idle, upper_effort.idle) < _PATIENCE:
        gap, began, size = known.upper - known.lower, tables.meter.work, len(above.graph)
        if (effort := min(upper_effort, lower_effort, key=lambda each: each.cost)) is upper_effort:
            above.improve(known.lower)
            known = known._replace(upper=min(known.upper, above.value))
        else:
            # Choices made in float32 are as sound, and good enough while the gap is wide.
            scale = abs(corners).max() + gap
            rough = gap > 1e-5 * tables.span * scale and 1e-15 < scale < 1e15
            below.improve(above.hints(int(below.size)), gap, np.float32 if rough else float)
            if below.root.value > known.lower:
                known = known._replace(lower=below.root.value, groups=groups, root=below.root)
        gain = 1 - (known.upper - known.lower) / gap
        effort.record(tables.meter.work - began, gain, len(above.graph) > size)
        yield known._replace(rounding=4 * (above.graph.up(known.upper) - known.upper) * tables.span)


@dataclasses.dataclass
class _Effort:
    """What one search has cost. Its work costs more while it gains little."""

    price: float
    cost: float = 0.0
    slow: int = 0
    idle: int = 0

    def record(self, work: float, gain: float, grew: bool) -> None:
        self.slow = 0 if gain > 1e-3 else self.slow + 1
        self.idle = 0 if gain > 1e-9 or grew else self.idle + 1
        self.cost += work * self.price * min(1 + self.slow / 2, 4)
