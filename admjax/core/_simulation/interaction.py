"""An agent, or a game's players, meeting a problem: the step that all loops share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.random.threefry import Words, threefry
from ..._numerics.xla.backend import backend_of
from .._interfaces.agent import Agent, Available, Spec, Transition, choose, declared_noise
from .._interfaces.noise import Key, draw, noise_size
from .._interfaces.players import Players
from .._interfaces.problem import Problem, require_one_agent, require_spaces, reward_shape
from .._interfaces.spaces import Discrete, Space, as_mask, per_player
from .._iteration.status import RUNNING, Status
from .._pytrees.carry import as_arrays, promoted
from .._pytrees.summaries import brief
from .dynamics import Dynamics, steps_until
from .failures import code_at_start, code_of_step

# Steps are numbered below 2**31, so these addresses in a random stream are free.
_SPLIT, _INIT, _FIRST_START = (np.uint32(2**32 - offset) for offset in (1, 2, 3))


class Draws(NamedTuple):
    """The noise for each call that a step, and a restart after it, may make."""

    reset: PyTree
    move: PyTree
    observe: PyTree
    observe_start: PyTree
    begin: PyTree
    update: PyTree
    act: PyTree


class Episode(NamedTuple):
    """Where an episode stands."""

    state: PyTree
    observation: PyTree
    time: Int[Array, ""]


class Position(NamedTuple):
    """Where a stream of steps stands. `status` holds the first step that went wrong, if any did."""

    episode: Episode
    memory: PyTree
    status: Status
    terminated: Bool[Array, ""]


def substreams(stream: Words, members: int | Int[Array, " n"]) -> Words:
    """An independent stream for each of these numbers, or for so many, along a first axis."""
    numbers = jnp.arange(members, dtype=jnp.uint32) if isinstance(members, int) else members
    return threefry(stream, (jnp.asarray(_SPLIT), numbers.astype(jnp.uint32)))


class Interaction:
    """Binds an agent to a problem while a loop is traced, choosing the fast path of each.

    Args:
        problem: A problem, or its `Dynamics` where they are prepared already.
        horizon: The time at which episodes end, if that is not the problem's horizon.
    """

    def __init__(self, problem: Problem | Dynamics, agent: Agent, horizon: Any = None) -> None:
        dynamics = problem if isinstance(problem, Dynamics) else Dynamics(problem).prepared()
        self.dynamics, self.problem, self.agent = dynamics, dynamics.problem, agent
        self.dtype, self.gamma, problem = dynamics.dtype, dynamics.gamma, dynamics.problem
        require_spaces(problem)
        if reward_shape(problem) and not isinstance(agent, Players):
            require_one_agent(problem)
        self.reward_shape = reward_shape(problem)
        self.horizon = problem.horizon if horizon is None else horizon
        self.spec = Spec(
            problem.action_space, problem.observation_space, self.gamma, problem.horizon
        )

    def init(self, stream: Words) -> PyTree:
        """The agent's first memory."""
        key = draw(Key(), stream, _INIT, self.dtype)
        return as_arrays(self.agent.init(key, self.spec), "memory")

    def noise(self, stream: Words, time: Any, memory: PyTree) -> Draws:
        """The noise at `time` in a stream."""
        return draw(self._declared_noise(memory), stream, time, self.dtype)

    def noise_at(self, stream: Words, times: Int[Array, " t"], memory: PyTree) -> Draws:
        """The noise of one stream at many times."""
        return jax.vmap(self.noise, (None, 0, None))(stream, times, memory)

    def block_noise(self, streams: Words, times: Int[Array, "t n"], memory: PyTree) -> Draws:
        """The noise of many streams at many times, with time as the first axis."""
        return jax.vmap(jax.vmap(self.noise, (0, 0, None)), (None, 0, None))(streams, times, memory)

    def block_steps(self, memory: PyTree, streams: int, steps: int | None) -> int:
        """How many steps of noise to draw at once, so that whole blocks just cover `steps`."""
        numbers = streams * noise_size(self._declared_noise(memory))
        # A block of about this many numbers stays in cache.
        longest = int(np.clip(8 * backend_of().block_size // numbers, *backend_of().block_steps))
        return longest if steps is None else math.ceil(steps / math.ceil(steps / longest))

    def first_episode(self, stream: Words, memory: PyTree) -> tuple[Episode, PyTree]:
        """Start a stream's first episode."""
        return self.restart(self.noise(stream, _FIRST_START, memory), memory)

    def restart(self, noise: Draws, memory: PyTree) -> tuple[Episode, PyTree]:
        """Start an episode."""
        return self.begin(noise, as_arrays(self.dynamics.reset(noise.reset), "state"), memory)

    def begin(self, noise: Draws, state: PyTree, memory: PyTree) -> tuple[Episode, PyTree]:
        """Start an episode in this state."""
        try:
            observation = self._observe(noise.observe_start, state, None)
        except (TypeError, ValueError, AttributeError) as error:
            error.add_note("At the start of an episode, observe is called with action=None.")
            raise
        memory = as_arrays(self.agent.begin(noise.begin, memory, observation))
        return Episode(state, observation, jnp.int32(0)), memory

    def step(
        self, noise: Draws, episode: Episode, memory: PyTree, cut: Bool[Array, ""]
    ) -> tuple[Episode, PyTree, Transition, Status]:
        """Act, move and update. `cut` says that a step cap ends the episode here."""
        problem, agent = self.problem, self.agent
        available = self.available(episode.state)
        action, memory = choose(agent, memory, episode.observation, available, noise.act)
        action = per_player(self._as_action, self.spec.action_space, action)
        left = steps_until(self.horizon, episode.time)
        state, reward, terminated = self.dynamics.step(episode.state, action, noise.move, left)
        observation = self._observe(noise.observe, state, action)
        transition = Transition(
            episode.observation,
            action,
            reward,
            observation,
            self.available(state),
            terminated,
            cut & ~terminated,
        )
        memory = as_arrays(agent._update_in_loop(noise.update, memory, transition))

        code = code_of_step(problem, agent, episode.state, action, available, reward)
        status = Status(code, {"observation": episode.observation, "action": action})
        return Episode(state, observation, episode.time + 1), memory, transition, status

    def start(self, stream: Words, memory: PyTree) -> Position:
        """The position before a stream's first step. It has failed if the problem is not valid."""
        first = self.position(stream, *self.first_episode(stream, memory))
        return first._replace(status=first.status._replace(code=code_at_start(self.problem)))

    def position(self, stream: Words, episode: Episode, memory: PyTree) -> Position:
        """A position to go on from, in the types that steps give it.

        A loop's types cannot change, yet `reset` may well return 0 for a real state.
        """
        first = episode, memory

        def trial(episode: Episode, memory: PyTree) -> tuple[Any, ...]:
            return self.step(self.noise(stream, 0, memory), episode, memory, jnp.bool_(False))

        *later, _, status = jax.eval_shape(trial, *first)
        shapes = (jax.tree.map(jnp.shape, (*at[:2], memory)) for at, memory in (first, later))
        for name, before, after in zip(("state", "observation", "memory"), *shapes, strict=True):
            if before != after:
                lost = name == "memory" and after is None
                raise ValueError(
                    f"The {name} must keep its structure and shapes, but a step changes "
                    f"{before} to {after}.{' update and act must return it.' if lost else ''}"
                )
        episode, memory = jax.tree.map(promoted, first, tuple(later))
        action = jax.tree.map(jnp.zeros_like, status.details["action"])
        status = Status(jnp.int32(RUNNING), {"observation": episode.observation, "action": action})
        terminal = jnp.asarray(self.problem.is_terminal(episode.state), bool)
        return Position(episode, memory, status, terminal)

    def available(self, state: PyTree) -> Available:
        """The mask of actions or, in a game, each player's."""
        return per_player(as_mask, self.spec.action_space, self.problem.available(state))

    def _declared_noise(self, memory: PyTree) -> Draws:
        # The agent's noise comes last, so two agents given one key meet the same problem noise.
        dynamics, act = self.dynamics, declared_noise(self.agent, memory)
        return Draws(dynamics.reset_noise, dynamics.noise, Key(), Key(), Key(), Key(), act)

    def _observe(self, key: PRNGKeyArray, state: PyTree, action: Any) -> PyTree:
        seen = self.problem.observe(key, state, action)
        return per_player(lambda _, own: as_arrays(own), self.spec.action_space, seen)

    def _as_action(self, space: Space, action: Any) -> Array:
        if isinstance(action, str | Mapping | None):
            hint = " Give the label's index." if isinstance(action, str) else ""
            raise TypeError(f"An action must be a number or an array, not {brief(action)}.{hint}")
        action = jnp.asarray(action)
        if action.shape != space.shape:
            raise ValueError(f"An action must have shape {space.shape}, not {action.shape}.")
        if not isinstance(space, Discrete):
            return action.astype(float_dtype(action, self.gamma))
        if jnp.issubdtype(action.dtype, jnp.inexact):
            raise ValueError(f"A discrete action must be an integer, not {action.dtype}.")
        return action.astype(jnp.int32)
