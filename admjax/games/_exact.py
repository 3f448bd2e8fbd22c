"""Equilibria in whole-number arithmetic, on the host. No tolerance decides a pivot.

Labels and polytopes are as in `_lemke_howson`.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

Matrix = list[list[int]]
Mixture = tuple[Fraction, ...]

_LARGEST_ORDINARY = 100


class _Tableau(NamedTuple):
    """Row `r` says `scale * z[basic[r]] + rows[r][:-1] @ z[free] = rows[r][-1]`."""

    rows: Matrix
    basic: list[int]
    free: list[int]
    scale: int
    slacks: range

    def leaving(self, column: int) -> int:
        """The row that blocks first. Ties are settled lexicographically, so no path cycles."""
        rows = self.rows
        tied = [r for r, row in enumerate(rows) if row[column] > 0]
        for side in self._sides():
            first, *others = tied
            tied = [first]
            for r in others:
                excess = side[r] * rows[tied[0]][column] - side[tied[0]] * rows[r][column]
                if excess < 0:
                    tied = [r]
                elif excess == 0:
                    tied.append(r)
            if len(tied) == 1:
                break
        return tied[0]

    def pivoted(self, row: int, column: int) -> "_Tableau":
        """Swap a free variable for a basic one. Every division is exact."""
        line, scale = self.rows[row], self.scale
        pivot, rows = line[column], []
        for r, old in enumerate(self.rows):
            factor = old[column]
            if r == row:
                new = old.copy()
            else:
                new = [(a * pivot - factor * b) // scale for a, b in zip(old, line, strict=True)]
            new[column] = scale if r == row else -factor
            rows.append(new)
        basic, free = self.basic.copy(), self.free.copy()
        basic[row], free[column] = free[column], basic[row]
        return _Tableau(rows, basic, free, pivot, self.slacks)

    def steepness(self, column: int) -> int:
        """About the binary logarithm of what the last row gains per unit of length of an edge."""
        *edge, gain = (row[column].bit_length() for row in self.rows)
        return gain - max(edge)

    def positive(self) -> dict[int, int]:
        """The variables that are not 0, in proportion. The vertex has every other label."""
        return {label: row[-1] for label, row in zip(self.basic, self.rows, strict=True) if row[-1]}

    def _sides(self) -> Iterator[list[int]]:
        yield [row[-1] for row in self.rows]
        for slack in self.slacks:
            if slack in self.free:
                column = self.free.index(slack)
                yield [row[column] for row in self.rows]
            else:
                yield [int(label == slack) for label in self.basic]


def lemke_howson(payoffs: np.ndarray, label: int = 0) -> tuple[Mixture, Mixture]:
    """The end of the path that drops `label`, for the payoffs exactly as they are stored."""
    tableaux = list(_origins(*(_whole(_stored(own), own) for own in payoffs)))
    entering, turn = label, int(label >= payoffs.shape[1])
    while True:
        column = tableaux[turn].free.index(entering)
        row = tableaux[turn].leaving(column)
        entering, tableaux[turn] = tableaux[turn].basic[row], tableaux[turn].pivoted(row, column)
        if entering == label:
            return _mixtures(tableaux[0].positive(), tableaux[1].positive(), payoffs.shape[1:])
        turn = 1 - turn


def best_lottery(payoffs: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The correlated equilibrium that makes the least of `floors @ lottery` largest.

    It is the simplex method. All floors are made positive, so the optimum uses all probability.
    """
    count, rows = floors.shape[1], []
    for player, own in enumerate(payoffs):
        whole = np.moveaxis(np.array(_whole(_stored(own), own), object), player, 0)
        for told, swap in itertools.permutations(range(len(whole)), 2):
            gains = np.zeros_like(whole)
            gains[told] = whole[swap] - whole[told]
            rows.append([*np.moveaxis(gains, 0, player).flat, 0, 0])
    rows += [[*(-paid for paid in floor), 1, 0] for floor in _whole(_stored(floors), floors)]
    # The last row is the objective. It never blocks, as only its negative columns enter.
    rows += [[1] * count + [0, 1], [0] * count + [-1, 0]]
    slacks = range(count + 1, count + 1 + len(rows))
    tableau = _Tableau(rows, [*slacks], [*range(count + 1)], 1, slacks)
    while rising := [column for column, cost in enumerate(tableau.rows[-1][:-1]) if cost < 0]:
        column = max(rising, key=tableau.steepness)
        tableau = tableau.pivoted(tableau.leaving(column), column)
    point = tableau.positive()
    return np.array([point.get(joint, 0) / tableau.scale for joint in range(count)])


def extreme_equilibria(payoffs: np.ndarray, *, stored: bool) -> Iterator[tuple[Mixture, Mixture]]:
    """Every pair of vertices that has all labels between them, for the payoffs stored or meant."""
    read = _stored if stored else _meant
    first, second = map(_vertices, _origins(*(_whole(read(own), own) for own in payoffs)))
    # Bit `v` of `having[label]` says that the second polytope's vertex `v` has the label.
    having = [
        int("".join("0" if label in y else "1" for y in reversed(second)), 2)
        for label in range(sum(payoffs.shape[1:]))
    ]
    for x in first:
        partners = functools.reduce(int.__and__, (having[label] for label in x))
        while partners:
            vertex = partners.bit_length() - 1
            partners ^= 1 << vertex
            yield _mixtures(x, second[vertex], payoffs.shape[1:])


def most_vertices(m: int, n: int) -> int:
    """A bound on the bases visited in both polytopes, by the upper bound theorem."""
    return sum(
        math.comb(m + n - (d + 1) // 2, d // 2) + math.comb(m + n - d // 2 - 1, (d + 1) // 2 - 1)
        for d in (m, n)
    )


def rounding(payoffs: np.ndarray) -> np.ndarray:
    """How far each of one player's payoffs may be from the number that it stands for."""
    return np.maximum(4 * np.finfo(payoffs.dtype).eps * abs(payoffs), dust(payoffs))


def dust(payoffs: np.ndarray) -> float:
    """What a float64 sum of ordinary payoffs may leave in place of 0, as 0.1 + 0.2 - 0.3 does.

    Anything larger may be a real payoff among huge ones.
    """
    typical = min(np.median(abs(payoffs)), abs(payoffs.max()), _LARGEST_ORDINARY)
    return float(4 * np.finfo(float).eps * typical)


def _origins(A: Matrix, B: Matrix) -> tuple[_Tableau, _Tableau]:
    rows, columns = range(len(A)), range(len(A), len(A) + len(A[0]))
    return (
        _Tableau([[*line, 1] for line in zip(*B, strict=True)], [*columns], [*rows], 1, columns),
        _Tableau([[*line, 1] for line in A], [*rows], [*columns], 1, rows),
    )


def _vertices(origin: _Tableau) -> list[dict[int, int]]:
    """The positive variables at each vertex but the origin, by a walk over the bases."""
    found: dict[frozenset[int], dict[int, int]] = {}
    first = sum(1 << label for label in origin.free)
    seen, pending = {first}, [(first, lambda: origin)]
    while pending:
        basis, reach = pending.pop()
        tableau = reach()
        positive = tableau.positive()
        found.setdefault(frozenset(positive), positive)
        for column, label in enumerate(tableau.free):
            row = tableau.leaving(column)
            if (neighbour := basis ^ (1 << label) ^ (1 << tableau.basic[row])) not in seen:
                seen.add(neighbour)
                pending.append((neighbour, functools.partial(tableau.pivoted, row, column)))
    return list(found.values())[1:]


def _mixtures(
    x: dict[int, int], y: dict[int, int], shape: tuple[int, ...]
) -> tuple[Mixture, Mixture]:
    def mixture(point: dict[int, int], labels: range) -> Mixture:
        total = sum(point.get(label, 0) for label in labels)
        return tuple(Fraction(point.get(label, 0), total) for label in labels)

    return mixture(x, range(shape[0])), mixture(y, range(shape[0], sum(shape)))


def _whole(numbers: list[Fraction], like: np.ndarray) -> Matrix:
    """Positive whole numbers that order every mixture as `numbers` do, in the shape of `like`."""
    least, unit = min(numbers), math.lcm(*(number.denominator for number in numbers))
    whole = [int((number - least) * unit) + 1 for number in numbers]
    return np.array(whole, object).reshape(like.shape).tolist()


def _stored(payoffs: np.ndarray) -> list[Fraction]:
    return [Fraction(float(number)) for number in payoffs.flat]


def _meant(payoffs: np.ndarray) -> list[Fraction]:
    """The simple numbers that rounded payoffs stand for, up to scale and offset.

    A degenerate game rests on exact ties, such as 0.1 + 0.3 = 2 * 0.2, which rounding breaks.
    """
    if (payoffs == payoffs.round()).all() and np.spacing(abs(payoffs).max()) <= 1:
        return _stored(payoffs)
    distinct, where = np.unique(payoffs, return_inverse=True)
    errors = np.zeros(len(distinct))
    errors[where.ravel()] = rounding(payoffs).ravel()
    apart = np.append(True, np.diff(distinct) > errors[1:])
    levels, errors = distinct[apart], errors[apart]
    numbers = _on_a_grid(levels.astype(float), errors) or [Fraction(str(v)) for v in levels]
    return [numbers[level] for level in (apart.cumsum() - 1)[where.ravel()]]


def _on_a_grid(levels: np.ndarray, errors: np.ndarray) -> list[Fraction] | None:
    """The levels as steps of one size from the first, if that fits too well to be chance."""
    span = levels[-1] - levels[0] or 1.0
    shares, error, steps = (levels - levels[0]) / span, errors.max() / span, 1
    for share in shares:
        finest = max(int((0.1 / error) ** 0.5 / steps), 1) if error else 1
        steps *= Fraction(share * steps).limit_denominator(finest).denominator
    grid = np.round(shares * steps)
    if abs(grid / steps - shares).max() > error or len(set(grid)) < len(grid):
        return None
    return [Fraction(int(step)) for step in grid]
