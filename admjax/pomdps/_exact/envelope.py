"""The linear program that finds where a vector most exceeds a set (book, section 20.5)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " s"]
Vectors = Float[np.ndarray, "n s"]

# HiGHS's tolerances are absolute, so the vectors are stretched to differ by this much.
_SPREAD = 100
_OPTIONS = {
    "presolve": "off",
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
    "simplex_scale_strategy": 0,
}


class Lead(NamedTuple):
    """A vector leads by `least` at `belief`, and nowhere by more than `most`."""

    belief: Vector
    least: float
    most: float


class Envelope:
    """The upper surface of a changing subset of `vectors`, as one kept HiGHS model.

    It maximises `alpha @ b - v` with `v >= member @ b`, so a new `alpha` only changes the cost.
    Both ends of a `Lead` are recomputed from the vectors, and hold whatever HiGHS returned.
    """

    def __init__(self, vectors: Vectors) -> None:
        import highspy

        self._optimal, n_states = highspy.HighsModelStatus.kOptimal, vectors.shape[1]
        low, high = vectors.min(0), vectors.max(0)
        self._centre, self._stretch = (low + high) / 2, _SPREAD / ((high - low).max() or 1)
        self._columns = np.arange(n_states + 1, dtype=np.int32)
        self._members, self._present = np.zeros((0, n_states)), np.zeros(0, bool)
        self._solver = solver = highspy.Highs()
        solver.silent()
        for option in _OPTIONS.items():
            solver.setOptionValue(*option)
        lower = np.append(np.zeros(n_states), -np.inf)
        solver.addVars(n_states + 1, lower, np.full(n_states + 1, np.inf))
        solver.addRow(1, 1, n_states, self._columns, np.ones(n_states))
        # The states and the members that fixed the last optimum.
        self._support, self._touching = np.zeros(0, bool), self._members

    def add(self, alpha: Vector) -> None:
        """Take in a member. Members are numbered in this order."""
        self._solver.addRow(0, np.inf, len(self._columns), self._columns, self._row(alpha))
        self._members = np.vstack([self._members, alpha])
        self._present = np.append(self._present, True)

    def switch(self, member: int, present: bool) -> None:
        """Leave a member out, or take it back."""
        self._solver.changeRowBounds(member + 1, 0 if present else -np.inf, np.inf)
        self._present[member] = present

    def lead(self, alpha: Vector) -> Lead:
        """The belief at which `alpha` most exceeds the members, of which there must be one."""
        solver = self._solver
        solver.changeColsCost(len(self._columns), self._columns, self._row(alpha))
        solver.run()
        if solver.getModelStatus() != self._optimal:
            solver.clearSolver()
            solver.run()
        solution = solver.getSolution()
        belief = _shares(np.array(solution.col_value[:-1]))
        weights = _shares(np.array(solution.row_dual[1:])[self._present])
        members = self._members[self._present]
        self._support, self._touching = belief > 0, members[weights > 0]
        least = alpha @ belief - (members @ belief).max()
        return Lead(belief, least, (alpha - weights @ members).max())

    def leads_at_most(self, alphas: Vectors) -> Float[np.ndarray, " n"]:
        """`Lead.most` for many vectors, from mixtures of the members at the last optimum.

        It is exact for every vector whose own optimum is the same belief.
        """
        members, support = self._touching, self._support
        # Find weights that sum to 1 and leave the same gap at every state of the support.
        base, steps = members[0], members[1:] - members[0]
        system = np.vstack([steps[:, support], np.ones(support.sum())])
        gaps = alphas - base
        weights = (gaps[:, support] @ np.linalg.pinv(system)[:, :-1]).clip(0)
        weights /= weights.sum(1, keepdims=True).clip(1)
        return (gaps - weights @ steps).max(1)

    def _row(self, alpha: Vector) -> Vector:
        return np.append((self._centre - alpha) * self._stretch, 1)


def _shares(weights: Vector) -> Vector:
    weights = np.where(weights > 0, weights, 0)
    total = weights.sum()
    return weights / total if 0 < total < np.inf else np.full(len(weights), 1 / len(weights))
