"""Lists of equilibria. Enumeration runs on the host, and is refused up front if it cannot fit."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import is_traced
from .._numerics.xla.programs import jit
from ..models import MarkovGame, SimpleGame
from . import _exact
from ._evaluation import measured, shortfall
from ._nash import nash_equilibrium
from ._solution import TabularSolution
from ._tables import Game, Tables, by_largest, losses, require_game, tables_of, tie_tolerance

MOST_EQUILIBRIA = 10**5
MOST_SUPPORT_PAIRS = 3 * 10**6
# Each counts the numbers that are worked through: at the limit, a few minutes' worth at worst.
_MOST_PIVOTING, _MOST_EVALUATING, _MOST_COMPARING = 6 * 10**8, 10**10, 10**8
_BATCH_NUMBERS = 2**20
# A smaller share of the largest loss is not safe in floating point.
_LEAST_LOSS = 1e-6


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
    kept = _undominated(R)
    m, n = map(len, kept)
    if (vertices := _exact.most_vertices(m, n)) * m * n > _MOST_PIVOTING:
        raise _too_many(
            f"With {m} x {n} undominated actions there may be",
            vertices,
            "vertices",
            _MOST_PIVOTING // (m * n),
        )

    def listed(stored: bool) -> list[TabularSolution]:
        pairs = _exact.extreme_equilibria(R[:, kept[0]][:, :, kept[1]], stored=stored)
        profiles = [
            tuple(
                np.bincount(at, np.array(own, float), count)
                for at, own, count in zip(kept, pair, game.n_actions, strict=True)
            )
            for pair in _at_most(pairs)
        ]
        profiles.sort(key=lambda pair: (np.count_nonzero(np.hstack(pair)), *-np.hstack(pair)))
        return _solutions(game, profiles)

    found = listed(stored=False)
    return found if all(each.converged for each in found) else listed(stored=True)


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
        raise _too_many(f"{m} x {n} actions make", count, "pairs of supports", MOST_SUPPORT_PAIRS)
    # A dominated action is in no support, and its penalty would swamp the other payoffs.
    kept, found = _undominated(R), {}
    lost = by_largest(losses(R[:, kept[0]][:, :, kept[1]].astype(float)))
    (A, B), (m, n) = 1 - lost, lost.shape[1:]
    swamped = lost.min(initial=1, where=lost > 0) < _LEAST_LOSS
    if swamped and _exact.most_vertices(m, n) * m * n <= _MOST_PIVOTING:
        every = nash_equilibria(game)
        return [
            each for each in every if not np.ptp([*map(np.count_nonzero, each.policy)])
        ] or every
    for size in range(1, min(m, n) + 1):
        rows, columns = (np.array([*itertools.combinations(range(k), size)]) for k in (m, n))
        count, batch = len(rows) * len(columns), max(_BATCH_NUMBERS // (size * (m + n)), 1)
        for first in range(0, count, batch):
            i, j = np.divmod(np.arange(first, min(first + batch, count)), len(columns))
            fits, y = _indifferent(A, rows[i], columns[j])
            fits, x = _indifferent(B.T, columns[j[fits]], rows[i[fits]])
            for pair in zip(x, y[fits], strict=True):
                found.setdefault(np.hstack(pair).round(9).tobytes(), pair)
    tables, dtype = tables_of(game), game.R.dtype
    pairs = (
        list(map(np.bincount, kept, pair, game.n_actions)) for pair in _at_most(found.values())
    )
    candidates = (_stacked(pair, dtype) for pair in pairs)
    solutions = (measured(tables, profile, None)[0] for profile in candidates)
    return [solution for solution in solutions if solution.converged] or [nash_equilibrium(game)]


def pure_equilibria(game: Game) -> list[TabularSolution]:
    """Every equilibrium in deterministic policies, in row-major order. It runs on the host.

    There may be none. The policies are given as probabilities, like any others.

    Raises:
        ValueError: If a Markov game has too many joint policies, or over 100,000 are equilibria.

    Example:
        >>> import admjax as adm
        >>> found = adm.games.pure_equilibria(adm.problems.lake())
        >>> [each.policy[0].argmax(-1).tolist() for each in found]
        [[0, 0, 1], [1, 1, 1]]
    """
    if isinstance(game, MarkovGame):
        joints = _pure_markov(game)
    else:
        joints = np.argwhere(_best_replies(concrete_payoffs(game)).all(0))
    profiles = [
        [np.equal.outer(own, range(n)) for own, n in zip(joint, game.n_actions, strict=True)]
        for joint in _at_most(joints)
    ]
    return _solutions(game, profiles)


def dominant_strategy_equilibrium(game: SimpleGame) -> TabularSolution | None:
    """Each player's first action that is best whatever the others do, if all have one.

    It runs on the host (book, section 24.3).

    Example:
        >>> import admjax as adm
        >>> adm.games.dominant_strategy_equilibrium(adm.problems.prisoners_dilemma()).value.tolist()
        [-3.0, -3.0]
    """
    profile = []
    for player, best in enumerate(_best_replies(concrete_payoffs(game))):
        always = np.moveaxis(best, player, 0).reshape(best.shape[player], -1).all(1)
        if not always.any():
            return None
        profile.append(np.arange(len(always)) == always.argmax())
    return _solutions(game, [profile])[0]


def concrete_payoffs(game: SimpleGame, players: int | None = None) -> np.ndarray:
    """The rewards of a simple game, for a method on the host."""
    require_game(game, SimpleGame, players=players)
    require_concrete(game)
    return np.asarray(game.R)


def require_concrete(game: Game) -> None:
    """Refuse a game that is traced, or whose rewards have been made infinite since it was built."""
    if is_traced(game):
        raise ValueError(
            "This method runs on the host, so call it outside jit, vmap and grad. "
            "solve works inside them."
        )
    if not np.isfinite(game.R).all():
        raise ValueError("The game is not valid: its rewards must be finite.")


def _solutions(game: Game, profiles: Sequence[Sequence[np.ndarray]]) -> list[TabularSolution]:
    tables, dust = tables_of(game), max(map(_exact.dust, np.asarray(game.R)))

    def solution(profile: Any) -> TabularSolution:
        found = measured(tables, profile, None)[0]
        return found if found.converged else measured(tables, profile, dust)[0]

    return [solution(_stacked(each, game.R.dtype)) for each in profiles]


def _stacked(profile: Sequence[np.ndarray], dtype: Any) -> Any:
    return tuple(np.atleast_2d(own).astype(dtype) for own in profile)


def _at_most(equilibria: Iterable[Any]) -> list[Any]:
    kept = list(itertools.islice(equilibria, MOST_EQUILIBRIA + 1))
    if len(kept) > MOST_EQUILIBRIA:
        raise ValueError(f"The game has over {MOST_EQUILIBRIA:,} equilibria. Use solve for one.")
    return kept


def _too_many(subject: str, count: int, things: str, limit: int) -> ValueError:
    return ValueError(
        f"{subject} {Decimal(count):.3g} {things}, past the limit of {limit:,}. "
        "Use solve for one equilibrium."
    )


def _best_replies(R: np.ndarray) -> Bool[np.ndarray, " player *actions"]:
    return losses(R) <= np.maximum(tie_tolerance(abs(R)), [_exact.rounding(own) for own in R])


def _undominated(R: np.ndarray) -> list[np.ndarray]:
    """The actions that survive the repeated removal of those that another always beats."""
    kept, margins = [np.arange(n) for n in R.shape[1:]], [_exact.rounding(own) for own in R]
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


def _pure_markov(game: MarkovGame) -> Iterator[Int[np.ndarray, "player s"]]:
    tables = tables_of(game)
    require_concrete(game)
    count, most = (
        math.prod(game.n_actions) ** game.n_states,
        _MOST_EVALUATING // (game.T.size + 999),
    )
    if count > most:
        raise _too_many(f"{game!r} has", count, "deterministic joint policies", most)
    radices = np.repeat(game.n_actions, game.n_states)
    places = np.append(radices[:0:-1].cumprod()[::-1], 1)
    batch = min(count, max(_BATCH_NUMBERS // game.T.size, 1))
    for first in range(0, count, batch):
        numbers = np.arange(first, first + batch)
        joints = (numbers[:, None] // places % radices).reshape(batch, game.n_players, -1)
        yield from joints[np.asarray(_are_stable(tables, joints)) & (numbers < count)]


@jit
def _are_stable(tables: Tables, joints: Int[Array, "n player s"]) -> Bool[Array, " n"]:
    def is_stable(joint: Array) -> Array:
        profile = tuple(
            jnp.eye(n, dtype=tables.R.dtype)[own]
            for own, n in zip(joint, tables.n_actions, strict=True)
        )
        return shortfall(tables, profile, None) <= 1

    return jax.vmap(is_stable)(joints)
