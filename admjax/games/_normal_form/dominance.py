"""Dominant and dominated actions, with an allowance for the rounding of the payoffs."""

import numpy as np
from jaxtyping import Bool

from ...models import SimpleGame
from .._common.arguments import concrete_payoffs
from .._common.solution import TabularSolution
from .._common.tables import losses, tie_tolerance
from .enumeration import MOST_COMPARING, payoff_rounding, solutions_of


def dominant_strategy_equilibrium(game: SimpleGame) -> TabularSolution | None:
    """Each player's first action that is best whatever the others do, if all have one.

    It runs on the host (book, section 24.3).

    Example:
        >>> import admjax as adm
        >>> adm.games.dominant_strategy_equilibrium(adm.problems.prisoners_dilemma()).value.tolist()
        [-3.0, -3.0]
    """
    profile = []
    for player, best in enumerate(best_replies(concrete_payoffs(game))):
        always = np.moveaxis(best, player, 0).reshape(best.shape[player], -1).all(1)
        if not always.any():
            return None
        profile.append(np.arange(len(always)) == always.argmax())
    return solutions_of(game, [profile])[0]


def best_replies(R: np.ndarray) -> Bool[np.ndarray, " player *actions"]:
    return losses(R) <= np.maximum(tie_tolerance(abs(R)), [payoff_rounding(own) for own in R])


def undominated(R: np.ndarray) -> list[np.ndarray]:
    """The actions that survive the repeated removal of those that another always beats."""
    kept, margins = [np.arange(n) for n in R.shape[1:]], [payoff_rounding(own) for own in R]
    while R[0].size * max(R.shape) <= MOST_COMPARING:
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
