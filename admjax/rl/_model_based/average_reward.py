"""Model-based agents that seek the most reward per step, and so the least regret.

They ignore the discount. To them, the end of an episode is a move to the next one's start.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from ..._numerics.control import run_if
from ..._numerics.slices import read, write
from ...core import Agent, Spec, Transition
from ...core._interfaces import Key
from ...core._pytrees import stored_as, summary
from .._exploration import GreedyPolicy, computed_once, greedy, masked
from .._running import count_in, counted
from .._schedules import Scalar
from .._tabular import Index, Mask, Table
from .base import LearnedModel, ModelBased, Tables, empty_model, mean_model, with_mask, with_step
from .solving import Dynamics, Values, exact_relative_values, expect, relative_values


@stored_as("rl.AverageMemory")
class Memory(NamedTuple):
    """What an average-reward agent knows.

    Attributes:
        U: The relative values of the model that it last solved.
        Q: The lookahead on them.
        starts: How many episodes began in each state.
        ends: Whether the last arrival in each state terminated the episode.
        fresh: Whether the next step is the first of an episode.
        own: What only this kind of agent keeps.
    """

    model: LearnedModel
    U: Values
    Q: Table
    starts: Int[Array, " s"]
    ends: Bool[Array, " s"]
    fresh: Bool[Array, ""]
    own: Any

    __repr__ = summary

    def restarting(self, tables: Tables) -> tuple[Dynamics, Table]:
        """`T` and `R`, where an episode's end is spread like the starts so far."""
        T, R, ending = tables
        starts = jnp.where(self.starts.any(), self.starts, 1).astype(T.dtype)
        return T + ending[..., None] * (starts / starts.sum())[None, None], R

    def solved(self, dynamics: Callable[[Values], Dynamics], R: Table, tol: ArrayLike) -> "Memory":
        """With the relative values of a model, whose rows may depend on them."""
        U = relative_values(dynamics, R, self.model.mask, self.U, tol)
        return self._replace(U=U, Q=masked(R + expect(dynamics(U), U), self.model.mask))


class AverageReward(ModelBased):
    """Counts steps and starts. Its `policy` has the best gain in the mean of its model."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        model = empty_model(self._shape(spec), spec)
        U, Q, starts = model.rewards[:, 0], model.rewards, model.visits[:, 0]
        return Memory(model, U, Q, starts, starts > 0, jnp.bool_(True), self._own_memory(model))

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        return memory._replace(fresh=jnp.bool_(True))

    def policy(self, memory: Memory) -> Agent:
        T, R = memory.restarting(self._mean_model(memory.model))
        return GreedyPolicy(exact_relative_values(lambda _: T, R, memory.model.mask, memory.U)[1])

    def _mean_model(self, model: LearnedModel) -> Tables:
        return mean_model(model)

    def _learn(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        return memory._replace(
            model=with_step(memory.model, step),
            starts=count_in(memory.starts, step.observation, by=memory.fresh),
            ends=write(memory.ends, (step.next_observation,), step.terminated),
            fresh=step.terminated | step.truncated,
        )

    @abc.abstractmethod
    def _own_memory(self, model: LearnedModel) -> PyTree:
        """The first `own`."""


class Doubling(AverageReward):
    """Keeps a plan until it calls for a pair whose visits have doubled, to the limits in `own`."""

    def _own_memory(self, model: LearnedModel) -> Int[Array, "s a"]:
        return model.visits

    def noise(self, memory: PyTree) -> PyTree:
        return super().noise(memory), Key()

    def _choose(
        self, memory: Memory, state: Index, available: Mask, noise: tuple[Array, PRNGKeyArray]
    ) -> tuple[Index, Memory]:
        (tie, key), model = noise, with_mask(memory.model, state, available)
        memory = memory._replace(model=model)

        def replan(plan: tuple[Any, ...]) -> tuple[Any, ...]:
            time = model.visits.sum(dtype=memory.U.dtype) + 1
            new = self._planned(key, memory._replace(U=plan[0], Q=None, own=None), time)
            limits = counted(model.visits, jnp.maximum(model.visits, 1))
            values = computed_once(read(new.Q, state), state)
            return new.U, new.Q, limits, greedy(values, available, tie)

        action = greedy(read(memory.Q, state), available, tie)
        due = read(model.visits, state, action) >= read(memory.own, state, action)
        U, Q, limits, action = run_if(due, replan, (memory.U, memory.Q, memory.own, action))
        return action, memory._replace(U=U, Q=Q, own=limits)

    @abc.abstractmethod
    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        """With new `U` and `Q`, at step `time` counting from 1."""
