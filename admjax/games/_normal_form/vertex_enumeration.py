"""Every extreme equilibrium of a two-player game, from the vertices of both polytopes."""

import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from ...models import SimpleGame
from .._common.arguments import concrete_payoffs
from .._common.solution import TabularSolution
from .._path_following.integer_pivoting import (
    IntegerTableau,
    Mixture,
    as_fractions,
    initial_tableaux,
    vertex_mixtures,
)
from .enumeration import (
    MOST_PIVOTING,
    at_most,
    payoff_rounding,
    solutions_of,
    too_many,
    undominated,
)


def nash_equilibria(game: SimpleGame) -> list[TabularSolution]:
    """Every extreme equilibrium of a two-player game, smallest supports first. On the host.

    A game that is not degenerate has no others. In one that is, the others are mixtures of these.
    The vertices of both best-response polytopes are listed in exact arithmetic, after dropping
    strictly dominated actions. Payoffs within rounding of a tie or a simple ratio count as exact,
    unless that would list a policy with a real regret.

    Raises:
        ValueError: If too much is left: about 16 actions each, or 2 against 1,000.

    Example:
        >>> import admjax as adm
        >>> found = adm.games.nash_equilibria(adm.problems.intersection())
        >>> [round(float(each.policy[0][0]), 4) for each in found]
        [1.0, 0.0, 0.2857]
    """
    R = concrete_payoffs(game, players=2)
    kept = undominated(R)
    m, n = map(len, kept)
    if (vertices := most_vertices(m, n)) * m * n > MOST_PIVOTING:
        subject = f"With {m} x {n} undominated actions there may be"
        raise too_many(subject, vertices, "vertices", MOST_PIVOTING // (m * n))

    def listed(read: Callable) -> list[TabularSolution]:
        pairs = at_most(_extreme_equilibria(R[:, kept[0]][:, :, kept[1]], read))
        mixtures = ([np.array(own, float) for own in pair] for pair in pairs)
        profiles = [list(map(np.bincount, kept, pair, game.n_actions)) for pair in mixtures]
        profiles.sort(key=lambda pair: (np.count_nonzero(np.hstack(pair)), *-np.hstack(pair)))
        return solutions_of(game, profiles)

    found = listed(_intended)
    return found if all(each.converged for each in found) else listed(as_fractions)


def most_vertices(m: int, n: int) -> int:
    """A bound on the bases visited in both polytopes, by the upper bound theorem."""
    return sum(
        math.comb(m + n - (d + 1) // 2, d // 2) + math.comb(m + n - d // 2 - 1, (d + 1) // 2 - 1)
        for d in (m, n)
    )


def _extreme_equilibria(payoffs: np.ndarray, read: Callable) -> Iterator[tuple[Mixture, Mixture]]:
    """Every pair of vertices that has all labels between them, for the payoffs as `read`."""
    first, second = map(_vertices, initial_tableaux(payoffs, read))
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
            yield vertex_mixtures(x, second[vertex], payoffs.shape[1:])


def _vertices(origin: IntegerTableau) -> list[dict[int, int]]:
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


def _intended(payoffs: np.ndarray) -> list[Fraction]:
    """The simple numbers that rounded payoffs stand for, up to scale and offset.

    A degenerate game rests on exact ties, such as 0.1 + 0.3 = 2 * 0.2, which rounding breaks.
    """
    if (payoffs == payoffs.round()).all() and np.spacing(abs(payoffs).max()) <= 1:
        return as_fractions(payoffs)
    distinct, where = np.unique(payoffs, return_inverse=True)
    errors = np.zeros(len(distinct))
    errors[where.ravel()] = payoff_rounding(payoffs).ravel()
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
