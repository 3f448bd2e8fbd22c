"""Fixed points of sparse contractions, also of very slow ones, with errors of a known sign."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from .rows import Numbers, Rows, lengths
from .tables import ROUNDOFF, SearchTables, sizes

_PLAIN_SWEEPS, _KRYLOV_STEPS, _ATTEMPTS = 8, 100, 8
_MOST_FACTORISED, _FILL = 5 * 10**5, 10
_MOST_POLICIES = 1000
# A change below this share of a backup's terms may be rounding alone.
_NOISE = 16 * ROUNDOFF
# Values count as of mixed size once the roundings of two differ by this factor.
_MIXED = 100


class Chain(NamedTuple):
    """The map `x -> outer @ (inner @ x)`. The product of the two would have far more entries."""

    outer: Rows
    inner: Rows
    tables: SearchTables

    def __call__(self, x: Numbers) -> Numbers:
        self.tables.meter.spend(3e4 + 1.5 * (self.outer.nnz + self.inner.nnz) + 5 * len(x))
        return self.outer @ (self.inner @ x)

    def merged(self) -> "Chain":
        """The same map with one entry for each row and column, for when it is applied often."""
        self.tables.meter.spend(2e5 + 5 * self.inner.nnz)
        return self._replace(inner=self.inner @ sparse.eye_array(self.inner.shape[1], format="csr"))

    def transposed(self) -> "Chain":
        return Chain(self.inner.T, self.outer.T, self.tables)


def from_below(chain: Chain, rewards: Numbers, guess: Numbers, tol: float) -> Numbers:
    """Values that do not exceed `rewards + chain(values)`, within about `tol` of the best such."""
    tables = chain.tables
    values = fixed_point(chain, rewards, guess, goal := tol / tables.span)
    margin = 2 * tables.rounding(values, values, rewards)
    if margin.max(initial=0) > max(goal, _MIXED * margin.min(initial=np.inf)):
        # Each value then allows for its own rounding, which would else lower them all.
        values = fixed_point(chain, rewards - margin, values, goal)
    excess = values - tables.down(rewards + chain(values), values, rewards)
    return values - excess.max(initial=0) * tables.span


def from_above(chain: Chain, rewards: Numbers, guess: Numbers, tol: float) -> Numbers:
    """Values no less than those of an MDP, and within about `tol`, by policy iteration.

    `chain` maps the values of its states to the discounted future of each `[state, action]`.
    """
    tables = chain.tables
    values, best = _optimal(chain, rewards, guess, goal := tol / tables.span)
    margin = 2 * tables.rounding(values, values, rewards)
    if margin.max() > max(goal, _MIXED * margin.min()):
        # Each value then allows for its own rounding, which would else raise them all.
        values, best = _optimal(chain, rewards + margin[:, None], values, goal)
        best -= margin
    return values + (tables.up(best, values, rewards) - values).max(initial=0) * tables.span


def _optimal(chain: Chain, rewards: Numbers, values: Numbers, goal: float) -> tuple[Numbers, ...]:
    """Values that a backup changes by about `goal` at most, and that backup."""
    firsts, flat = np.arange(0, rewards.size, rewards.shape[1]), rewards.ravel()
    best, tried, top = values, set(), flat.max()
    for count in range(_MOST_POLICIES * _PLAIN_SWEEPS + 1):
        Q = flat + chain(values)
        pairs = firsts + Q.reshape(rewards.shape).argmax(1)
        best = Q[pairs]
        settled = abs(_beyond_rounding(best - values, best, top)).max() <= goal
        if settled or count == _MOST_POLICIES * _PLAIN_SWEEPS:
            break
        if (count + 1) % _PLAIN_SWEEPS:
            values = best
            continue
        # Meeting a policy again means that only rounding, or the linear solver, is in the way.
        if (policy := hash(pairs.tobytes())) in tried:
            break
        tried.add(policy)
        following = Chain(chain.outer[pairs], chain.inner, chain.tables)
        values = fixed_point(following, flat[pairs], best, goal / 2)
    return values, best


def fixed_point(chain: Chain, gains: Numbers, x: Numbers, tol: float) -> Numbers:
    """An `x` that `gains + chain(x)` changes by about `tol` at most. Callers check it.

    Sweeps come first, then a Krylov method. That stalls on long cycles, which are just where a
    factorisation is cheap, so an incomplete one is the last resort.
    """
    system = _operator(lambda x: x - chain(x), len(x))
    top, preconditioner, failures = gains.max(initial=0), None, 0

    def missed(x: Numbers) -> Numbers:
        return _beyond_rounding(gains + chain(x) - x, x, top)

    for _ in range(_ATTEMPTS):
        for _ in range((chain.tables.horizon or 0) + _PLAIN_SWEEPS):
            x, before = gains + chain(x), x
            if abs(x - before).max(initial=0) <= tol:
                return x
        if (residual := abs(change := missed(x)).max(initial=0)) <= tol:
            return x
        if failures == 1 and preconditioner is None:
            preconditioner = _preconditioner(chain)
        # One solve gains no more digits than the largest value that is still off has.
        goal = max(tol, _NOISE * abs(x[change != 0]).max())
        share = min(goal / residual / 2, 0.01)
        with np.errstate(all="ignore"):
            step = linalg.bicgstab(
                system, change / residual, rtol=share, maxiter=_KRYLOV_STEPS, M=preconditioner
            )[0]
            left = abs(missed(tried := x + residual * step)).max()
        x = tried if left < residual else x
        failures += not left < residual / 10
        if failures == 3 or left <= tol:
            break
    return x


def _beyond_rounding(change: Numbers, values: Numbers, top: Any) -> Numbers:
    """`change`, with 0 where rounding explains it. `top` is the largest reward."""
    return np.where(abs(change) <= _NOISE * sizes(values, values, top), 0, change)


def _preconditioner(chain: Chain) -> Any:
    """An incomplete factorisation, or `None` if it might take long: it cannot be interrupted."""
    outer, inner = chain.outer.tocsr(), chain.inner.tocsr()
    if (entries := lengths(inner)[outer.indices].sum()) > _MOST_FACTORISED:
        return None
    size = outer.shape[0]
    matrix = sparse.csc_array(sparse.eye_array(size) - outer @ inner)
    chain.tables.meter.spend(1e6 + 500 * entries)
    # Without pivoting, dropping entries cannot make a diagonally dominant matrix singular.
    factors = linalg.spilu(matrix, drop_tol=1e-7, fill_factor=_FILL, diag_pivot_thresh=0)
    return _operator(factors.solve, size)


def _operator(function: Any, size: int) -> Any:
    kind: Any = linalg.LinearOperator
    return kind((size, size), matvec=function, dtype=float)
