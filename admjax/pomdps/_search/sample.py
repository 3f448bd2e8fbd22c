"""The beliefs at which the lower bound is improved."""

import numpy as np

from .groups import Groups
from .nodes import Nodes
from .rows import Indices, Numbers, Rows, draw, largest, normalised, rows_of, stack

# The weights of a new walk add up to 1. These are those of the last sample, and of the hints.
_MEMORY, _HINTS = 0.7, 0.3
_EXPLORATION = 0.1
_STEPS_PER_BELIEF = 4
# A grid is fine enough once it tells apart this many beliefs for each one that is drawn.
_CHOICE, _COARSEST, _FINEST = 1.5, 2, 512
# The share of the gap that may be lost to dropping a belief's least states.
_TRUNCATION = 1e-2


class Sample:
    """Beliefs in order of group, drawn by how often the policy meets them.

    Attributes:
        uniform: The row of each group's uniform belief, which is always among them.
    """

    def __init__(self, groups: Groups) -> None:
        self.groups, self.tables, self.rng = groups, groups.tables, np.random.default_rng(0)
        self.beliefs, self.weights = groups.members, np.zeros(len(groups))
        self.uniform: Indices = np.arange(len(groups))
        # Beside a huge penalty, even the least difference between two beliefs may count.
        self.resolution = np.inf if self.tables.small or self.tables.uneven else _COARSEST

    def redraw(
        self, nodes: Nodes, action: int, hints: Rows, hint_weights: Numbers, size: int, gap: float
    ) -> None:
        """Draw from the last sample, from `hints`, and from a walk that begins with `action`."""
        groups, n_groups = self.groups, len(self.groups)
        met, visits = self._walk(nodes, action, size)
        beliefs = stack(groups.members, self.beliefs, hints, *met)
        hint_weights = _HINTS * hint_weights / (hint_weights.sum() or 1)
        weights = np.concatenate([np.zeros(n_groups), _MEMORY * self.weights, hint_weights, visits])
        first, same = self._distinct(beliefs, _CHOICE * size)
        weights = np.bincount(same, weights)
        priorities = weights / (1 - self.rng.uniform(size=len(weights)))
        priorities[same[:n_groups]] = 0
        drawn = largest(priorities, size)
        # Shares too small to matter at this gap would only make the tables denser.
        least = min(_TRUNCATION * gap / self.tables.span / abs(nodes.values).max(initial=gap), 1e-4)
        least = min(least, 0.1 / groups.sizes.max())
        beliefs = stack(groups.members, normalised(beliefs[first[drawn]], least))
        order = np.argsort(groups.holding(beliefs), kind="stable")
        self.beliefs, self.uniform = beliefs[order], np.argsort(order)[:n_groups]
        self.weights = weights[np.append(same[:n_groups], drawn)][order]

    def _distinct(self, beliefs: Rows, wanted: float) -> tuple[Indices, Indices]:
        """The first belief in each cell of a grid, and the cell of each belief.

        Near copies of the likeliest beliefs would else crowd out the rare ones that need a plan of
        their own. The grid grows finer until `wanted` cells are in use, and in the end it is exact.
        """
        while True:
            exact, cells = self.resolution > _FINEST, beliefs
            if not exact:
                roots = np.rint(np.sqrt(beliefs.data) * self.resolution) / self.resolution
                cells = rows_of(roots, beliefs.indices, beliefs.indptr, beliefs.shape[1])
            keys = self.tables.keys(cells) + self.groups.holding(beliefs)
            _, first, same = np.unique(keys, return_index=True, return_inverse=True)
            if exact or len(first) >= wanted:
                return first, same
            self.resolution *= 2

    def _walk(self, nodes: Nodes, action: int, size: int) -> tuple[list[Rows], Numbers]:
        """The beliefs that the policy meets, with a few random actions, and their weights."""
        tables, rng = self.tables, self.rng
        # The first walk has no older sample to add to, so among many states it goes far and wide.
        far = not (tables.small or self.weights.any())
        depth = int(min(2 * tables.span, 16 + size / (1.5 if far else 4)))
        depth = tables.horizon - 1 if tables.horizon else depth
        count = max(_STEPS_PER_BELIEF * size // depth, min(48 * size // depth, 64) * far, 16)
        beliefs, actions = tables.start[np.zeros(count, int)], np.full(count, action)
        # Some walkers hardly explore, so that they get far even where a wrong action undoes all.
        met, rates = [], np.linspace(0, 2 * _EXPLORATION, count)
        for step in range(depth):
            if step:
                best, _ = nodes.best(self.groups, self.groups.tiles(beliefs), count)
                actions = nodes.actions[best]
            exploring = rng.uniform(size=count) < rates
            actions = np.where(exploring, rng.integers(tables.n_actions, size=count), actions)
            predicted = tables.predict(beliefs, actions)
            chances = tables.O[actions, tables.untimed[draw(predicted, rng)]].cumsum(1)
            seen = (chances > rng.random((count, 1)) * chances[:, -1:]).argmax(1)
            beliefs = tables.correct(predicted, actions, seen)
            met.append(beliefs)
        visits = np.repeat(tables.gamma ** np.arange(depth), count)
        return met, visits / visits.sum()
