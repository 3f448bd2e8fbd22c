"""Many players as one agent, so that the loop for one agent runs games too."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..._numerics.arrays import array_module
from .._pytrees.stored import stored_as
from .agent import Agent, Spec, Transition, choose, declared_noise
from .noise import Key, from_key
from .policies import Policy, as_agent
from .problem import Problem
from .spaces import Discrete, Space


@stored_as("core.Players")
class Players(Agent):
    """One agent for each player. It takes and gives tuples, and hands each agent its own part."""

    agents: tuple[Agent, ...]

    @property
    def _runs_in_turn(self) -> bool:
        return any(agent._runs_in_turn for agent in self.agents)

    def init(self, key: PRNGKeyArray, spec: Any) -> PyTree:
        spaces = spec.action_space
        players = zip(self.agents, self._keys(key), spaces, spec.observation_space, strict=True)
        return tuple(
            agent.init(key, Spec(acts, sees, spec.gamma, spec.horizon, player, spaces))
            for player, (agent, key, acts, sees) in enumerate(players)
        )

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        players = zip(self.agents, self._keys(key), memory, observation, strict=True)
        return tuple(agent.begin(*own) for agent, *own in players)

    def noise(self, memory: PyTree) -> PyTree:
        return tuple(map(declared_noise, self.agents, memory))

    def choose(
        self, memory: PyTree, observation: PyTree, available: Any, noise: PyTree
    ) -> tuple[Any, PyTree]:
        players = zip(self.agents, memory, observation, available, noise, strict=True)
        actions, memories = zip(*(choose(*own) for own in players), strict=True)
        return actions, memories

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        def one(player: int, agent: Agent, key: PRNGKeyArray, memory: PyTree) -> PyTree:
            own = Transition(*(part[player] for part in transition[:5]), *transition[5:])  # pyright: ignore
            if agent.watches_players:
                own = own._replace(action=transition.action, reward=transition.reward)
            return agent._update_in_loop(key, memory, own)

        players = zip(self.agents, self._keys(key), memory, strict=True)
        return tuple(one(player, *own) for player, own in enumerate(players))

    def policy(self, memory: PyTree) -> Any:
        return tuple(agent.policy(own) for agent, own in zip(self.agents, memory, strict=True))

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike] | None:
        ranges = [agent._reward_range() for agent in self.agents]
        if all(assumed is None for assumed in ranges):
            return None
        low, high = jnp.array([assumed or (-math.inf, math.inf) for assumed in ranges]).T
        return low, high

    def _keys(self, key: PRNGKeyArray) -> tuple[PRNGKeyArray, ...]:
        return from_key((Key(),) * len(self.agents), key)


def agent_for(problem: Problem, policy: Policy) -> Agent:
    """The agent that `policy` stands for: in a game, all the players."""
    if not isinstance(problem.action_space, tuple):
        return as_agent(policy)
    seen, count = problem.observation_space, len(problem.action_space)
    if not isinstance(seen, tuple) or len(seen) != count:
        raise ValueError(f"observation_space must be a tuple of {count} spaces, one per player.")
    policies = policy.agents if isinstance(policy, Players) else policy
    if not isinstance(policies, tuple | list) or len(policies) != count:
        found = len(policies) if isinstance(policies, tuple | list) else type(policies).__name__
        raise ValueError(
            f"The game needs a tuple of {count} policies, one per player, not {found}."
        )
    return Players(tuple(map(_as_player, policies, seen)))


def players_of(agent: Agent) -> tuple[Agent, ...]:
    """The agents behind `agent`: itself, unless it is `Players`."""
    return agent.agents if isinstance(agent, Players) else (agent,)


def _as_player(policy: Any, seen: Space) -> Agent:
    """A player with nothing to observe may give its one row bare: an action or probabilities."""
    blind = isinstance(seen, Discrete) and seen.n == 1
    if blind and not (isinstance(policy, Agent) or callable(policy)):
        table: Array | np.ndarray = array_module(policy).asarray(policy)
        if table.ndim == 0 or (table.ndim == 1 and (len(table) > 1 or table.dtype.kind == "f")):
            policy = table[None]
    return as_agent(policy)
