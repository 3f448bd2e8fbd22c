"""The arguments that name a player, or give a policy for each."""

from typing import Any

from ..core import Agent, RandomPolicy
from ..core._errors import as_count
from ..core._interfaces import agent_for, players_of
from ..models._game import FiniteGame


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
