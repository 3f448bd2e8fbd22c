"""The linear program of a correlated equilibrium, by the dual simplex method in long decimals.

The variables are the probability of each joint action, and then the least of the floors. The method
starts at the best joint action, and each pivot meets the constraint that is most broken. Only the
variables in use have a row in the tableau, so the cost follows the size of the answer's support.
"""

import decimal
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

_as_decimals: Any = np.frompyfunc(Decimal, 1, 1)


def dual_simplex(R: np.ndarray, floors: np.ndarray, work: float) -> np.ndarray | None:
    """The equilibrium that makes the least of `floors @ lottery` largest.

    It gives up, with `None`, after about `work` multiplications of numbers of 100 digits.
    """
    coefficients = R[0].size * sum(R.shape[1:])
    if coefficients > work / 20:
        return None
    # This many digits below the largest payoff, nothing is left of the smallest.
    digits = math.ceil(np.ptp(np.log10(abs(R[R != 0])))) + 20
    with decimal.localcontext(decimal.Context(prec=2 * digits + 30)):
        unit, tiny = Decimal(abs(R).max()), Decimal(10) ** -digits
        # A tiny generic change to the objective settles its ties, so that no path cycles.
        nudges = _as_decimals(np.random.default_rng(0).random(floors.shape[1])) * tiny
        floors = _as_decimals(floors) / unit + nudges[None]
        most_broken = _constraints(_as_decimals(R), floors, tolerance=tiny / 10**10)
        return _pivot(floors[0], most_broken, work / max(digits / 35, 1) ** 2, coefficients)


def by_own_action(R: np.ndarray, player: int) -> tuple[np.ndarray, ...]:
    """One player's payoffs by `[own action, the others']`, and the number of each joint action."""
    tables = R, np.arange(R.size).reshape(R.shape)
    return tuple(np.moveaxis(own, player, 0).reshape(R.shape[player], -1) for own in tables)


def _pivot(first: np.ndarray, most_broken: Callable, work: float, each: int) -> np.ndarray | None:
    """Row `r` says `z[basic[r]] = table[r, :-1] @ z[free] + table[r, -1]`. Row 0 is the objective.

    Every constraint's slack has the label `slack`, since none needs a row once it is positive.
    """
    count, start = len(first), int(first.argmax())
    basic, free, slack = np.array([count, start]), np.arange(count), count + 1
    table = _as_decimals(np.array([[*first - first[start], first[start]], [-1] * count + [1]]))
    free[start], table[:, start] = slack, _as_decimals([-1, 0])
    while (work := work - table.size - each) > 0:
        point = np.zeros(count + 2, object)
        point[basic] = table[:, -1]
        if (constraint := most_broken(point)) is None:
            return point[:count].astype(float).clip(0)
        used = np.flatnonzero(constraint[basic])
        line = constraint[basic[used]] @ table[used] + np.append(constraint[free], 0)
        if not len(rising := np.flatnonzero(line[:-1] > 0)):
            break
        column = rising[(table[0, rising] / line[rising]).argmax()]
        if free[column] != slack:
            basic = np.append(basic, free[column])
            table = np.vstack([table, _as_decimals(1 * (np.arange(count + 1) == column))])
        factors = table[:, column] / line[column]
        table -= factors[:, None] * line[None]
        table[:, column], free[column] = factors, slack
        # A probability that has fallen to 0 gives up its row, and takes the column.
        if np.count_nonzero(constraint) == 1 == len(used) and used[0]:
            free[column] = basic[used[0]]
            basic, table = np.delete(basic, used), np.delete(table, used, 0)
    return None


def _constraints(R: np.ndarray, floors: np.ndarray, tolerance: Decimal) -> Callable:
    """The function from a point to the `a` whose `a @ point` is furthest below 0, if any is."""
    count = floors.shape[1]
    players = [by_own_action(own, player) for player, own in enumerate(R)]
    sizes = [np.array([abs(row - own).max(1) for row in own]) for own, _ in players]

    def most_broken(point: np.ndarray) -> np.ndarray | None:
        x, above = point[:count], floors @ point[:count] - point[count]
        found = [
            (x.min(), x.argmin(), 1),
            (above.min(), range(count + 1), [*floors[above.argmin()], -1]),
        ]
        for (own, joint), size in zip(players, sizes, strict=True):
            earned = x[joint] @ own.T
            margins = (earned.diagonal()[:, None] - earned) / (size + (size == 0))
            told, swap = np.unravel_index(margins.argmin(), margins.shape)
            found.append((margins[told, swap], joint[told], own[told] - own[swap]))
        margin, variables, coefficients = min(found, key=lambda each: each[0])
        constraint = np.zeros(count + 2, object)
        constraint[variables] = coefficients
        return constraint if margin < -tolerance else None

    return most_broken
