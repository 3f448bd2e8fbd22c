"""Correlated equilibria."""

import functools
import operator
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import sparse

from ..._numerics.arrays import to_device
from ..._numerics.linear_program import minimize_with_prices
from ...core._errors import suggestion
from ...core._pytrees import summary
from ...models import SimpleGame
from .._common.arguments import as_player, concrete_payoffs
from .dual_simplex import by_own_action, dual_simplex

Objective = Literal["utilitarian", "egalitarian", "plutocratic", "dictatorial"]

MOST_COEFFICIENTS = 2 * 10**7
# A payoff counts as huge at this many times a typical one. The solver takes none past the second.
_HUGE, _LARGEST = 1e3, 1e9
# The multiplications of long decimals that take about a second, and about a minute.
_BRIEF_WORK, _MOST_WORK = 10**6, 10**8


class CorrelatedSolution(eqx.Module):
    """A lottery over joint actions, of which each player is told its own part.

    Attributes:
        distribution: The probability of each joint action.
        value: Each player's expected reward.
        regret: The most that a player gains by any rule for swapping the actions that it is told.
        converged: Whether that is 0 and no lottery is better, within the program's tolerance.
    """

    distribution: Float[Array, "*actions"]
    value: Float[Array, " player"]
    regret: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def correlated_equilibrium(
    game: SimpleGame,
    *,
    objective: Objective = "utilitarian",
    player: int | None = None,
    throw: bool = True,
) -> CorrelatedSolution:
    """The best lottery that every player is content to obey (book, section 24.5).

    It is a linear program, solved on the host. If some payoffs dwarf the others, the answer is
    found in long decimals, or else proved the best by the dual program. Both may fail for a
    lottery over hundreds of joint actions.

    Args:
        objective: What to maximise: the sum of the values (utilitarian), the least (egalitarian),
            the greatest (plutocratic) or that of `player` (dictatorial).
        player: The dictator; player 0 by default.
        throw: Whether to raise if the answer is in doubt. If not, `.converged` tells.

    Raises:
        ValueError: If the program has over 20 million coefficients.
        RuntimeError: If the answer is no equilibrium, or may not be the best.

    Example:
        >>> import admjax as adm
        >>> game = adm.problems.intersection()
        >>> light = adm.games.correlated_equilibrium(game, objective="egalitarian")
        >>> light.distribution.round(6).tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    R, n = concrete_payoffs(game).astype(float), game.n_players
    if objective not in (known := get_args(Objective)):
        raise ValueError(
            f"There is no objective {objective!r}. {suggestion(str(objective), known)}"
        )
    if player is not None and objective != "dictatorial":
        raise ValueError("player is for objective='dictatorial'.")
    dictator = as_player(game, player or 0)
    if (size := R[0].size * sum(game.n_actions)) > MOST_COEFFICIENTS:
        raise ValueError(
            f"The linear program has {size:.3g} coefficients, past the limit of "
            f"{MOST_COEFFICIENTS:.0e}."
        )
    rewards = R.reshape(n, -1)
    floors = {
        "utilitarian": [rewards.sum(0, keepdims=True)],
        "egalitarian": [rewards],
        "plutocratic": rewards[:, None],
        "dictatorial": [rewards[[dictator]]],
    }[objective]
    found = [_best_lottery(R, rows) for rows in floors]
    _, _, regret, lottery = max((best for best, _ in found), key=_rank)
    converged = all(best.obeyed and proved for best, proved in found)
    if throw and not converged:
        raise RuntimeError(
            f"The linear program stopped at a regret of {regret:.3g}, and may be short of the best "
            "lottery: the payoffs span too many orders of magnitude for a game of this size. With "
            "throw=False its answer is returned as it is."
        )
    fields = lottery.reshape(game.n_actions), rewards @ lottery, regret
    distribution, value, regret = (to_device(field, game.R.dtype) for field in fields)
    return CorrelatedSolution(distribution, value, regret, to_device(converged, bool))


def _obedience(R: np.ndarray, player: int) -> sparse.csr_array:
    """Row `(told, swap)` holds what obeying gains over swapping, at each joint action."""
    own, joint = by_own_action(R, player)
    gains = own[:, None] - own[None]
    columns = np.broadcast_to(joint[:, None], gains.shape)
    starts = np.arange(len(own) ** 2 + 1) * own.shape[1]
    return sparse.csr_array((gains.ravel(), columns.ravel(), starts), (len(own) ** 2, R.size))


class _Candidate(NamedTuple):
    """A lottery, whether the players obey it, and its objective."""

    obeyed: bool
    objective: float
    regret: float
    lottery: np.ndarray


_rank = operator.attrgetter("obeyed", "objective")


def _best_lottery(R: np.ndarray, floors: np.ndarray) -> tuple[_Candidate, bool]:
    """The equilibrium that makes the least of `floors @ lottery` largest, and whether that is sure.

    The solver's tolerances are absolute, so beside a huge payoff it cannot tell the others apart.
    Long decimals can, but are slow for a large support. So the solver counts in the largest payoffs
    and then in typical ones, and its answer stands if the dual's bound confirms it.
    """
    blocks = [_obedience(own, player) for player, own in enumerate(R)]
    obedience: Any = sparse.vstack(blocks, format="csr")
    check = functools.partial(_checked, R, blocks, floors)
    lowest, sizes = floors.max(1).argmin(), abs(obedience).max(1).toarray()
    top, unit = floors[lowest].max(), _typical(floors[lowest] - floors[lowest].max())
    units = np.array([_typical(part) for part in np.split(obedience.data, obedience.indptr[1:-1])])
    ill_scaled = max(abs(floors - top).max() / unit, (sizes / units).max()) > _HUGE
    if ill_scaled and (lottery := dual_simplex(R, floors, _BRIEF_WORK)) is not None:
        return check(lottery), True

    found, bound = [], top
    largest = np.where(sizes > 0, sizes, 1), floors.max(), np.ptp(floors) or 1
    for scales in largest, (units, top, unit):
        lottery, dual_bound = _maximin_program(obedience, floors, *scales)
        found.append(check(lottery))
        best, bound = max(found, key=_rank), min(bound, dual_bound)
        # The allowance follows the payoffs in play, so no offset or unpaid penalty widens it.
        floor = floors[(floors @ best.lottery).argmin()]
        size, below_top = abs(floor) @ best.lottery, abs(floor - top) @ best.lottery
        least = np.diff(np.unique(floor)).min(initial=np.ptp(floor))
        allowed = 1e-6 * (min(size, below_top) + least) + 1e-13 * size
        if best.obeyed and bound <= best.objective + allowed:
            return best, True
    lottery = dual_simplex(R, floors, _MOST_WORK)
    return (max(found, key=_rank), False) if lottery is None else (check(lottery), True)


def _checked(
    R: np.ndarray, blocks: list[Any], floors: np.ndarray, lottery: np.ndarray
) -> _Candidate:
    """Each player's regret must be small beside what its best swaps put at stake."""
    regrets, allowed = [], []
    for rows, count, own in zip(blocks, R.shape[1:], R, strict=True):
        gains = (-rows @ lottery).reshape(count, count)
        stakes = (abs(rows) @ lottery).reshape(count, count)[np.arange(count), gains.argmax(1)]
        regrets.append(gains.max(1).clip(0).sum())
        allowed.append(1e-6 * stakes.sum() + 1e-12 * abs(own).ravel() @ lottery)
    obeyed = bool(np.all(np.array(regrets) <= allowed))
    return _Candidate(obeyed, (floors @ lottery).min(), max(regrets), lottery)


def _typical(numbers: np.ndarray) -> float:
    """The lower quartile of the different sizes that are not 0."""
    sizes = np.unique(abs(numbers[numbers != 0]))
    return sizes[(len(sizes) - 1) // 4] if len(sizes) else 1.0


def _maximin_program(
    obedience: Any, floors: np.ndarray, row_units: np.ndarray, level: float, unit: float
) -> tuple[np.ndarray, float]:
    """The solver's lottery, and a bound on the objective of any.

    The floors are counted from `level`, in `unit`. Joint actions with huge losses are scaled down,
    so that a unit of each variable is its share of probability.
    """
    rows, scaled = sparse.diags_array(1 / row_units) @ obedience, (floors - level) / unit
    shares = 1 / np.maximum(-np.minimum(scaled.min(0), rows.min(0).toarray()) / _HUGE, 1)
    count, below, shrink = len(shares), -np.ones((len(floors), 1)), sparse.diags_array(shares)
    blocks = [[rows @ shrink, None], [scaled @ shrink, below], [np.outer([1, -1], shares), None]]
    matrix: Any = sparse.block_array(blocks, format="csr")
    matrix.data = matrix.data.clip(max=_LARGEST)
    at_least = np.append(np.zeros(len(row_units) + len(floors)), [1, -1])
    cost, low = np.append(np.zeros(count), -1), np.append(np.zeros(count), -np.inf)
    found = minimize_with_prices(cost, matrix, at_least, low, np.full(count + 1, np.inf))
    if found is None:
        return shares / shares.sum(), np.inf
    lottery = shares * found[0][:-1] * (found[0][:-1] > 1e-15)
    # Any prices for the constraints give a bound, however roughly they were found.
    prices, weights = np.split(found[1][:-2].clip(0), [len(row_units)])
    prices, weights = unit * prices, weights / weights.sum()
    rounding = 1e-15 * (prices @ abs(rows) + weights @ abs(floors))
    return lottery / lottery.sum(), (prices @ rows + weights @ floors + rounding).max()
