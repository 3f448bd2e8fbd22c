"""The book's sawtooth heuristic search (section 21.8). `admjax.solve` is far faster."""

from typing import Any

import numpy as np

from ..._numerics.ties import first_best
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._checks import as_positive
from .._policies.belief_policies import AlphaVectorPolicy
from .._policies.solution import Solution
from .._rounding import rounded
from . import state_bounds
from .anytime import as_solution, host_tables, value_size
from .meter import Meter
from .rounds import first_bounds
from .rows import Numbers
from .tables import SearchTables

# The default tolerance, as a share of the value.
_DEFAULT_TOL = 6e-4


def sawtooth_heuristic_search(
    pomdp: DiscretePOMDP,
    *,
    tol: float | None = None,
    depth: int = 10,
    corners: Any = None,
    max_iterations: int = 1000,
    throw: bool = True,
) -> Solution:
    """Explore from the start belief until a sawtooth bound and alpha vectors are `tol` apart.

    An exploration follows the upper bound's best action and the successor with the widest gap,
    then backs both bounds up along its path. It runs on the host. `.history` begins with the
    bounds before the first exploration.

    Args:
        pomdp: The model.
        tol: The gap to reach. By default 6e-4 of the value.
        depth: The most steps in one exploration. Too few leave a gap that never closes.
        corners: An upper bound for each known state; by default, the fast informed one.
        max_iterations: The most explorations.
        throw: Whether falling short of `tol` raises a `RuntimeError`.

    Example:
        >>> import admjax as adm
        >>> round(float(sawtooth_heuristic_search(adm.problems.crying_baby()).value), 1)
        -24.7
    """
    tol, most = as_positive("tol", tol), as_count("max_iterations", max_iterations)
    depth, tables = as_count("depth", depth), host_tables(pomdp, Meter(), None)
    if pomdp.horizon is not None:
        raise ValueError("This method is for an unlimited horizon. Use solve.")
    if corners is None:
        corners = state_bounds.informed(tables, state_bounds.fully_observed(tables)).max(0)
    if np.shape(corners) != (pomdp.n_states,) or not np.isfinite(corners).all():
        raise ValueError(f"corners must be {pomdp.n_states} finite numbers.")
    search, start = _Search(tables, np.array(corners, float)), tables.start.toarray()[0]
    history = [(tables.meter.seconds, *search.bounds(start))]
    while True:
        _, lower, upper = history[-1]
        gap, goal = upper - lower, tol or _DEFAULT_TOL * value_size(tables, lower, upper)
        if gap <= goal or len(history) > most:
            break
        search.explore(start, goal, depth)
        history.append((tables.meter.seconds, *search.bounds(start)))
    if throw and gap > goal:
        raise RuntimeError(
            f"The bounds are still {gap:.3g} apart. Raise depth or max_iterations, or pass "
            "throw=False and read .converged."
        )
    alphas = rounded(search.alphas, np.dtype(pomdp.gamma.dtype), -1)
    vectors = AlphaVectorPolicy(pomdp, alphas, np.array(search.actions))
    return as_solution(vectors, vectors, history, len(history) - 1, gap <= goal)


class _Search:
    """Both bounds. The upper one has a tooth at each belief that it has backed up."""

    def __init__(self, tables: SearchTables, corners: Numbers) -> None:
        self.tables, self.corners, blind = tables, corners, first_bounds(tables).blind
        self.actions = [int(first_best(tables.start @ blind.T)[0])]
        self.alphas = blind[self.actions]
        self.points, self.values = np.zeros((0, tables.n_states)), np.zeros(0)
        self.T = tables.model.sparse_T

    def bounds(self, belief: Numbers) -> tuple[float, float]:
        return self._moved(self.lower(belief), -1), self._moved(self.upper(belief), 1)

    def lower(self, beliefs: Numbers) -> Any:
        return (beliefs @ self.alphas.T).max(-1)

    def upper(self, beliefs: Numbers) -> Any:
        with np.errstate(all="ignore"):
            ratios = np.fmin.reduce(beliefs[..., None, :] / self.points, -1)
        depths = self.values - self.points @ self.corners
        return beliefs @ self.corners + (ratios * depths).min(-1, initial=0)

    def explore(self, root: Numbers, tol: float, depth: int) -> None:
        path, weight = [root], 1.0
        while len(path) <= depth and weight * (self.upper(path[-1]) - self.lower(path[-1])) > tol:
            weights = self._weights(path[-1])
            weights = weights[self._upper_lookahead(path[-1], weights).argmax()]
            beliefs = weights[weights.any(1)]
            beliefs /= beliefs.sum(1, keepdims=True)
            path.append(beliefs[(self.upper(beliefs) - self.lower(beliefs)).argmax()])
            weight *= self.tables.gamma
        for step, belief in reversed(list(enumerate(path))):
            # The book lowers only the root's corner, at the root. Any other on the path must fall
            # too, or the gap would never close.
            self._back_up(belief, corner_too=step == 0 or (belief != root).any())

    def _moved(self, values: Any, side: int) -> Any:
        """`values`, raised by their rounding if `side` is 1 and lowered if -1."""
        inputs = self.corners, self.tables.R
        return values + side * self.tables.rounding(values, *inputs, terms=2 * len(self.corners))

    def _weights(self, belief: Numbers) -> Numbers:
        """The successors by `[action, observation]`, each scaled by its probability."""
        return np.stack([belief @ T for T in self.T])[:, None] * self.tables.O.mT

    def _upper_lookahead(self, belief: Numbers, weights: Numbers) -> Numbers:
        return belief @ self.tables.R + self.tables.gamma * self.upper(weights).sum(1)

    def _back_up(self, belief: Numbers, *, corner_too: bool) -> None:
        tables, weights = self.tables, self._weights(belief)
        value = self._moved(self._upper_lookahead(belief, weights).max(), 1)
        if np.count_nonzero(belief) > 1:
            others = (self.points != belief).any(1)
            self.points = np.vstack([self.points[others], belief])
            self.values = np.append(self.values[others], value)
        elif corner_too:
            self.corners[belief.argmax()] = min(self.corners[belief.argmax()], value)

        later = (self.alphas[(weights @ self.alphas.T).argmax(-1)] * tables.O.mT).sum(1)
        moved = np.stack([T @ row for T, row in zip(self.T, later, strict=True)])
        alphas = self._moved(tables.R.T + tables.gamma * moved, -1)
        self.actions.append(int((alphas @ belief).argmax()))
        self.alphas = np.vstack([self.alphas, alphas[self.actions[-1]]])
