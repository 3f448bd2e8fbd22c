"""Equilibria in deterministic policies: all of them, or the one in dominant actions."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..._numerics.xla.programs import jit
from ...models import MarkovGame, SimpleGame
from .._common.arguments import concrete_payoffs, require_concrete, tables_of
from .._common.evaluation import relative_regret
from .._common.solution import TabularSolution
from .._common.tables import Game, Tables, losses, tie_tolerance
from .._normal_form.enumeration import (
    BATCH_NUMBERS,
    MOST_EVALUATING,
    at_most,
    payoff_rounding,
    solutions_of,
    too_many,
)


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
        for joint in at_most(joints)
    ]
    return solutions_of(game, profiles)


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
    return solutions_of(game, [profile])[0]


def _best_replies(R: np.ndarray) -> Bool[np.ndarray, " player *actions"]:
    return losses(R) <= np.maximum(tie_tolerance(abs(R)), [payoff_rounding(own) for own in R])


def _pure_markov(game: MarkovGame) -> Iterator[Int[np.ndarray, "player s"]]:
    tables = tables_of(game)
    require_concrete(game)
    count = math.prod(game.n_actions) ** game.n_states
    most = MOST_EVALUATING // (game.T.size + 999)
    if count > most:
        raise too_many(f"{game!r} has", count, "deterministic joint policies", most)
    radices = np.repeat(game.n_actions, game.n_states)
    places = np.append(radices[:0:-1].cumprod()[::-1], 1)
    batch = min(count, max(BATCH_NUMBERS // game.T.size, 1))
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
        return relative_regret(tables, profile, None) <= 1

    return jax.vmap(is_stable)(joints)
