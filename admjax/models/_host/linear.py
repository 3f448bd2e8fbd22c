"""Linear solves with a sparse chain, by the method that suits its structure.

A narrow band is factorised as one. Otherwise the states with one move are skipped, and the strong
components are taken in topological order: runs of small ones are nearly triangular, and a large one
has sparse factors if it is like a line or a map. If it is not, it mixes fast, and a Krylov method
needs few steps.

No rows are ever swapped, so an unknown takes no rounding from those that it does not depend on.
"""

import itertools
from typing import Any

import numpy as np

from .contraction import Solve, contracted
from .graph import FEW_STATES, grouped
from .rows import ROUNDOFF, Rows, Vector

WIDEST_BAND = 24
# A strong component up to this size is eliminated in any order.
_SMALL_COMPONENT = 256
# Factors are sparse enough with this many moves beyond one for each state, and bearable up to this
# bandwidth.
_FEW_BRANCHES, _WIDEST_FACTORISED = 1500, 5000
_MOST_REFINEMENTS, _MOST_RESTARTS = 12, 30
# A correction that is this share of the answer leaves only rounding. One above the second is noise.
_SETTLED, _UNSETTLED = 1e-8, 1e-4
# LAPACK would swap rows where rounding leaves a pivot just short of a sure move.
_DOMINANT = 1 + 16 * ROUNDOFF


class ChainSolver:
    """Solves `(I - P) x = b` and its transpose, for a chain that leaks in the end from every state.

    Each entry is found on its own scale. It raises `FloatingPointError` if the chain runs for too
    long for float64, which is about 1e13 moves. Up to `FEW_STATES` it has no limit, and loads no
    SciPy.

    Args:
        checked: A caller that certifies its own answer can save the solve that tests the factors.
    """

    @np.errstate(all="ignore")
    def __init__(self, chain: Rows, *, checked: bool = True) -> None:
        self.chain, self._exact = chain, False
        if chain.n_states <= FEW_STATES:
            self._solve = _inverted(chain)
        elif chain.bandwidth <= WIDEST_BAND:
            self._solve = _banded(chain)
        else:
            self._solve = contracted(chain, _by_components)
        # The chance of ever leaking is 1. Factors that lose it can still leave tiny residuals.
        if checked and not abs(self._solve(chain.leaks, False) - 1).max() < 0.25:
            self._exact = True
            self._solve = _eliminated(chain) if chain.n_states <= FEW_STATES else _failing

    @np.errstate(all="ignore")
    def solve(self, sides: Vector, transposed: bool = False) -> Vector:
        """With rewards, the values. Transposed and with the start, the visits to each state."""
        x = self._solve(sides, transposed)
        if not self._exact:
            x, change = self._refined(sides, x, transposed)
            if not change <= _SETTLED and self.chain.n_states <= FEW_STATES:
                self._solve, self._exact = _eliminated(self.chain), True
                x = self._solve(sides, transposed)
            elif not change <= _UNSETTLED:
                x += np.nan
        if not np.isfinite(x).all():
            raise FloatingPointError("The chain runs for too long to be solved in float64.")
        return x

    def _refined(self, sides: Vector, x: Vector, transposed: bool) -> tuple[Vector, float]:
        """`x` after some corrections, and the share by which the last one changed it."""
        sizes, change = None, np.inf
        for _ in range(_MOST_REFINEMENTS):
            step = self._solve(self._residual(sides, x, transposed), transposed)
            x += step
            last, change = change, _share(step, x if sizes is None else sizes)
            if change > _SETTLED and sizes is None and sides.min() < 0 < sides.max():
                change = _share(step, sizes := self._solve(abs(sides), transposed))
            if not _SETTLED < change < last / 2:
                break
        return x, change

    def _residual(self, sides: Vector, x: Vector, transposed: bool) -> Vector:
        chain = self.chain
        if not transposed:
            return sides - chain.leaks * x + chain.total(chain.differences(x))
        arriving = np.bincount(chain.columns, chain.weights * x[chain.owners], len(x))
        return sides - chain.rates * x + arriving


def _share(step: Vector, sizes: Vector) -> float:
    sizes = abs(sizes)
    return (abs(step) / (sizes + (1e-50 * sizes.max() + 1e-290))).max()


def _failing(sides: Vector, transposed: bool) -> Vector:
    return sides + np.nan


def _dense_moves(chain: Rows) -> np.ndarray:
    n = chain.n_states
    return np.bincount(chain.owners * n + chain.columns, chain.weights, n * n).reshape(n, n)


def _by_inverse(inverse: np.ndarray) -> Solve:
    return lambda sides, transposed: sides @ inverse if transposed else inverse @ sides


def _inverted(chain: Rows) -> Solve:
    matrix = -_dense_moves(chain)
    np.fill_diagonal(matrix, _DOMINANT * chain.rates)
    try:
        return _by_inverse(np.linalg.inv(matrix.T).T)
    except np.linalg.LinAlgError:
        return _eliminated(chain)


def _eliminated(chain: Rows) -> Solve:
    """Each pivot is a sum of what leaves its state (Grassmann, Taksar and Heyman, 1985)."""
    n = chain.n_states
    table = np.column_stack([_dense_moves(chain), chain.leaks, np.eye(n)])
    for state in range(n):
        table[state, state] = 0
        table[state] /= table[state, : n + 1].sum()
        entering = np.flatnonzero(table[:, state])
        table[entering] += np.outer(table[entering, state], table[state])
        table[:, state] = 0
    return _by_inverse(table[:, n + 1 :])


def _banded(chain: Rows) -> Solve:
    from scipy.linalg import get_lapack_funcs

    n, width = chain.n_states, chain.bandwidth
    height = 3 * width + 1
    at = chain.owners * (height - 1) + chain.columns + 2 * width
    band = np.bincount(at, -chain.weights, n * height).reshape(n, height)
    band[:, 2 * width] = _DOMINANT * chain.rates
    # LAPACK reads this as the transpose.
    routines: Any = get_lapack_funcs(("gbtrf", "gbtrs"), (band,))
    factors, pivots, _ = routines[0](band.T, width, width, overwrite_ab=True)
    return lambda b, transposed: routines[1](factors, width, width, b, pivots, not transposed)[0]


def _by_components(chain: Rows) -> Solve:
    from scipy.sparse import csr_array

    n, labels = chain.n_states, chain.components
    # A state that is eliminated before those that it leads to makes no fill.
    order, starts = grouped(labels, n)
    order, starts = order[::-1].copy(), n - starts[::-1]
    places = np.empty(n, np.int32)
    places[order] = np.arange(n)
    at = np.append(places[chain.owners], places), np.append(places[chain.columns], places)
    matrix = csr_array((np.append(-chain.weights, chain.rates), at), (n, n))
    large = np.flatnonzero(np.diff(starts) > _SMALL_COMPONENT)
    if not len(large):
        within = _factorised(matrix, "NATURAL")
        return lambda sides, transposed: within(sides[order], transposed)[places]
    whole = set(starts[large].tolist())
    blocks = []
    for begin, end in itertools.pairwise(sorted({0, n, *whole, *starts[large + 1].tolist()})):
        rows = matrix[begin:end]
        own = rows[:, begin:end]
        within = _component(own) if begin in whole else _factorised(own, "NATURAL")
        blocks.append((slice(begin, end), rows, within))

    def solve(sides: Vector, transposed: bool) -> Vector:
        sides, x = sides[order], np.zeros(n)
        for block, rows, within in blocks if transposed else reversed(blocks):
            if transposed:
                x[block] = within(sides[block], True)
                counts = np.diff(rows.indptr)
                np.subtract.at(sides, rows.indices, rows.data * x[block].repeat(counts))
            else:
                x[block] = within(sides[block] - rows @ x, False)
        return x[places]

    return solve


def _factorised(matrix: Any, ordering: str) -> Solve:
    from scipy.sparse.linalg import splu

    # Grouping columns into dense panels costs more than it saves while the factors are thin.
    thin = {"relax": 1, "panel_size": 1} if ordering == "NATURAL" or matrix.nnz < 2**15 else {}
    try:
        options = {"SymmetricMode": True, "Equil": False}
        factors = splu(matrix.T, ordering, diag_pivot_thresh=0, options=options, **thin)
    except RuntimeError:
        return _failing
    return lambda sides, transposed: factors.solve(sides, "N" if transposed else "T")


def _component(matrix: Any) -> Solve:
    size = matrix.shape[0]
    branches = matrix.nnz - 2 * size
    is_thin = branches <= np.clip(size / 2, _FEW_BRANCHES, 20 * _FEW_BRANCHES)
    if size <= FEW_STATES or is_thin or (width := _bandwidth(matrix)) ** 2 <= 25 * size:
        return _factorised(matrix, "COLAMD")
    factorised = None

    def solve(sides: Vector, transposed: bool) -> Vector:
        nonlocal factorised
        if factorised is None:
            x = _krylov(matrix.T if transposed else matrix, sides)
            if np.isfinite(x).all() or width > _WIDEST_FACTORISED:
                return x
            factorised = _factorised(matrix, "COLAMD")
        return factorised(sides, transposed)

    return solve


def _krylov(matrix: Any, sides: Vector) -> Vector:
    """Solves until each equation holds on its own scale. NaN if the method makes no headway."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import lgmres
    from threadpoolctl import threadpool_limits

    x, sizes, scaling = np.zeros_like(sides), abs(matrix), diags_array(1 / matrix.diagonal())
    for _ in range(_MOST_REFINEMENTS):
        residual = sides - matrix @ x
        residual[abs(residual) <= 1e-13 * (sizes @ abs(x) + abs(sides))] = 0
        if not 0 < (unit := abs(residual).max()) < np.inf:
            break
        residual /= unit
        with threadpool_limits(1, "blas"):  # Threads slow down products with single vectors.
            step, failed = lgmres(matrix, residual, rtol=1e-7, maxiter=_MOST_RESTARTS, M=scaling)
        if failed and not abs(residual - matrix @ step).max() < 1e-2:
            return x + np.nan
        x += unit * step
    return x


def _bandwidth(matrix: Any) -> int:
    """About the side of the largest dense block of its factors. A few hubs add little to that."""
    from scipy.sparse import csgraph, csr_array

    size = matrix.shape[0]
    graph = csr_array(abs(matrix) + abs(matrix.T))
    ordinary = np.diff(graph.indptr) <= 10 * np.sqrt(size)
    graph = graph[ordinary][:, ordinary]
    if not graph.nnz:
        return size
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, columns = graph.nonzero()
    return int(abs(places[rows] - places[columns]).max())
