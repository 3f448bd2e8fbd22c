"""The beliefs at which the lower bound is improved."""

import numpy as np

from .groups import Groups
from .nodes import Nodes
from .rows import Indices, Numbers, Rows, draw, largest, normalised, stack

# The weights of a new walk add up to 1. These are those of the last sample, and of the hints.
_MEMORY, _HINTS = 0.7, 0.3
_EXPLORATION = 0.1
_STEPS_PER_BELIEF = 4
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

    def redraw(
        self, nodes: Nodes, action: int, hints: Rows, hint_weights: Numbers, size: int, gap: float
    ) -> None:
        """Draw from the last sample, from `hints`, and from a walk that begins with `action`."""
        groups, n_groups = self.groups, len(self.groups)
        met, visits = self._walk(nodes, action, size)
        beliefs = stack(groups.members, self.beliefs, hints, *met)
        hint_weights = _HINTS * hint_weights / (hint_weights.sum() or 1)
        weights = np.concatenate([np.zeros(n_groups), _MEMORY * self.weights, hint_weights, visits])
        keys = self.tables.keys(beliefs)
        _, first, same = np.unique(keys, return_index=True, return_inverse=True)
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

    def _walk(self, nodes: Nodes, action: int, size: int) -> tuple[list[Rows], Numbers]:
        """The beliefs that the policy meets, with a few random actions, and their weights."""
        tables, rng = self.tables, self.rng
        depth = tables.horizon - 1 if tables.horizon else int(min(2 * tables.span, 16 + size / 4))
        count = max(_STEPS_PER_BELIEF * size // depth, 16)
        beliefs, actions = tables.start[np.zeros(count, int)], np.full(count, action)
        met = []
        for step in range(depth):
            if step:
                best, _ = nodes.best(self.groups, self.groups.tiles(beliefs), count)
                actions = nodes.actions[best]
            exploring = rng.uniform(size=count) < _EXPLORATION
            actions = np.where(exploring, rng.integers(tables.n_actions, size=count), actions)
            predicted = tables.predict(beliefs, actions)
            seen = draw(tables.emit[actions * tables.n_states + draw(predicted, rng)], rng)
            beliefs = tables.correct(predicted, actions, seen)
            met.append(beliefs)
        visits = np.repeat(tables.gamma ** np.arange(depth), count)
        return met, visits / visits.sum()
