"""Pivoting in whole numbers, on the host. No tolerance decides a pivot.

Labels and polytopes are as in `lemke_howson.py`.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

Mixture = tuple[Fraction, ...]


class IntegerTableau(NamedTuple):
    """Row `r` says `scale * z[basic[r]] + rows[r][:-1] @ z[free] = rows[r][-1]`."""

    rows: list[list[int]]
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

    def pivoted(self, row: int, column: int) -> "IntegerTableau":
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
        return IntegerTableau(rows, basic, free, pivot, self.slacks)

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


def as_fractions(payoffs: np.ndarray) -> list[Fraction]:
    return [Fraction(float(number)) for number in payoffs.flat]


def initial_tableaux(
    payoffs: np.ndarray, read: Callable[[np.ndarray], list[Fraction]] = as_fractions
) -> list[IntegerTableau]:
    """Both polytopes at the origin, for the numbers that `read` takes each player's payoffs for."""
    A, B = (_as_integers(read(own)).reshape(own.shape) for own in payoffs)
    rows, columns = range(len(A)), range(len(A), sum(A.shape))
    return [
        IntegerTableau([[*line, 1] for line in M], [*slacks], [*free], 1, slacks)
        for M, slacks, free in ((B.T, columns, rows), (A, rows, columns))
    ]


def vertex_mixtures(
    x: dict[int, int], y: dict[int, int], shape: tuple[int, ...]
) -> tuple[Mixture, Mixture]:
    def mixture(point: dict[int, int], labels: range) -> Mixture:
        total = sum(point.get(label, 0) for label in labels)
        return tuple(Fraction(point.get(label, 0), total) for label in labels)

    return mixture(x, range(shape[0])), mixture(y, range(shape[0], sum(shape)))


def _as_integers(numbers: list[Fraction]) -> np.ndarray:
    """Positive whole numbers, of any size, that order every mixture as `numbers` do."""
    least, unit = min(numbers), math.lcm(*(number.denominator for number in numbers))
    return np.array([int((number - least) * unit) + 1 for number in numbers], object)
