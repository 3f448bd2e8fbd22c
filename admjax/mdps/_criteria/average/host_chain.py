"""The long run of a Markov chain, by sparse linear solves in float64 on the host.

Only the probabilities of leaving a state are read, so a rare move keeps its digits even where the
probability of staying was rounded to 1.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.linalg import lu_solve
from scipy.sparse import csgraph, linalg

Vector = Float[np.ndarray, " s"]

# A large chain that mixes fast has nearly dense factors, but needs few steps of a Krylov method.
_ALWAYS_FACTORISE, _WIDEST_FACTORISED = 1000, 1500
_RESTART, _MOST_RESTARTS, _REFINEMENTS = 40, 50, 8
# Up to this size, elimination is done here, without the subtractions that would lose a rare exit.
_MOST_ELIMINATED = 300

_Solver = Callable[[Vector, bool], Vector]


class HostChain:
    """A chain, from the probabilities of its moves between different states."""

    def __init__(self, moves: sparse.csr_array) -> None:
        _, labels = csgraph.connected_components(moves, connection="strong")
        sources, targets = moves.nonzero()
        self.recurrent = ~np.isin(labels, labels[sources[labels[sources] != labels[targets]]])
        inside, outside = self.recurrent, ~self.recurrent
        _, self._anchors, self._classes = np.unique(
            labels[inside], return_index=True, return_inverse=True
        )
        flow = sparse.csr_array(sparse.diags_array(moves.sum(1)) - moves)
        self._exits = moves[outside][:, inside]
        self._transient = (
            _eliminated(moves[outside][:, outside].toarray(), self._exits.sum(1))
            if outside.sum() <= _MOST_ELIMINATED
            else _refined(flow[outside][:, outside], pivots=False)
        )

        # The first state of each class has no bias, and its column holds the class's gain instead.
        count = len(self._classes)
        kept = sparse.diags_array(1.0 * ~np.isin(np.arange(count), self._anchors))
        at = np.arange(count), self._anchors[self._classes]
        gain_columns = sparse.csr_array((np.ones(count), at), (count, count))
        self._closed = _refined(flow[inside][:, inside] @ kept + gain_columns, pivots=True)

    def gains(self, rewards: Vector) -> Vector:
        """The long-run reward per step from each state."""
        own = self._closed(rewards[self.recurrent], False)[self._anchors]
        return self._extended(own[self._classes], np.zeros_like(rewards))

    def bias(self, rewards: Vector, gains: Vector) -> Vector:
        """The total by which the rewards exceed the gains."""
        own = self._closed(rewards[self.recurrent], False)
        own[self._anchors] = 0
        own -= self._closed(own, False)[self._anchors][self._classes]
        return self._extended(own, rewards - gains)

    def shares(self, start: Vector) -> Vector:
        """The long-run share of steps spent in each state."""
        visits = self._transient(start[~self.recurrent], True)
        arrivals = start[self.recurrent] + self._exits.T @ visits
        weights, shares = np.zeros_like(arrivals), np.zeros_like(start)
        weights[self._anchors] = np.bincount(self._classes, arrivals)
        shares[self.recurrent] = np.maximum(self._closed(weights, True), 0)
        return shares

    def _extended(self, own: Vector, rewards: Vector) -> Vector:
        """The recurrent states' `own` values, and the others' with the rewards on the way there."""
        values = np.empty_like(rewards)
        values[self.recurrent] = own
        on_the_way = rewards[~self.recurrent] + self._exits @ own
        values[~self.recurrent] = self._transient(on_the_way, False)
        return values


def _eliminated(moves: Float[np.ndarray, "s s"], exits: Vector) -> _Solver:
    """Each pivot is a sum of what leaves its state (Grassmann, Taksar and Heyman, 1985)."""
    factors = -np.column_stack([moves, exits])
    for at in range(len(moves)):
        factors[at, at] = -factors[at, at + 1 :].sum()
        factors[at + 1 :, at] /= factors[at, at]
        factors[at + 1 :, at + 1 :] -= np.outer(factors[at + 1 :, at], factors[at, at + 1 :])
    packed = factors[:, :-1], np.arange(len(moves))
    return lambda sides, transposed: lu_solve(packed, sides, int(transposed), check_finite=False)


def _refined(matrix: sparse.csr_array, pivots: bool) -> _Solver:
    """Solves until each equation holds on its own scale. NaN if that cannot be done.

    Without `pivots`, an unknown takes no rounding from those that it does not depend on.
    """
    factors, size = None, len(matrix.indptr) - 1
    is_full = matrix.nnz > size**2 / 10
    if size <= _ALWAYS_FACTORISE or is_full or _bandwidth(matrix) <= _WIDEST_FACTORISED:
        try:
            factors = linalg.splu(matrix.tocsc(), diag_pivot_thresh=0.1 * pivots)
        except RuntimeError:
            return lambda sides, _: sides + np.nan

    def correction(system: sparse.csr_array, residual: Vector, transposed: bool) -> Vector:
        if factors is not None:
            return factors.solve(residual, "T" if transposed else "N")
        options = {"rtol": 1e-9, "restart": _RESTART, "maxiter": _MOST_RESTARTS}
        found, failed = linalg.gmres(system, residual, **options)
        return found + np.nan if failed else found

    def solve(sides: Vector, transposed: bool) -> Vector:
        system, x = matrix.T if transposed else matrix, np.zeros_like(sides)
        for _ in range(_REFINEMENTS):
            residual = sides - system @ x
            sizes = abs(system) @ abs(x) + abs(sides)
            residual = np.where(abs(residual) > 1e-13 * sizes, residual, 0)
            if not residual.any():
                break
            x += correction(system, residual, transposed)
        return x

    return solve


def _bandwidth(matrix: sparse.csr_array) -> int:
    """About the side of the largest dense block of its factors. A few hubs add little to that."""
    size = len(matrix.indptr) - 1
    graph = sparse.csr_array(abs(matrix) + abs(matrix.T))
    ordinary = np.diff(graph.indptr) <= 10 * np.sqrt(size)
    graph = graph[ordinary][:, ordinary]
    if not graph.nnz:
        return size
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, columns = graph.nonzero()
    return abs(places[rows] - places[columns]).max()
