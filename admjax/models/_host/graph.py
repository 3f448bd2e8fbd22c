"""Which states lead to which, on the host, in time in proportion to the moves."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

# Up to this size, plain Python and NumPy take far less time than loading SciPy does.
FEW_STATES = 512

_Indices = Int[np.ndarray, " n"]


def offsets(keys: _Indices, count: int) -> Int[np.ndarray, " count+1"]:
    """Where each of `count` keys would begin if they were sorted, and then their number."""
    found = np.zeros(count + 1, np.intp)
    np.cumsum(np.bincount(keys, minlength=count), out=found[1:])
    return found


def runs(keys: _Indices) -> Int[np.ndarray, " count+1"]:
    """`offsets`, faster, for keys that are sorted and skip none."""
    begins = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:-1])
    return np.flatnonzero(begins)


def spans(begins: _Indices, ends: _Indices) -> tuple[_Indices, _Indices]:
    """Ranges that are not empty, one after another, and the range that each index came from."""
    last = np.cumsum(ends - begins)
    owners = np.zeros(last[-1] if len(last) else 0, np.intp)
    owners[last[:-1]] = 1
    np.cumsum(owners, out=owners)
    return np.arange(len(owners)) + (ends - last)[owners], owners


def grouped(keys: _Indices, count: int) -> tuple[_Indices, Int[np.ndarray, " count+1"]]:
    """A stable sort of keys below `count`, and their `offsets`."""
    if count <= FEW_STATES:
        return np.argsort(keys.astype(np.int16), kind="stable"), offsets(keys, count)
    by_key = _adjacency(np.arange(len(keys) + 1), keys, count, bool).tocsc()
    return by_key.indices.astype(np.intp), by_key.indptr.astype(np.intp)


def strong_components(count: int, sources: _Indices, targets: _Indices) -> Int[np.ndarray, " s"]:
    """A label for each state, which no move raises. The moves are in the order of `sources`."""
    starts = offsets(sources, count)
    if count <= FEW_STATES:
        return np.array(_tarjan(starts.tolist(), targets.tolist()))
    from scipy.sparse.csgraph import connected_components

    graph = _adjacency(starts, targets, count, float)
    graph.sum_duplicates()  # SciPy's search never ends if a move is listed twice.
    return connected_components(graph, connection="strong")[1].astype(np.intp)


def distances(
    origins: Bool[np.ndarray, " s"], sources: _Indices, targets: _Indices
) -> Int[np.ndarray, " s"]:
    """The fewest moves from an origin to each state, or the number of states if none lead there."""
    count, first = len(origins), np.flatnonzero(origins)
    order, starts = grouped(sources, count)
    if count <= FEW_STATES:
        found, queue = np.where(origins, 0, count).tolist(), first.tolist()
        ahead, starts = targets[order].tolist(), starts.tolist()
        for state in queue:
            for other in ahead[starts[state] : starts[state + 1]]:
                if found[other] == count:
                    found[other] = found[state] + 1
                    queue.append(other)
        return np.array(found)
    from scipy.sparse.csgraph import breadth_first_order

    # One more node leads to all the origins.
    starts, targets = np.append(starts, len(order) + len(first)), np.append(targets[order], first)
    reached, parents = breadth_first_order(_adjacency(starts, targets, count + 1, float), count)
    places = np.zeros(count + 1, np.intp)
    places[reached] = np.arange(len(reached))
    parents[count] = count
    # Each round doubles the number of moves that `above` spans. The last state is the farthest.
    above, moves = places[parents[reached]], np.minimum(np.arange(len(reached)), 1)
    while above[-1]:
        moves += moves[above]
        above = above[above]
    found = np.full(count, count)
    found[reached[1:]] = moves[1:] - 1
    return found


def _adjacency(starts: _Indices, targets: _Indices, count: int, dtype: type) -> Any:
    from scipy.sparse import csr_array

    parts = np.ones(len(targets), dtype), targets.astype(np.int32), starts.astype(np.int32)
    return csr_array(parts, (len(starts) - 1, count))


def _tarjan(starts: list[int], targets: list[int]) -> list[int]:
    """`low` is 0 before a visit, then a place on the stack, and past all places once labelled."""
    count = len(starts) - 1
    labels, low, stack, path, found = [0] * count, [0] * count, [], [], 0

    def visit(state: int) -> None:
        stack.append(state)
        low[state] = len(stack)
        path.append((state, len(stack), iter(targets[starts[state] : starts[state + 1]])))

    for root in range(count):
        if not low[root]:
            visit(root)
        while path:
            state, place, rest = path[-1]
            for other in rest:
                if not low[other]:
                    visit(other)
                    break
                if low[other] < low[state]:
                    low[state] = low[other]
            else:
                path.pop()
                if low[state] < place:
                    low[path[-1][0]] = min(low[path[-1][0]], low[state])
                    continue
                for member in stack[place - 1 :]:
                    labels[member], low[member] = found, count + 1
                del stack[place - 1 :]
                found += 1
    return labels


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
