"""What the methods that list equilibria share: their limits, and the rounding of payoffs."""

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

MOST_EQUILIBRIA = 10**5
# Each counts the numbers that are worked through: at the limit, a few minutes' worth at worst.
MOST_PIVOTING, MOST_EVALUATING, MOST_COMPARING = 6 * 10**8, 10**10, 10**8
BATCH_NUMBERS = 2**20


def solutions_of(game: Game, profiles: Sequence[Sequence[np.ndarray]]) -> list[TabularSolution]:
    """Measure each profile, with an allowance for payoffs that stand for 0."""
    tables, zero = tables_of(game), max(map(zero_tolerance, np.asarray(game.R)))

    def solution(profile: Any) -> TabularSolution:
        found = profile_solution(tables, profile, None)[0]
        return found if found.converged else profile_solution(tables, profile, zero)[0]

    return [solution(as_profile(each, game.R.dtype)) for each in profiles]


def as_profile(profile: Sequence[np.ndarray], dtype: Any) -> Any:
    """Mixtures with a state axis, as `Tables` has."""
    return tuple(np.atleast_2d(own).astype(dtype) for own in profile)


def at_most(equilibria: Iterable[Any]) -> list[Any]:
    """A list of them all, unless there are too many."""
    kept = list(itertools.islice(equilibria, MOST_EQUILIBRIA + 1))
    if len(kept) > MOST_EQUILIBRIA:
        raise ValueError(f"The game has over {MOST_EQUILIBRIA:,} equilibria. Use solve for one.")
    return kept


def too_many(subject: str, count: int, things: str, limit: int) -> ValueError:
    """The error for an enumeration that is refused up front."""
    return ValueError(
        f"{subject} {Decimal(count):.3g} {things}, past the limit of {limit:,}. "
        "Use solve for one equilibrium."
    )


def payoff_rounding(payoffs: np.ndarray) -> np.ndarray:
    """How far each of one player's payoffs may be from the number that it stands for."""
    return np.maximum(4 * np.finfo(payoffs.dtype).eps * abs(payoffs), zero_tolerance(payoffs))


def zero_tolerance(payoffs: np.ndarray) -> float:
    """What a float64 sum of ordinary payoffs may leave in place of 0, as 0.1 + 0.2 - 0.3 does.

    Anything larger may be a real payoff among huge ones.
    """
    typical = min(np.median(abs(payoffs)), abs(payoffs.max()), _LARGEST_ORDINARY)
    return float(4 * np.finfo(float).eps * typical)
