"""The equilibria of a two-player game, by trying every pair of supports."""

import itertools
import math

import numpy as np

from ...models import SimpleGame
from .._common.arguments import concrete_payoffs, tables_of
from .._common.evaluation import profile_solution
from .._common.solution import TabularSolution
from .._common.tables import losses, unit_scaled
from .._path_following.nash_equilibrium import nash_equilibrium
from .enumeration import BATCH_NUMBERS, MOST_PIVOTING, as_profile, at_most, too_many, undominated
from .vertex_enumeration import most_vertices, nash_equilibria

MOST_SUPPORT_PAIRS = 3 * 10**6
# A smaller share of the largest loss is not safe in floating point.
_LEAST_LOSS = 1e-6


def support_enumeration(game: SimpleGame) -> list[TabularSolution]:
    """Solve for indifference on each pair of equal-sized supports, in a two-player game.

    It runs on the host, smallest supports first and in row-major order. The list is never empty,
    but in a degenerate game it may miss equilibria that `nash_equilibria` has. If some payoffs
    dwarf the others, the list is taken from that function, and is in its order.

    Raises:
        ValueError: If there are over 3 million pairs, as with 13 actions each.
    """
    R = concrete_payoffs(game, players=2)
    m, n = game.n_actions
    if (count := math.comb(m + n, m) - 1) > MOST_SUPPORT_PAIRS:
        raise too_many(f"{m} x {n} actions make", count, "pairs of supports", MOST_SUPPORT_PAIRS)
    # A dominated action is in no support, and its penalty would swamp the other payoffs.
    kept, found = undominated(R), {}
    lost = unit_scaled(losses(R[:, kept[0]][:, :, kept[1]].astype(float)))
    (A, B), (m, n) = 1 - lost, lost.shape[1:]
    ill_scaled = lost.min(initial=1, where=lost > 0) < _LEAST_LOSS
    if ill_scaled and most_vertices(m, n) * m * n <= MOST_PIVOTING:
        every = nash_equilibria(game)
        balanced = [each for each in every if not np.ptp([*map(np.count_nonzero, each.policy)])]
        return balanced or every
    for size in range(1, min(m, n) + 1):
        rows, columns = (np.array([*itertools.combinations(range(k), size)]) for k in (m, n))
        count, batch = len(rows) * len(columns), max(BATCH_NUMBERS // (size * (m + n)), 1)
        for first in range(0, count, batch):
            i, j = np.divmod(np.arange(first, min(first + batch, count)), len(columns))
            fits, y = _indifferent(A, rows[i], columns[j])
            fits, x = _indifferent(B.T, columns[j[fits]], rows[i[fits]])
            for pair in zip(x, y[fits], strict=True):
                found.setdefault(np.hstack(pair).round(9).tobytes(), pair)
    tables, dtype = tables_of(game), game.R.dtype
    pairs = (list(map(np.bincount, kept, pair, game.n_actions)) for pair in at_most(found.values()))
    candidates = (as_profile(pair, dtype) for pair in pairs)
    solutions = (profile_solution(tables, profile, None)[0] for profile in candidates)
    return [solution for solution in solutions if solution.converged] or [nash_equilibrium(game)]


def _indifferent(M: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Which pairs have a mixture of `columns` that makes all `rows` best, and those mixtures."""
    blocks = 1 + M[rows[:, :, None], columns[:, None]]
    regular = np.flatnonzero(np.linalg.det(blocks) != 0)
    weights = np.linalg.solve(blocks[regular], np.ones(rows.shape[1]))
    mixtures = np.zeros((len(regular), M.shape[1]))
    np.put_along_axis(mixtures, columns[regular], weights, 1)
    fits = (weights >= -1e-12).all(1) & (mixtures @ (1 + M.T) <= 1 + 1e-12).all(1)
    mixtures = np.where(mixtures[fits] > 1e-14, mixtures[fits], 0)
    return regular[fits], mixtures / mixtures.sum(1, keepdims=True)
