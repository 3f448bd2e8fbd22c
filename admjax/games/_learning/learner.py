"""What the agents that learn in a game share. Each sees everyone's actions."""

from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ...core import Agent, Discrete, Spec, TablePolicy, Transition, Uniform
from ...core._interfaces import Available
from ...core._pytrees import stored_as
from .._common.arguments import tables_of
from .._common.tables import Game, Tables


@stored_as("games.Seated")
class _PlayerMemory(NamedTuple):
    """A learner's tables, and its player: the position of the one entry that is not `None`.

    Putting the player in the structure keeps it known while a loop is traced.
    """

    seats: tuple[Any, ...]

    @property
    def player(self) -> int:
        return next(index for index, seat in enumerate(self.seats) if seat is not None)

    @property
    def own(self) -> Any:
        return self.seats[self.player]


class Learner(Agent):
    """Keeps tables for its own seat, and plays a mixture that depends on them and the state."""

    watches_players: ClassVar[bool] = True
    _runs_in_turn: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray, spec: Spec) -> _PlayerMemory:
        spaces = (spec.observation_space, *spec.action_spaces)
        sizes = tuple(space.n for space in spaces if isinstance(space, Discrete))
        if not spec.action_spaces or len(sizes) < len(spaces):
            raise ValueError(f"{type(self).__name__} needs a game with finite states and actions.")
        own = self._first(sizes, spec)
        players = range(len(spec.action_spaces))
        return _PlayerMemory(tuple(own if i == spec.player else None for i in players))

    def noise(self, memory: _PlayerMemory) -> PyTree:
        return Uniform()

    def choose(
        self, memory: _PlayerMemory, observation: Array, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], _PlayerMemory]:
        return sampling.pick(self._mixture(memory.own, memory.player, observation), noise), memory

    def update(
        self, key: PRNGKeyArray, memory: _PlayerMemory, transition: Transition
    ) -> _PlayerMemory:
        own = self._updated(key, memory.own, memory.player, transition)
        return _PlayerMemory(tuple(None if seat is None else own for seat in memory.seats))

    def policy(self, memory: _PlayerMemory) -> Agent:
        weights = self._learned(memory.own, memory.player)
        return TablePolicy(weights / weights.sum(-1, keepdims=True))

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> Any:
        """The tables before any play, given the numbers of states and of each player's actions."""
        raise NotImplementedError

    def _mixture(self, own: Any, player: int, state: Array) -> Float[Array, " a"]:
        """Weights for the next action."""
        raise NotImplementedError

    def _updated(self, key: PRNGKeyArray, own: Any, player: int, transition: Transition) -> Any:
        raise NotImplementedError

    def _learned(self, own: Any, player: int) -> Float[Array, "s a"]:
        """Weights for the frozen policy."""
        raise NotImplementedError


def own_tables(game: Game, sizes: tuple[int, ...]) -> Tables:
    """The agent's own model, which must be of the same size as the game that it plays."""
    tables = tables_of(game, horizon=1)
    if (len(tables.R), *tables.n_actions) != sizes:
        raise ValueError(
            f"The agent holds {game!r}, but plays a game of {sizes[0]} states "
            f"and {sizes[1:]} actions."
        )
    return tables


def deviations(table: Array, joint: tuple[Array, ...], player: int) -> Float[Array, " a"]:
    """The entries for each of the player's actions, with the others' held fixed."""
    return table[*joint[:player], :, *joint[player + 1 :]]


def inverse_sqrt(count: Int[Array, ""], like: Array) -> Float[Array, ""]:
    return jax.lax.rsqrt(count.astype(like.dtype))


def with_exploration(mixture: Float[Array, " a"], chance: Array) -> Float[Array, " a"]:
    return ((1 - chance) * mixture + chance / len(mixture)).astype(mixture.dtype)
