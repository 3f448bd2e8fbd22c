"""Episodes in which an expert is asked what it would do in every state."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..core import Agent, Problem, Spec, Transition, Uniform
from ..core._errors import as_count
from ..core._interfaces import Available, Key, as_agent, require_one_agent
from ..core._iteration import Status
from ..core._simulation import Interaction, check_timed_policy
from ..policy_search._training import Episodes, Experience, Scalar, Score, episode_cap
from ._demonstrations import Examples


class ExpertQueries(eqx.Module):
    """Episodes in which the expert labels every state."""

    expert: Agent
    rounds: int = eqx.field(static=True)
    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __init__(
        self, problem: Problem, expert: Any, rounds: int, episodes: int, steps: int | None
    ) -> None:
        require_one_agent(problem, "Imitation")
        self.expert = as_agent(expert)
        self.rounds, self.episodes = as_count("iterations", rounds), as_count("episodes", episodes)
        self.steps = episode_cap(problem, steps)
        check_timed_policy(self.expert, self.steps)

    def gather(
        self, problem: Problem, learner: Agent, share: Scalar, key: PRNGKeyArray
    ) -> tuple[Examples, Score, Status]:
        key, label_key = jax.random.split(key)
        guided = _Guided(self.expert, learner, share)
        seen, score, status = Episodes(problem, key, self.episodes, self.steps).run(guided)
        label = functools.partial(self._labels, Interaction(problem, self.expert).spec)
        labels = jax.vmap(label)(seen, jax.random.split(label_key, self.episodes))
        examples = Examples(seen.observation, labels, seen.available, seen.taken)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), examples), score, status

    def _labels(self, spec: Spec, seen: Experience, key: PRNGKeyArray) -> Array:
        """The expert follows the episode from its start, as it may have a memory."""
        keys = jax.random.split(key, (self.steps + 1, 2))
        first = self.expert.begin(
            keys[0, 0], self.expert.init(keys[0, 1], spec), seen.observation[0]
        )
        offered_next = jax.tree.map(lambda mask: jnp.append(mask[1:], mask[-1:], 0), seen.available)

        def follow(memory: PyTree, inputs: Any) -> tuple[PyTree, Array]:
            step, offered, keys = inputs
            label, memory = self.expert.act(keys[0], memory, step.observation, step.available)
            moved = step.observation, step.action, step.reward, step.next_observation, offered
            transition = Transition(*moved, step.terminated, step.ended & ~step.terminated)
            label = jnp.asarray(label, step.action.dtype)
            return self.expert.update(keys[1], memory, transition), label

        return lax.scan(follow, first, (seen, offered_next, keys[1:]))[1]


class _Guided(Agent):
    """The expert's action with probability `share`, and else the learner's."""

    expert: Agent
    learner: Agent
    share: Scalar

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        return self.expert.init(key, spec), self.learner.init(key, spec)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        return self.expert.begin(key, memory[0], observation), memory[1]

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), Key(), Key()

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        advice, remembered = self.expert.act(noise[1], memory[0], observation, available)
        action, _ = self.learner.act(noise[2], memory[1], observation, available)
        advice = jnp.asarray(advice)
        if advice.shape != action.shape:
            raise ValueError(f"The expert's action has shape {advice.shape}, not {action.shape}.")
        if available is None:
            sound = jnp.isfinite(advice).all()
        else:
            sound = (available & (jnp.arange(len(available)) == advice)).any()
        # Bad advice is taken, so that the loop reports it.
        return jnp.where((noise[0] < self.share) | ~sound, advice, action), (remembered, memory[1])

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        return self.expert.update(key, memory[0], transition), memory[1]
