"""What the methods that list equilibria share: limits, dominance and the rounding of payoffs."""

import itertools
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from .._common.arguments import tables_of
from .._common.evaluation import profile_solution
from .._common.solution import TabularSolution
from .._common.tables import Game

_LARGEST_ORDINARY = 100

_MOST_EQUILIBRIA = 10**5
# Each counts the numbers that are worked through: at the limit, a few minutes' worth at worst.
MOST_PIVOTING, MOST_EVALUATING, _MOST_COMPARING = 6 * 10**8, 10**10, 10**8
BATCH_NUMBERS = 2**20


def solutions_of(game: Game, profiles: Sequence[Sequence[np.ndarray]]) -> list[TabularSolution]:
    """Measure each profile, with an allowance for payoffs that stand for 0."""
    tables, zero = tables_of(game), max(map(_zero_tolerance, np.asarray(game.R)))

    def solution(profile: Any) -> TabularSolution:
        found = profile_solution(tables, profile, None)[0]
        return found if found.converged else profile_solution(tables, profile, zero)[0]

    return [solution(as_profile(each, game.R.dtype)) for each in profiles]


def as_profile(profile: Sequence[np.ndarray], dtype: Any) -> Any:
    """Mixtures with a state axis, as `Tables` has."""
    return tuple(np.atleast_2d(own).astype(dtype) for own in profile)


def at_most(equilibria: Iterable[Any]) -> list[Any]:
    """A list of them all, unless there are too many."""
    kept = list(itertools.islice(equilibria, _MOST_EQUILIBRIA + 1))
    if len(kept) > _MOST_EQUILIBRIA:
        raise ValueError(f"The game has over {_MOST_EQUILIBRIA:,} equilibria. Use solve for one.")
    return kept


def too_many(subject: str, count: int, things: str, limit: int) -> ValueError:
    """The error for an enumeration that is refused up front."""
    return ValueError(
        f"{subject} {Decimal(count):.3g} {things}, past the limit of {limit:,}. "
        "Use solve for one equilibrium."
    )


def undominated(R: np.ndarray) -> list[np.ndarray]:
    """The actions that survive the repeated removal of those that another always beats."""
    kept, margins = [np.arange(n) for n in R.shape[1:]], [payoff_rounding(own) for own in R]
    while R[0].size * max(R.shape) <= _MOST_COMPARING:
        before = sum(map(len, kept))
        for player in (0, 1):
            own, margin = (
                np.moveaxis(table[player][np.ix_(*kept)], player, 0) for table in (R, margins)
            )
            beaten = [(own - margin > row).all(1).any() for row in own + margin]
            kept[player] = kept[player][~np.array(beaten)]
        if sum(map(len, kept)) == before:
            break
    return kept


def payoff_rounding(payoffs: np.ndarray) -> np.ndarray:
    """How far each of one player's payoffs may be from the number that it stands for."""
    return np.maximum(4 * np.finfo(payoffs.dtype).eps * abs(payoffs), _zero_tolerance(payoffs))


def _zero_tolerance(payoffs: np.ndarray) -> float:
    """What a float64 sum of ordinary payoffs may leave in place of 0, as 0.1 + 0.2 - 0.3 does.

    Anything larger may be a real payoff among huge ones.
    """
    typical = min(np.median(abs(payoffs)), abs(payoffs.max()), _LARGEST_ORDINARY)
    return float(4 * np.finfo(float).eps * typical)
