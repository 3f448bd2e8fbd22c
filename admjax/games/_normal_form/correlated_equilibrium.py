"""Correlated equilibria."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, get_args

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import sparse

from ..._numerics.arrays import to_device
from ..._numerics.linear_program import minimize
from ...core._errors import suggestion
from ...core._pytrees import summary
from ...models import SimpleGame
from .._common.arguments import as_player, concrete_payoffs
from .integer_pivoting import IntegerTableau, as_fractions, as_integers

Objective = Literal["utilitarian", "egalitarian", "plutocratic", "dictatorial"]

MOST_COEFFICIENTS = 2 * 10**7
# A payoff counts as huge at this many times a typical one. The solver takes none past the second.
_HUGE, _LARGEST = 1e3, 1e9
# Pivoting in whole numbers takes seconds at this many coefficients, as with 8 actions each.
_MOST_EXACT = 10**4


class CorrelatedSolution(eqx.Module):
    """A lottery over joint actions, of which each player is told its own part.

    Attributes:
        distribution: The probability of each joint action.
        value: Each player's expected reward.
        regret: The most that a player gains by any rule for swapping the actions that it is told.
        converged: Whether that is 0, to within the linear program's tolerance.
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

    It is a linear program, solved on the host. If some payoffs dwarf the others, a game of up to
    about 8 x 8 is solved in exact arithmetic.

    Args:
        objective: What to maximise: the sum of the values (utilitarian), the least (egalitarian),
            the greatest (plutocratic) or that of `player` (dictatorial).
        player: The dictator; player 0 by default.
        throw: Whether to raise if the answer is no equilibrium. If not, `.converged` tells.

    Raises:
        ValueError: If the program has over 20 million coefficients.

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
    obedience = [_obedience(own, index) for index, own in enumerate(R)]
    rewards = R.reshape(n, -1)
    floors = {
        "utilitarian": [rewards.sum(0, keepdims=True)],
        "egalitarian": [rewards],
        "plutocratic": rewards[:, None],
        "dictatorial": [rewards[[dictator]]],
    }[objective]
    matrix = sparse.vstack(obedience, format="csr")

    def judged(lottery: np.ndarray, floor: np.ndarray) -> tuple[bool, float, float, np.ndarray]:
        regrets, allowed = [], []
        for rows, count, own in zip(obedience, game.n_actions, rewards, strict=True):
            gains = (-rows @ lottery).reshape(count, count)
            stakes = (abs(rows) @ lottery).reshape(count, count)[np.arange(count), gains.argmax(1)]
            regrets.append(gains.max(1).clip(0).sum())
            allowed.append(1e-6 * stakes.sum() + 1e-12 * abs(own) @ lottery)
        obeyed = bool(np.all(np.array(regrets) <= allowed))
        return obeyed, (floor @ lottery).min(), max(regrets), lottery

    found = (judged(lottery, rows) for rows in floors for lottery in _lotteries(R, matrix, rows))
    converged, _, regret, lottery = max(found, key=lambda each: each[:2])
    if throw and not converged:
        raise RuntimeError(
            f"The linear program stopped at a regret of {regret:.3g}: the payoffs span too "
            "many orders of magnitude. With throw=False its answer is returned as it is."
        )
    fields = lottery.reshape(game.n_actions), rewards @ lottery, regret
    distribution, value, regret = (to_device(field, game.R.dtype) for field in fields)
    return CorrelatedSolution(distribution, value, regret, to_device(converged, bool))


def _obedience(R: np.ndarray, player: int) -> sparse.csr_array:
    """Row `(told, swap)` holds what obeying gains over swapping, at each joint action."""
    own, joint = (
        np.moveaxis(table, player, 0).reshape(R.shape[player], -1)
        for table in (R, np.arange(R.size).reshape(R.shape))
    )
    gains = own[:, None] - own[None]
    columns = np.broadcast_to(joint[:, None], gains.shape)
    starts = np.arange(len(own) ** 2 + 1) * own.shape[1]
    return sparse.csr_array((gains.ravel(), columns.ravel(), starts), (len(own) ** 2, R.size))


def _lotteries(R: np.ndarray, obedience: Any, floors: np.ndarray) -> Iterator[np.ndarray]:
    """Lotteries that are obeyed and make the least of `floors @ lottery` largest, up to rounding.

    The solver's tolerances are absolute, so beside a huge payoff it cannot tell the others apart.
    A small program is then solved exactly. A large one is solved again, counted in typical payoffs
    and with the costly joint actions scaled down.
    """
    ones, sizes = np.ones(floors.shape[1]), abs(obedience).max(1).toarray()
    rows = sparse.diags_array(1 / np.where(sizes > 0, sizes, 1)) @ obedience
    yield _maximin_program(rows, (floors - floors.max()) / (np.ptp(floors) or 1), ones)

    lowest = floors.max(1).argmin()
    scaled = floors - floors[lowest].max()
    scaled /= _typical(scaled[lowest])
    units = np.array([_typical(part) for part in np.split(obedience.data, obedience.indptr[1:-1])])
    if max(abs(scaled).max(), (sizes / units).max()) <= _HUGE:
        return
    if len(sizes) * len(ones) <= _MOST_EXACT:
        yield _exact_optimum(R, floors)
        return
    rows = sparse.csr_array(sparse.diags_array(1 / units) @ obedience)
    losses = -np.minimum(scaled.min(0), rows.min(0).toarray())
    shares = 1 / np.maximum(losses / _HUGE, 1)
    rows = sparse.csr_array(rows @ sparse.diags_array(shares))
    rows.data = rows.data.clip(max=_LARGEST)
    yield _maximin_program(rows, (scaled * shares).clip(max=_LARGEST), shares)


def _typical(numbers: np.ndarray) -> float:
    """The lower quartile of the different sizes that are not 0."""
    sizes = np.unique(abs(numbers[numbers != 0]))
    return sizes[(len(sizes) - 1) // 4] if len(sizes) else 1.0


def _maximin_program(obedience: Any, floors: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The program's solution, in which a unit of each variable is its share of probability."""
    count, below = len(shares), -np.ones((len(floors), 1))
    total = np.outer([1, -1], shares)
    matrix = sparse.block_array([[obedience, None], [floors, below], [total, None]])
    at_least = np.append(np.zeros(obedience.shape[0] + len(floors)), [1, -1])
    cost, low = np.append(np.zeros(count), -1), np.append(np.zeros(count), -np.inf)
    found = minimize(cost, matrix, at_least, low, np.full(count + 1, np.inf))
    lottery = np.ones(count) if found is None else shares * found[:-1] * (found[:-1] > 1e-15)
    return lottery / lottery.sum()


def _exact_optimum(payoffs: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The correlated equilibrium that makes the least of `floors @ lottery` largest.

    It is the simplex method. All floors are made positive, so the optimum uses all probability.
    """
    count, rows = floors.shape[1], []
    for player, own in enumerate(payoffs):
        whole = np.moveaxis(np.array(as_integers(as_fractions(own), own), object), player, 0)
        for told, swap in itertools.permutations(range(len(whole)), 2):
            gains = np.zeros_like(whole)
            gains[told] = whole[swap] - whole[told]
            rows.append([*np.moveaxis(gains, 0, player).flat, 0, 0])
    rows += [
        [*(-paid for paid in floor), 1, 0] for floor in as_integers(as_fractions(floors), floors)
    ]
    # The last row is the objective. It never blocks, as only its negative columns enter.
    rows += [[1] * count + [0, 1], [0] * count + [-1, 0]]
    slacks = range(count + 1, count + 1 + len(rows))
    tableau = IntegerTableau(rows, [*slacks], [*range(count + 1)], 1, slacks)
    while rising := [column for column, cost in enumerate(tableau.rows[-1][:-1]) if cost < 0]:
        column = max(rising, key=tableau.steepness)
        tableau = tableau.pivoted(tableau.leaving(column), column)
    point = tableau.positive()
    return np.array([point.get(joint, 0) / tableau.scale for joint in range(count)])
