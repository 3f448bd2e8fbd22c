"""The saddle point of a constant-sum simple game, by linear programming."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from scipy import sparse

from ..._numerics.linear_program import minimize
from ...models import SimpleGame
from .._common.arguments import checked_tol, concrete_payoffs, require_constant_sum, tables_of
from .._common.evaluation import checked_solution
from .._common.solution import TabularSolution
from .._path_following.nash_equilibrium import nash_equilibrium


def minimax(
    game: SimpleGame, *, tol: ArrayLike | None = None, throw: bool = True
) -> TabularSolution:
    """Each player's safest mixture in a constant-sum game, by linear programming on the host.

    If the payoffs span more orders of magnitude than the program resolves, pivoting takes over.

    Args:
        tol, throw: As for `nash_equilibrium`.

    Example:
        >>> import numpy as np, admjax as adm
        >>> A = np.array([[-2, -1, 0], [1, 0, -1], [-2, 1, 1]])
        >>> round(float(adm.games.minimax(adm.SimpleGame((A, -A))).value[0]), 6)
        -0.2
    """
    A = concrete_payoffs(game, players=2)[0].astype(float)
    require_constant_sum(game)
    profile: Any = tuple(_maximin(own)[None].astype(game.R.dtype) for own in (A, -A.T))
    solution = checked_solution(tables_of(game), profile, checked_tol(tol), throw=False)
    return solution if solution.converged else nash_equilibrium(game, tol=tol, throw=throw)


def _maximin(A: np.ndarray) -> np.ndarray:
    """The mixture of rows whose worst column is best. It is `z / sum(z)` for the least such sum."""
    positive = 1 + (A - A.min()) / (np.ptp(A) or 1)
    m, n = A.shape
    z = minimize(np.ones(m), sparse.csr_array(positive.T), np.ones(n), np.zeros(m), np.ones(m))
    z = np.ones(m) if z is None else z.clip(0)
    return z / z.sum()
