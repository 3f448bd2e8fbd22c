"""Policy iteration for a run of nearby rewards on a large model with a discount.

Each linear solve corrects the last one's answer, and only as far as is needed. It is accurate on
the scale of the largest value alone, and gives `None` wherever it is not quick.
"""

from typing import Any

import numpy as np

from ...models._host import WIDEST_BAND, ByRow, Choice, Rows, Vector

_LEAST_STATES, _LEAST_LEAK = 2000, 9e-4
# The residuals at which values and visits have settled, and by how much a round shrinks the first.
_VALUES, _VISITS, _SHRINK = 1e-11, 1e-13, 0.02
_MOST_ROUNDS, _MOST_STEPS = 200, 1000


def suits_warm_starts(rows: Rows) -> bool:
    """Whether factorising each chain afresh would take longer."""
    is_wide = rows.n_states >= _LEAST_STATES and rows.bandwidth > WIDEST_BAND
    return is_wide and rows.leaks.min() >= _LEAST_LEAK


class WarmStart:
    """Its moves are those that leave a state, as shares of the chance of not staying."""

    def __init__(self, rows: Rows) -> None:
        from scipy.sparse import csr_array

        index = np.int32 if len(rows.columns) < 2**31 else np.int64
        entries = rows.weights / rows.rates[rows.owners], rows.columns.astype(index)
        shape = len(rows.states), rows.n_states
        self._moves: Any = csr_array((*entries, rows.starts.astype(index)), shape)
        self._rows, self._firsts = rows, rows.first(np.ones(len(rows.states), bool))
        self._arrivals = np.full(rows.n_states, 1 / rows.n_states)

    def maximise(
        self, rewards: ByRow, U: Vector, policy: Choice | None
    ) -> tuple[Vector, Choice] | None:
        """The best values and policy, from these."""
        rows, paid = self._rows, rewards / self._rows.rates
        policy, largest = self._firsts if policy is None else policy, abs(paid).max()
        for _ in range(_MOST_ROUNDS):
            Q = paid + self._moves @ U
            best = np.maximum.reduceat(Q, self._firsts)
            goal, policy = _VALUES * max(abs(best).max(), largest), policy.copy()
            to_reach = np.where(Q[policy] < best - goal / 2, best, np.inf)
            better = np.flatnonzero(to_reach[rows.states] <= Q)
            policy[rows.states[better[::-1]]] = better[::-1]
            if abs(best - U).max() <= goal:
                return best, policy
            if (step := _correction(self._moves[policy], Q[policy] - U, _SHRINK)) is None:
                break
            U = U + step
        return None

    def visits(self, policy: Choice, start: Vector) -> Vector | None:
        """The policy's discounted visits to each state."""
        moves, x = self._moves[policy].T, self._arrivals
        for _ in range(4):
            residual = start + moves @ x - x
            if (miss := abs(residual).sum()) <= (goal := _VISITS * abs(x).sum()):
                self._arrivals = x
                return np.maximum(x, 0) / self._rows.rates[policy]
            if (step := _correction(moves, residual, goal / miss / 4)) is None:
                break
            x = x + step
        return None


def _correction(moves: Any, residual: Vector, shrink: float) -> Vector | None:
    """Solves `(I - moves) x = residual`, until that has shrunk to this share."""
    from scipy.sparse.linalg import LinearOperator, bicgstab

    system = LinearOperator(moves.shape, lambda x: x - moves @ x, dtype=float)  # pyright: ignore[reportCallIssue]
    unit = abs(residual).max()
    step, failed = bicgstab(system, residual / unit, rtol=shrink, maxiter=_MOST_STEPS)
    # A breakdown, which has a negative code, still leaves a step that the caller goes on to check.
    return None if failed > 0 or not np.isfinite(step).all() else unit * step
