"""Controllers whose nodes each cover one group of states, and their values."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .groups import Groups, Tile
from .linear import Chain
from .rows import Indices, Numbers, row_numbers, rows_of, spread


class Nodes(NamedTuple):
    """Each node has an action, a successor for each observation, and an alpha vector.

    A vector never exceeds the backup of its successors' vectors. So a policy that takes the action
    of the best vector at its belief earns at least what that vector says.
    """

    groups: Indices
    actions: Indices
    successors: Indices
    sizes: Indices
    values: Numbers  # the vectors, end to end

    @property
    def offsets(self) -> Indices:
        return np.append(0, np.cumsum(self.sizes))

    def take(self, chosen: Indices) -> "Nodes":
        """Some of the nodes. Their successors still count among all."""
        sizes = self.sizes[chosen]
        at = np.repeat(self.offsets[chosen] + sizes - np.cumsum(sizes), sizes)
        values = self.values[at + np.arange(len(at))]
        return Nodes(
            self.groups[chosen], self.actions[chosen], self.successors[chosen], sizes, values
        )

    def join(self, more: "Nodes") -> "Nodes":
        return Nodes(*map(np.concatenate, zip(self, more, strict=True)))

    def reachable(self, starts: Indices) -> tuple["Nodes", Indices]:
        """The nodes that `starts` can lead to, and the new index of each old node."""
        seen, level = np.zeros(len(self.groups), bool), starts
        while len(level):
            seen[level] = True
            following = self.successors[level].ravel()
            level = np.unique(following[~seen[following]])
        kept, places = self.take(np.flatnonzero(seen)), np.cumsum(seen, dtype=np.int32) - 1
        return kept._replace(successors=places[kept.successors]), places

    def best(self, groups: Groups, tiles: Iterable[Tile], count: int) -> tuple[Indices, Numbers]:
        """The best node at each of `count` beliefs, and its value. Nodes must be in group order."""
        firsts = np.searchsorted(self.groups, np.arange(len(groups) + 1))
        ends, firsts = self.offsets[firsts].tolist(), firsts.tolist()
        chosen, values = np.zeros(count, int), np.zeros(count)

        def score(tile: Tile, block: Numbers) -> None:
            scores = tile.beliefs @ block[tile.columns]
            at = scores.argmax(1)
            chosen[tile.rows] = firsts[tile.group] + at
            values[tile.rows] = scores[np.arange(len(at)), at]

        block, last = self.values, -1
        with groups.tables.meter.sharing() as do:
            for tile in tiles:
                group, rows, _, beliefs = tile
                if group != last:
                    block = self.values[ends[group] : ends[group + 1]].astype(beliefs.dtype)
                    block = block.reshape(firsts[group + 1] - firsts[group], -1).T.copy()
                    last = group
                each = 0.5 + beliefs[0].nbytes / 130
                do(2e4 + len(rows) * block.shape[1] * each, score, tile, block)
        return chosen, values


class NodeBackup:
    """Builds the linear map that backs up many nodes at once."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.tables = groups, groups.tables
        n_states, n_actions, T = self.tables.n_states, self.tables.n_actions, self.tables.T
        actions, states = np.divmod(row_numbers(T), n_states)
        # States outside every group count as one more.
        pairs = groups.of[states] % (len(groups) + 1) * n_actions + actions
        keys, places = np.unique(pairs * n_states + T.indices, return_inverse=True)
        offsets = np.searchsorted(keys, np.arange((len(groups) + 1) * n_actions + 1) * n_states)
        # The states that each group and action lead to, and T with columns that count among them.
        self.reached = rows_of(np.ones(len(keys), bool), keys % n_states, offsets, n_states)
        self.moves = rows_of(
            self.tables.gamma * T.data, places - offsets[pairs], T.indptr, n_states
        )
        self.entries_per_node = (T.nnz + self.tables.emit.nnz) / n_actions / len(groups)

    def chain(self, nodes: Nodes, targets: Nodes) -> tuple[Chain, Numbers]:
        """The map from the values of `targets` to those of `nodes`, and the rewards to add."""
        tables, states = self.tables, self.groups.members[nodes.groups]
        taken = spread(nodes.actions, states)
        reached = self.reached[nodes.groups * tables.n_actions + nodes.actions]
        move = self.moves[taken * tables.n_states + states.indices]
        columns = move.indices + spread(spread(reached.indptr[:-1], states), move)
        move = rows_of(move.data, columns, move.indptr, reached.nnz)

        see = tables.emit[spread(nodes.actions, reached) * tables.n_states + reached.indices]
        firsts = targets.offsets.astype(np.int32)[nodes.successors].ravel()
        columns = firsts[spread(row_numbers(reached) * tables.n_observations, see) + see.indices]
        columns += spread(self.groups.slot[reached.indices], see)
        see = rows_of(see.data, columns, see.indptr, len(targets.values))
        tables.meter.spend(7e5 + 10 * (move.nnz + see.nnz) + 40 * states.nnz)
        return Chain(move, see, tables), tables.R[states.indices, taken]
