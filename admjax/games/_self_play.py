"""Learning in a game: running it, and what the learners share."""

from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import is_traced
from .._numerics.random import sampling
from .._numerics.xla.batching import in_turn
from ..core import Agent, Discrete, Spec, TablePolicy, Transition, Uniform, learn
from ..core._interfaces import Available, Policy
from ..core._pytrees import stored_as
from ._evaluation import answer, checked_tol
from ._solution import TabularSolution
from ._tables import (
    Game,
    horizon_of,
    profile_of,
    tables_of,
)


def self_play(
    game: Game,
    agent: Policy,
    *,
    key: PRNGKeyArray,
    steps: int,
    episode_steps: int | None = None,
    tol: ArrayLike | None = None,
) -> TabularSolution:
    """Let the players learn together for one run, and measure the policies that they end with.

    Learning need not settle, which is no error: `.converged` tells whether the result is an
    equilibrium. For many runs, `vmap` over `key`.

    Args:
        agent: One agent, of which every player gets a copy, or a tuple with one per player.
        key, steps, episode_steps: As for `admjax.learn`.
        tol: As for `nash_equilibrium`.

    Example:
        >>> import jax, admjax as adm
        >>> game = adm.problems.rock_paper_scissors()
        >>> agent = adm.games.FictitiousPlay(game)
        >>> result = adm.games.self_play(game, agent, key=jax.random.key(0), steps=2000)
        >>> float(result.regret) < 0.02
        True
    """
    horizon, tol = horizon_of(game, None), checked_tol(tol)
    tables = tables_of(game, horizon)
    agents: Any = (agent,) * game.n_players if isinstance(agent, Agent) else agent

    def learned() -> Any:
        sizes: Any = {"steps": steps, "episode_steps": episode_steps, "checkpoints": 1}
        policy = learn(game, agents, key=key, **sizes).policy
        return jax.tree.map(lambda leaf: leaf[0] if hasattr(leaf, "ndim") else leaf, policy)

    bulky = isinstance(agents, tuple) and all(getattr(a, "_is_bulky", False) for a in agents)
    policy = in_turn(learned) if bulky and is_traced(game, agents, key) else learned()
    profile = profile_of(game, policy, horizon)
    return answer(tables, profile, tol, horizon=horizon, throw=True, iterations=steps)


@stored_as("games.Seated")
class _Seated(NamedTuple):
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

    def init(self, key: PRNGKeyArray, spec: Spec) -> _Seated:
        spaces = (spec.observation_space, *spec.action_spaces)
        sizes = tuple(space.n for space in spaces if isinstance(space, Discrete))
        if not spec.action_spaces or len(sizes) < len(spaces):
            raise ValueError(f"{type(self).__name__} needs a game with finite states and actions.")
        own = self._first(sizes, spec)
        return _Seated(tuple(own if i == spec.player else None for i in range(len(sizes) - 1)))

    def noise(self, memory: _Seated) -> PyTree:
        return Uniform()

    def choose(
        self, memory: _Seated, observation: Array, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], _Seated]:
        return sampling.pick(self._mixture(memory.own, memory.player, observation), noise), memory

    def update(self, key: PRNGKeyArray, memory: _Seated, transition: Transition) -> _Seated:
        own = self._updated(key, memory.own, memory.player, transition)
        return _Seated(tuple(None if seat is None else own for seat in memory.seats))

    def policy(self, memory: _Seated) -> Agent:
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
