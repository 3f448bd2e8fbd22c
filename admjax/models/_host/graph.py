"""Which states lead to which, on the host."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int


def reached_from(moves: Any, sources: Bool[np.ndarray, " s"]) -> Bool[np.ndarray, " s"]:
    """The states to which some path leads, in a CSR array `[s, s']` or in a stack of them."""
    from scipy.sparse import csgraph, csr_array

    if sources.all() or not sources.any():
        return sources
    states = np.arange(moves.shape[0], dtype=moves.indices.dtype) % len(sources)
    links = np.ones(moves.nnz), (states.repeat(np.diff(moves.indptr)), moves.indices)
    graph, starts = csr_array(links, (len(sources),) * 2), np.flatnonzero(sources)
    return np.isfinite(csgraph.dijkstra(graph, indices=starts, unweighted=True, min_only=True))


class StateGraph:
    """The distinct moves between states, at four bytes each.

    One further node, the hub, follows every exit. Pointing it at some states searches from all of
    them at once. Pointing it at every state puts those that reach an exit in its strong component,
    so the graph is never transposed.

    Args:
        exits: The states to be reached.
        capacity: At least the number of moves. Memory that stays unused is never touched.
    """

    def __init__(self, exits: Bool[np.ndarray, " s"], capacity: int) -> None:
        self._exits, self._hub, self._size = exits, len(exits), 0
        self._degrees = np.zeros(len(exits), np.int32)
        self._targets = np.empty(capacity + 2 * len(exits), np.int32)

    def add(
        self, block: range, states: Int[np.ndarray, " n"], successors: Int[np.ndarray, " n"]
    ) -> None:
        """Add every move out of the next block of states."""
        exits = block.start + np.flatnonzero(self._exits[block.start : block.stop])
        moves = np.append(states.astype(np.int64) << 32 | successors, exits << 32 | self._hub)
        moves.sort()
        moves = moves[np.diff(moves, prepend=-1) != 0]
        firsts = np.searchsorted(moves, np.arange(block.start, block.stop + 1) << 32)
        self._degrees[block.start : block.stop] = np.diff(firsts)
        self._targets[self._size : self._size + len(moves)] = moves & 0xFFFFFFFF
        self._size += len(moves)

    def reached_from(self, sources: Bool[np.ndarray, " s"]) -> Bool[np.ndarray, " s"]:
        """The states that some path from `sources` visits."""
        from scipy.sparse.csgraph import breadth_first_order

        graph, reached = self._matrix(np.flatnonzero(sources)), np.zeros(self._hub + 1, bool)
        reached[breadth_first_order(graph, self._hub, return_predecessors=False)] = True
        return reached[:-1]

    def reaching_exit(self) -> Bool[np.ndarray, " s"]:
        """The states from which some path leads to an exit."""
        from scipy.sparse.csgraph import connected_components

        if not self._exits.any():
            return self._exits
        _, components = connected_components(
            self._matrix(np.arange(self._hub)), connection="strong"
        )
        return components[:-1] == components[-1]

    def _matrix(self, after_hub: Int[np.ndarray, " n"]) -> Any:
        from scipy.sparse import csr_array

        size = self._size + len(after_hub)
        self._targets[self._size : size] = after_hub
        # SciPy's constructor would copy these, and its searches never read the weights.
        matrix = csr_array((self._hub + 1, self._hub + 1))
        matrix.data, matrix.indices = np.broadcast_to(1.0, size), self._targets[:size]
        matrix.indptr = np.cumsum(np.r_[0, self._degrees, len(after_hub)], dtype=np.int32)
        return matrix
