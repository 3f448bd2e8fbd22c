"""An agent, or a game's players, meeting a problem: the step that `rollout` and `learn` share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.random.threefry import Words, key_words, threefry
from .._interfaces import noise as _noise
from .._interfaces.agent import Agent, Available, Spec, Transition, choose, declared_noise
from .._interfaces.finite import FiniteProblem, settled_outcomes
from .._interfaces.noise import Key
from .._interfaces.players import Players, per_player
from .._interfaces.problem import Problem, as_step, horizon_reward, require_spaces, reward_shape
from .._interfaces.spaces import Discrete, Space, as_mask
from .._pytrees.carry import as_arrays, promoted
from .._pytrees.subclassing import overrides
from .._pytrees.summaries import brief
from .mishaps import Mishap, kind_at_start, kind_of_step

# Noise is drawn for a block of steps at once, of about this many numbers, to stay in cache.
_BLOCK_NUMBERS = 2**19
_BLOCK_STEPS = (4, 256)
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


def is_listable(problem: FiniteProblem, allowance: int = 0) -> bool:
    """Whether all its outcomes take no more room than its own arrays, or than `allowance`."""
    first = jnp.int32(0)
    width = len(jax.eval_shape(lambda: settled_outcomes(problem, first, first))[0])
    stored = sum(leaf.size for leaf in jax.tree.leaves(problem) if eqx.is_array(leaf))
    return problem.n_states * problem.n_actions * width <= max(stored, allowance)


class Interaction:
    """Binds an agent to a problem while a loop is traced, choosing the fast path of each."""

    def __init__(self, problem: Problem, agent: Agent) -> None:
        require_spaces(problem)
        self.problem, self.agent, self.reward_shape = problem, agent, reward_shape(problem)
        if self.reward_shape and not isinstance(agent, Players):
            raise TypeError(
                f"This method is for one agent, but {type(problem).__name__} is a game."
            )
        self.dtype = float_dtype(problem.gamma)
        self.gamma = jnp.asarray(problem.gamma, self.dtype)
        self.spec = Spec(
            problem.action_space, problem.observation_space, self.gamma, problem.horizon
        )

        if overrides(problem, Problem, "reset"):
            self.reset_noise, self.reset = Key(), problem.reset
        else:
            self.reset_noise, self.reset = problem._initial_noise(), problem._prepared_initial()
        if overrides(problem, Problem, "step"):
            self.move_noise = Key()
            self.move = lambda state, action, key: problem.step(key, state, action)
        else:
            self.move_noise, self.move = problem._transition_noise(), problem._prepared_transition()

    def streams(self, key: PRNGKeyArray, members: Int[Array, " n"]) -> Words:
        """An independent random stream for each episode or run, given by its number."""
        return threefry(key_words(key), (jnp.asarray(_SPLIT), members.astype(jnp.uint32)))

    def init(self, stream: Words) -> PyTree:
        """The agent's first memory."""
        key = _noise.draw(Key(), stream, _INIT, self.dtype)
        return as_arrays(self.agent.init(key, self.spec), "memory")

    def noise(self, stream: Words, time: Any, memory: PyTree) -> Draws:
        """The noise at `time` in a stream."""
        return _noise.draw(self._declared_noise(memory), stream, time, self.dtype)

    def block_noise(self, streams: Words, times: Int[Array, "t n"], memory: PyTree) -> Draws:
        """The noise of many streams at many times, with time as the first axis."""
        return jax.vmap(jax.vmap(self.noise, (0, 0, None)), (None, 0, None))(streams, times, memory)

    def block_steps(self, memory: PyTree, streams: int, steps: int | None) -> int:
        """How many steps of noise to draw at once, so that whole blocks just cover `steps`."""
        numbers = streams * _noise.noise_size(self._declared_noise(memory))
        longest = int(np.clip(_BLOCK_NUMBERS // numbers, *_BLOCK_STEPS))
        return longest if steps is None else math.ceil(steps / math.ceil(steps / longest))

    def first_episode(self, stream: Words, memory: PyTree) -> tuple[Episode, PyTree]:
        """Start a stream's first episode."""
        return self.restart(self.noise(stream, _FIRST_START, memory), memory)

    def restart(self, noise: Draws, memory: PyTree) -> tuple[Episode, PyTree]:
        """Start an episode."""
        state = as_arrays(self.reset(noise.reset), "state")
        try:
            observation = self._observe(noise.observe_start, state, None)
        except (TypeError, ValueError, AttributeError) as error:
            error.add_note("At the start of an episode, observe is called with action=None.")
            raise
        memory = as_arrays(self.agent.begin(noise.begin, memory, observation))
        return Episode(state, observation, jnp.int32(0)), memory

    def step(
        self, noise: Draws, episode: Episode, memory: PyTree, cut: Bool[Array, ""]
    ) -> tuple[Episode, PyTree, Transition, Mishap]:
        """Act, move and update. `cut` says that a step cap ends the episode here."""
        problem, agent = self.problem, self.agent
        available = self._available(episode.state)
        action, memory = choose(agent, memory, episode.observation, available, noise.act)
        action = per_player(self._as_action, self.spec.action_space, action)

        state, reward, terminated = as_step(self.move(episode.state, action, noise.move))
        state, reward = as_arrays(state), jnp.asarray(reward, self.dtype)
        terminated = jnp.asarray(terminated, bool)
        if reward.shape != self.reward_shape or terminated.shape:
            raise ValueError(
                f"step must return one reward{' per player' * len(self.reward_shape)} and one "
                f"termination flag, but their shapes are {reward.shape} and {terminated.shape}."
            )
        time = episode.time + 1
        if problem.horizon is not None:
            if overrides(problem, Problem, "final_reward"):
                expired = (time >= problem.horizon) & ~terminated
                reward += self.gamma * horizon_reward(problem, state, expired)
            terminated |= time >= problem.horizon
        observation = self._observe(noise.observe, state, action)
        transition = Transition(
            episode.observation,
            action,
            reward,
            observation,
            self._available(state),
            terminated,
            cut & ~terminated,
        )
        memory = as_arrays(agent._update_in_loop(noise.update, memory, transition))

        kind = kind_of_step(problem, agent, episode.state, action, available, reward)
        mishap = Mishap(kind, episode.observation, action)
        return Episode(state, observation, time), memory, transition, mishap

    def settle(self, stream: Words, memory: PyTree) -> tuple[Episode, PyTree, Mishap]:
        """The first episode, memory and an empty mishap, in the types that steps give them.

        A loop's types cannot change, yet `reset` may well return 0 for a real state.
        """
        first = self.first_episode(stream, memory)

        def trial(episode: Episode, memory: PyTree) -> tuple[Any, ...]:
            return self.step(self.noise(stream, 0, memory), episode, memory, jnp.bool_(False))

        *later, _, mishap = jax.eval_shape(trial, *first)
        parts = ((*episode[:2], memory) for episode, memory in (first, later))
        for name, before, after in zip(("state", "observation", "memory"), *parts, strict=True):
            if jax.tree.map(jnp.shape, before) != jax.tree.map(jnp.shape, after):
                hint = (
                    " update and act must return it." if name == "memory" and after is None else ""
                )
                raise ValueError(
                    f"The {name} must keep its structure and shapes, but a step changes "
                    f"{jax.tree.map(jnp.shape, before)} to {jax.tree.map(jnp.shape, after)}.{hint}"
                )
        episode, memory = jax.tree.map(promoted, first, tuple(later))
        mishap = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), mishap)
        return (
            episode,
            memory,
            Mishap(kind_at_start(self.problem), episode.observation, mishap.action),
        )

    def _declared_noise(self, memory: PyTree) -> Draws:
        # The agent's noise comes last, so two agents given one key meet the same problem noise.
        act = declared_noise(self.agent, memory)
        return Draws(self.reset_noise, self.move_noise, Key(), Key(), Key(), Key(), act)

    def _observe(self, key: PRNGKeyArray, state: PyTree, action: Any) -> PyTree:
        seen = self.problem.observe(key, state, action)
        return per_player(lambda _, own: as_arrays(own), self.spec.action_space, seen)

    def _available(self, state: PyTree) -> Available:
        return per_player(as_mask, self.spec.action_space, self.problem.available(state))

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
