"""Checking the solvers' arguments, and turning games and policies into arrays."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._numerics.arrays import array_module, is_traced, stop_gradients
from ..._numerics.random.threefry import key_words
from ...core import Agent, FiniteProblem, RandomPolicy, TimedPolicy
from ...core._errors import as_count, as_real, raise_if
from ...core._interfaces import Outcomes, agent_for, players_of
from ...core._iteration import Budget
from ...mdps._model import as_table
from ...models import MarkovGame, SimpleGame
from ...models._game import FiniteGame
from .tables import Game, Profile, Tables, tie_tolerance

MAX_ITERATIONS = 100_000


def require_game(game: Any, *kinds: type, players: int | None = None) -> None:
    """Refuse anything but one game of these kinds, and of this many players."""
    if not isinstance(game, kinds):
        names = " or a ".join(kind.__name__ for kind in kinds)
        hint = " Call it to make the game." if callable(game) else ""
        raise TypeError(f"Expected a {names}, not {type(game).__name__}.{hint}")
    if game.R.ndim != game.n_players + 1 + isinstance(game, MarkovGame):
        raise ValueError(f"R has shape {game.R.shape}; for many games, use batch or jax.vmap.")
    if players not in (None, game.n_players):
        raise ValueError(f"This method is for {players} players, not {game.n_players}.")


def horizon_of(game: Game, horizon: int | None) -> int | None:
    """The horizon asked for, or else a Markov game's own."""
    require_game(game, SimpleGame, MarkovGame)
    if isinstance(game, MarkovGame):
        return game.horizon if horizon is None else as_count("horizon", horizon)
    if horizon is not None:
        raise ValueError("A simple game is solved for one round, so it takes no horizon.")
    return None


def tables_of(game: Game, horizon: int | None = None) -> Tables:
    """The view of a game, for `horizon` steps or for ever."""
    require_game(game, SimpleGame, MarkovGame)
    if isinstance(game, SimpleGame):
        return Tables(game.R[None])
    if horizon is None and game.horizon is not None:
        raise ValueError(
            f"This method is for an unlimited number of steps, but the game has a horizon of "
            f"{game.horizon}. Use solve or evaluate, or replace(game, horizon=None)."
        )
    if horizon is None and not is_traced(game.gamma) and float(game.gamma) == 1:
        raise ValueError("A Markov game never ends, so at gamma=1 it needs a horizon.")
    return Tables(game.R.swapaxes(0, 1), game.T, game.gamma, game.start)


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


def require_constant_sum(game: Game) -> None:
    """Refuse a game whose two rewards differ in their sum by more than rounding."""
    R = stop_gradients(game.R)
    R = R if is_traced(R) else np.asarray(R)
    sums, slack = R.sum(0).ravel(), tie_tolerance(abs(R).sum(0).ravel())
    varies = (sums - slack).max() > (sums + slack).min()
    if not is_traced(varies) and varies:
        raise ValueError(_describe_sums(sums.min(), sums.max()))
    raise_if(varies, _describe_sums, sums.min(), sums.max())


def _describe_sums(least: Any, most: Any) -> str:
    return (
        f"This method needs the two rewards to have a constant sum, but it ranges from {least:.9g} "
        f"to {most:.9g}. Use solve."
    )


def checked_tol(tol: ArrayLike | None) -> Array | None:
    return None if tol is None else as_real("tol", tol, least=0)


def budget_of(tol: ArrayLike | None, max_iterations: int) -> Budget:
    """A solver's limits. Unlike the error of a value, a regret may be asked to be 0."""
    return Budget(checked_tol(tol), np.int32(as_count("max_iterations", max_iterations)))


def generator(key: PRNGKeyArray) -> np.random.Generator:
    """NumPy's random numbers, seeded by a key."""
    return np.random.default_rng([int(word) for word in key_words(key)])


def as_player(game: FiniteGame, player: Any) -> int:
    """The index of one of the game's players."""
    if (index := as_count("player", player, least=0)) >= game.n_players:
        raise ValueError(f"player must be from 0 to {game.n_players - 1}, not {player}.")
    return index


def agents_of(game: FiniteGame, policy: Any) -> tuple[Agent, ...]:
    """Each player's policy as an agent. `None` stands for uniform play."""
    if isinstance(policy, tuple | list):
        policy = [RandomPolicy() if own is None else own for own in policy]
    return tuple(players_of(agent_for(game, policy)))


class _PlayerView(FiniteProblem):
    """What one player sees of a game, as far as tabulating its policy needs."""

    n_states: int = eqx.field(static=True)
    n_actions: int = eqx.field(static=True)
    gamma: Float[Array, ""]

    def __init__(self, n_states: int, n_actions: int, gamma: Array) -> None:
        self.n_states, self.n_actions, self.gamma = n_states, n_actions, gamma

    def outcomes(self, state: Array, action: Array) -> Outcomes:
        return jnp.ones(1), state[None], jnp.zeros(1)


def profile_of(game: Game, policy: Sequence[Any], horizon: int | None = None) -> Profile:
    """Each player's policy as probabilities: by `[s, a]` or, if it is timed, `[t, s, a]`."""
    profile, n_states = [], game.observation_space[0].n
    for player, agent in enumerate(agents_of(game, policy)):
        count = game.n_actions[player]
        if type(agent) is RandomPolicy:
            profile.append(np.full((n_states, count), 1 / count, game.R.dtype))
            continue
        try:
            table: Any = as_table(_PlayerView(n_states, count, game.gamma), agent)
            if isinstance(table, TimedPolicy):
                if horizon is None or table.horizon < horizon:
                    raise ValueError(f"A TimedPolicy needs a horizon of at most {table.horizon}.")
                table = table.table[:horizon]
            profile.append(_probabilities(table, count).astype(game.R.dtype))
        except ValueError as error:
            raise ValueError(f"Player {player}: {error}") from None
    return tuple(profile)


def _probabilities(table: Any, count: int) -> Any:
    xp = array_module(table)
    table = xp.asarray(table)
    if table.dtype.kind == "f":
        return table
    if xp is np and (outside := table[(table < 0) | (table >= count)]).size:
        raise ValueError(f"The action {outside[0]} is outside 0 to {count - 1}.")
    return table[..., None] == xp.arange(count).reshape(*[1] * table.ndim, -1)
