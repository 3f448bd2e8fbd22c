"""Model-based agents that seek the most reward per step, and so the least regret.

They ignore the discount. To them, the end of an episode is a move to the next one's start.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from .._numerics.control import run_if
from .._numerics.slices import read, write
from ..core import Agent, Spec, Transition
from ..core._interfaces import Key, choice_noise
from ..core._pytrees import stored_as, summary
from . import _model
from ._exploration import GreedyPolicy, greedy, masked
from ._model import LearnedModel, Tables
from ._running import count_in, counted
from ._schedules import Scalar
from ._solving import Dynamics, Table, Values, exact_relative_values, expect, relative_values
from ._tables import Index, Mask, TabularAgent, real_option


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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.Q.shape[-2:]

    @property
    def dtype(self) -> Any:
        return self.U.dtype

    def restarting(self, tables: Tables) -> tuple[Dynamics, Table]:
        """`T` and `R`, where an episode's end is spread like the starts so far."""
        T, R, ending = tables
        starts = jnp.where(self.starts.any(), self.starts, 1).astype(T.dtype)
        return T + ending[..., None] * (starts / starts.sum())[None, None], R

    def solved(self, dynamics: Callable[[Values], Dynamics], R: Table, tol: ArrayLike) -> "Memory":
        """With the relative values of a model, whose rows may depend on them."""
        U = relative_values(dynamics, R, self.model.mask, self.U, tol)
        return self._replace(U=U, Q=masked(R + expect(dynamics(U), U), self.model.mask))


class AverageReward(TabularAgent):
    """Counts steps and starts. Its `policy` has the best gain in the mean of its model."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        model = _model.no_experience(self._shape(spec), spec)
        U, Q, starts = model.rewards[:, 0], model.rewards, model.visits[:, 0]
        return Memory(model, U, Q, starts, starts > 0, jnp.bool_(True), self._own_memory(model))

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        return memory._replace(fresh=jnp.bool_(True))

    def policy(self, memory: Memory) -> Agent:
        T, R = memory.restarting(self._mean_model(memory.model))
        return GreedyPolicy(exact_relative_values(lambda _: T, R, memory.model.mask, memory.U)[1])

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, 1.0

    def _mean_model(self, model: LearnedModel) -> Tables:
        return _model.expected(model)

    def _learn(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        return memory._replace(
            model=_model.with_step(memory.model, step),
            starts=count_in(memory.starts, step.observation, by=memory.fresh),
            ends=write(memory.ends, (step.next_observation,), step.terminated),
            fresh=step.terminated | step.truncated,
        )

    @abc.abstractmethod
    def _own_memory(self, model: LearnedModel) -> PyTree:
        """The first `own`."""


class _Doubling(AverageReward):
    """Keeps a plan until it calls for a pair whose visits have doubled, to the limits in `own`."""

    def _own_memory(self, model: LearnedModel) -> Int[Array, "s a"]:
        return model.visits

    def noise(self, memory: PyTree) -> PyTree:
        return choice_noise(memory.shape[1]), Key()

    def _choose(
        self, memory: Memory, state: Index, available: Mask, noise: tuple[Array, PRNGKeyArray]
    ) -> tuple[Index, Memory]:
        (tie, key), model = noise, _model.with_mask(memory.model, state, available)
        memory = memory._replace(model=model)

        def replan(plan: tuple[Any, ...]) -> tuple[Any, ...]:
            time = model.visits.sum(dtype=memory.U.dtype) + 1
            new = self._planned(key, memory._replace(U=plan[0], Q=None, own=None), time)
            limits = counted(model.visits, jnp.maximum(model.visits, 1))
            return new.U, new.Q, limits, greedy(read(new.Q, state), available, tie)

        action = greedy(read(memory.Q, state), available, tie)
        due = read(model.visits, state, action) >= read(memory.own, state, action)
        U, Q, limits, action = run_if(due, replan, (memory.U, memory.Q, memory.own, action))
        return action, memory._replace(U=U, Q=Q, own=limits)

    @abc.abstractmethod
    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        """With new `U` and `Q`, at step `time` counting from 1."""


class PSRL(_Doubling):
    """Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013).

    It draws a model from the posterior of `memory.model`, and follows that model's gain-optimal
    policy until the visits of a pair have doubled. It assumes rewards in [0, 1].
    """

    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        T, R = memory.restarting(_model.drawn(memory.model, key))
        return memory.solved(lambda _: T, R, 1 / time)


class UCRL2(_Doubling):
    """Follows the best policy of the best plausible model (Jaksch, Ortner and Auer, 2010).

    After `n` visits by step `t`, a row of `T` is plausible within an L1 distance of
    `sqrt(14 S log(2 A t / delta) / n)`, and a reward within `sqrt(3.5 log(2 S A t / delta) / n)`.
    It plans again once the visits of a pair have doubled, and assumes rewards in [0, 1]. With
    probability `1 - delta`, its regret is at most `34 D S sqrt(A t log(t / delta))` on a problem of
    diameter `D`.

    Args:
        delta: The chance that the truth is ever implausible.
        scale: Multiplies both widths. Below 1 it learns much sooner, without the guarantee.
    """

    delta: Scalar = real_option("delta", 0.05, above=0, most=1)
    scale: Scalar = real_option("scale", 1.0, least=0)

    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        (n_states, n_actions), visits = memory.model.visits.shape, memory.model.visits
        T, R = memory.restarting(_model.likeliest(memory.model))

        def width(weight: float, events: int) -> Table:
            spread = jnp.sqrt(
                weight * jnp.log(2 * events * time / self.delta) / jnp.maximum(visits, 1)
            )
            return jnp.where(visits > 0, self.scale * spread, jnp.inf).astype(R.dtype)

        R = jnp.minimum(R + width(3.5, n_states * n_actions), 1)
        radius = width(14 * n_states, n_actions)
        # A terminal state stays untried for ever, and so would always look worth reaching.
        terminal = memory.ends & ~visits.any(1)

        def dynamics(U: Values) -> Dynamics:
            return best_rows(T, radius, jnp.where(terminal, -jnp.inf, U))

        return memory.solved(dynamics, R, 1 / jnp.sqrt(time))


def best_rows(T: Dynamics, radius: Table, U: Values) -> Dynamics:
    """The distribution with the largest `P @ U` within an L1 distance `radius` of each row of `T`.

    Half the radius moves from the worst states to the best.
    """
    # Ranking by comparison, unlike a sort, lets the loop compile whole.
    states = jnp.arange(len(U))
    below = (U[None] < U[:, None]) | ((U[None] == U[:, None]) & (states[None] < states[:, None]))
    ranks = below.sum(1)
    T, moved = T[..., (ranks[None] == states[:, None]).argmax(1)], jnp.minimum(radius / 2, 1)
    kept = jnp.clip(T.cumsum(-1) - moved[..., None], 0, T)
    return kept[..., ranks] + moved[..., None] * (ranks == len(U) - 1)[None, None]
