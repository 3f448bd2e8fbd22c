"""The parts of the state that the agent always knows, found from the model's zeros.

After the first step every belief lies within one group of states, such as those of one position of
a robot that sees where it is. Beliefs and vectors only ever meet others of their own group.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from .rows import Indices, Rows, lengths, normalised, row_numbers, rows_of, spread
from .tables import SearchTables

# In a group wider than this, a tile keeps only the states that its beliefs use.
_WIDE, _TILE_ROWS = 96, 256


class Tile(NamedTuple):
    """Some beliefs of one group, as a dense array over `columns` of the group's states."""

    group: int
    rows: Indices
    columns: Any
    beliefs: np.ndarray


class Groups:
    """A partition of the states that can be reached.

    Attributes:
        of: The group of each state, or -1.
        slot: Each state's place in its group.
        members: The uniform belief over each group.
    """

    def __init__(self, tables: SearchTables) -> None:
        self.tables = tables
        # A small model is one group, so that its vectors serve every belief, reachable or not.
        whole = tables.small and tables.horizon is None
        self.of = np.zeros(tables.n_states, int) if whole else _partition(tables)
        self.members = _uniform(self.of, self.of >= 0)
        self.sizes = lengths(self.members)
        self.slot = np.zeros(tables.n_states, np.int32)
        first = spread(self.members.indptr[:-1], self.members)
        self.slot[self.members.indices] = np.arange(self.members.nnz) - first

    def __len__(self) -> int:
        return len(self.sizes)

    def holding(self, beliefs: Rows) -> Indices:
        """The group of each belief."""
        return self.of[beliefs.indices[beliefs.indptr[:-1]]]

    def tiles(self, beliefs: Rows, dtype: Any = float) -> Iterator[Tile]:
        """Every belief, in some tile."""
        groups = self.holding(beliefs)
        widest = self.sizes[groups].max(initial=0)
        # Beliefs with nearby states then share a tile.
        place = beliefs @ self.slot if widest > _WIDE else np.zeros(len(groups))
        order = np.lexsort((place, groups))
        if (order[1:] < order[:-1]).any():
            beliefs, groups = beliefs[order], groups[order]
        rows, slots, offsets = row_numbers(beliefs), self.slot[beliefs.indices], beliefs.indptr
        ends = (np.flatnonzero(np.diff(groups, append=-1)) + 1).tolist()
        self.tables.meter.spend(2e5 + 15 * beliefs.nnz + 1e4 * len(ends))
        for begin, end in zip([0, *ends], ends, strict=False):
            group = int(groups[begin])
            for low in range(begin, end, _TILE_ROWS):
                high = min(low + _TILE_ROWS, end)
                entries, width = slice(offsets[low], offsets[high]), self.sizes[group]
                columns, used = slice(None), slots[entries]
                if width > _WIDE and 2 * (seen := np.bincount(used) > 0).sum() < width:
                    columns, used = np.flatnonzero(seen), (np.cumsum(seen) - 1)[used]
                    width = len(columns)
                dense = np.zeros((high - low, width), dtype)
                dense.ravel()[(rows[entries] - low) * width + used] = beliefs.data[entries]
                yield Tile(group, order[low:high], columns, dense)


def _uniform(labels: Indices, kept: np.ndarray) -> Rows:
    """For each label among the `kept` states, in order, the uniform belief over its states."""
    states = np.flatnonzero(kept)
    states = states[np.argsort(labels[states], kind="stable")]
    offsets = np.flatnonzero(np.diff(labels[states], prepend=-1, append=-1))
    offsets = offsets if len(states) else np.zeros(1, np.int32)
    return normalised(rows_of(np.ones(len(states)), states, offsets, len(labels)))


def _partition(tables: SearchTables) -> Indices:
    """Join the states that one action and observation can lead to, until no group grows."""
    n = tables.n_states
    labels, reached, grown = np.arange(n), np.zeros(n, bool), tables.start
    while grown.shape[0]:
        parents, actions = np.divmod(np.arange(grown.shape[0] * tables.n_actions), tables.n_actions)
        # Only the pattern counts, and products of ones cannot underflow.
        grown = rows_of(np.ones(grown.nnz), grown.indices, grown.indptr, n)
        predicted = tables.predict(grown[parents], actions)
        seen = tables.emit[spread(actions, predicted) * n + predicted.indices]
        states = spread(predicted.indices, seen)
        events = spread(row_numbers(predicted), seen) * tables.n_observations + seen.indices
        _, first, event = np.unique(events, return_index=True, return_inverse=True)
        links = np.ones(len(states), bool), (labels[states], labels[states[first]][event])
        joined = csgraph.connected_components(sparse.csr_array(links, (n, n)), directed=False)[1]
        before = np.where(reached, np.bincount(labels)[labels], 0)
        labels, reached[states] = joined[labels], True
        grown = _uniform(labels, reached & (np.bincount(labels)[labels] > before))
    groups = np.full(n, -1)
    groups[reached] = np.unique(labels[reached], return_inverse=True)[1]
    return groups
