"""Posterior sampling, for the discounted return (book, section 16.6) and per step (PSRL)."""

from typing import Literal, NamedTuple

from jaxtyping import Array, PRNGKeyArray

from ..._numerics.slices import read
from ...core import Agent, Spec, Transition
from ...core._pytrees import stored_as, summary
from .._exploration import GreedyPolicy, greedy, masked
from .._schedules import Scalar
from .._tabular import Index, Mask, Table, choice_option
from .average_reward import Doubling, Memory
from .base import (
    Discounted,
    LearnedModel,
    empty_model,
    mean_model,
    sampled_model,
    with_mask,
    with_step,
)
from .solving import Values, discounted_values, expect


@stored_as("rl.Sample")
class Sample(NamedTuple):
    """The counts, the values `U` of the last model drawn, and the `Q` that the agent acts on."""

    model: LearnedModel
    U: Values
    Q: Table
    gamma: Scalar

    __repr__ = summary


class PosteriorSampling(Discounted):
    """Draws a model from the posterior and solves it at every step (book, section 16.6).

    It assumes rewards in [0, 1]. Its `policy` is the optimum of the posterior mean.

    Args:
        lookahead: The model on which it looks one step ahead to the drawn model's values:
            that `"sample"` itself, or the posterior `"mean"`, as in the book.
        gamma: The discount to plan with, below 1. By default, the problem's.
    """

    lookahead: Literal["sample", "mean"] = choice_option("lookahead", "sample", "mean")

    def init(self, key: PRNGKeyArray, spec: Spec) -> Sample:
        model = empty_model(self._shape(spec), spec)
        first = Sample(model, model.rewards[:, 0], model.rewards, self._discount(spec))
        return self._resampled(key, first)

    def policy(self, memory: Sample) -> Agent:
        (T, R, ending), mask = mean_model(memory.model), memory.model.mask
        U = discounted_values(T, R, ending, mask, memory.gamma, memory.U)
        return GreedyPolicy(R + memory.gamma * expect(T, U))

    def _choose(
        self, memory: Sample, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Sample]:
        memory = memory._replace(model=with_mask(memory.model, state, available))
        return greedy(read(memory.Q, state), available, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Sample, step: Transition) -> Sample:
        return self._resampled(key, memory._replace(model=with_step(memory.model, step)))

    def _resampled(self, key: PRNGKeyArray, memory: Sample) -> Sample:
        model, gamma = memory.model, memory.gamma
        T, R, ending = sampled_model(model, key)
        U = discounted_values(T, R, ending, model.mask, gamma, memory.U)
        if self.lookahead == "mean":
            T, R, _ = mean_model(model)
        return memory._replace(U=U, Q=masked(R + gamma * expect(T, U), model.mask))


class PSRL(Doubling):
    """Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013).

    It draws a model from the posterior of `memory.model`, and follows that model's gain-optimal
    policy until the visits of a pair have doubled. It assumes rewards in [0, 1].
    """

    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        T, R = memory.restarting(sampled_model(memory.model, key))
        return memory.solved(lambda _: T, R, 1 / time)
