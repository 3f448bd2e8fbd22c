"""Model-based agents that plan for the discounted return (book, chapter 16)."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.random import sampling
from .._numerics.slices import read, write
from ..core import Agent, Spec, Transition, Uniform
from ..core._errors import raise_if
from ..core._interfaces import choice_noise, from_key
from ..core._pytrees import stored_as, summary
from . import _model
from ._exploration import GreedyPolicy, epsilon_greedy, greedy, masked
from ._model import LearnedModel, Tables
from ._running import MOST_COUNTED
from ._schedules import Clock, Rate, Scalar, check_rates, rate_at
from ._solving import Table, Values, discounted_values, expect
from ._tables import (
    Index,
    Mask,
    TabularAgent,
    choice_option,
    count_option,
    discount,
    discount_option,
    rate_option,
    real_option,
)


class _Discounted(TabularAgent):
    gamma: Scalar | None = discount_option()

    def _discount(self, spec: Spec) -> Scalar:
        gamma = discount(self.gamma, spec)
        name = type(self).__name__
        message = f"{name} needs a discount below 1, not {{}}. Give it one: {name}(gamma=0.95)."
        raise_if(~((gamma >= 0) & (gamma < 1)), message.format, gamma)
        return gamma


@stored_as("rl.Estimate")
class Estimate(NamedTuple):
    """What a maximum-likelihood agent knows.

    Attributes:
        U: The model's values, as far as they have been updated.
        trusted: A pair with fewer visits than this is worth `untrusted`, whatever they showed.
        priorities: The queue of prioritized updates.
    """

    model: LearnedModel
    U: Values
    gamma: Scalar
    clock: Clock
    trusted: Int[Array, ""]
    untrusted: Scalar
    priorities: Values

    __repr__ = summary

    @property
    def shape(self) -> tuple[int, ...]:
        return self.model.visits.shape[-2:]

    @property
    def dtype(self) -> Any:
        return self.U.dtype

    @property
    def Q(self) -> Table:
        """One step of lookahead on `U`; minus infinity where an action is not available."""
        if self.gamma.ndim:
            return jax.vmap(lambda memory: memory.Q)(self)
        return self._lookahead(self.model)

    def row(self, state: Index) -> Float[Array, " a"]:
        """One row of `Q`."""
        return self._lookahead(LearnedModel(*(read(table, state) for table in self.model)))

    def tables(self, part: LearnedModel) -> Tables:
        """Those of the model or a row of it. An untrusted pair pays once and ends."""
        (T, R, ending), known = _model.likeliest(part), part.visits >= self.trusted
        T, R = jnp.where(known[..., None], T, 0), jnp.where(known, R, self.untrusted)
        return T, R, jnp.where(known, ending, 1)

    def _lookahead(self, part: LearnedModel) -> Array:
        T, R, _ = self.tables(part)
        return masked(R + self.gamma * expect(T, self.U), part.mask)

    def backed_up(self, state: Index) -> "Estimate":
        return self._replace(U=write(self.U, (state,), self.row(state).max()))


class _Estimating(_Discounted):
    updates: Literal["full", "randomized", "prioritized"] = choice_option(
        "updates", "full", "randomized", "prioritized"
    )
    planning_steps: int = count_option("planning_steps", 10, least=0)
    epsilon: Rate = rate_option("epsilon", 0.1)

    def _first_memory(self, spec: Spec, trusted: ArrayLike, reward: ArrayLike) -> Estimate:
        """`reward` is what an untrusted pair is taken to pay for ever."""
        model, gamma = _model.no_experience(self._shape(spec), spec), self._discount(spec)
        check_rates(epsilon=self.epsilon)
        untrusted = jnp.asarray(reward / (1 - gamma), gamma.dtype)
        U = jnp.full(len(model.visits), untrusted)
        return Estimate(
            model,
            U,
            gamma,
            Clock.zero(),
            jnp.asarray(trusted, jnp.int32),
            untrusted,
            jnp.zeros_like(U),
        )

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), choice_noise(memory.shape[1])

    def _choose(
        self, memory: Estimate, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Estimate]:
        memory = memory._replace(model=_model.with_mask(memory.model, state, available))
        tries = read(memory.model.visits, state)
        visits = jnp.where(tries.sum(dtype=memory.dtype) < 0.999 * 2**31, tries.sum(), MOST_COUNTED)
        epsilon = rate_at(self.epsilon, memory.clock, visits)
        return epsilon_greedy(memory.row(state), available, epsilon, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Estimate, step: Transition) -> Estimate:
        old, model = memory.model, _model.with_step(memory.model, step)
        memory = memory._replace(
            model=model, clock=memory.clock.tick(step.terminated | step.truncated)
        )
        if self.updates == "full":
            # A pair that has only ever done the one thing leaves the model as it was.
            pair = step.observation, step.action
            visits = read(old.visits, *pair)
            alike = jnp.where(
                step.terminated,
                ~read(old.counts, *pair).any(),
                read(old.counts, *pair, step.next_observation) == visits,
            )
            same = alike & (visits >= memory.trusted) & (read(old.rewards, *pair) == step.reward)
            U = discounted_values(*memory.tables(model), model.mask, memory.gamma, memory.U, same)
            return memory._replace(U=U)
        if self.updates == "randomized":
            u = from_key(choice_noise(len(memory.U), self.planning_steps), key, memory.U.dtype)
            others = jax.vmap(sampling.below, (None, 0))(len(memory.U), u)
            states = jnp.append(step.observation, others)
            return lax.scan(lambda old, state: (old.backed_up(state), None), memory, states)[0]
        urgent = memory._replace(priorities=write(memory.priorities, (step.observation,), jnp.inf))
        return lax.while_loop(
            lambda carry: (carry[1] <= self.planning_steps) & (carry[0].priorities.max() > 0),
            lambda carry: (_sweep_most_urgent(carry[0]), carry[1] + 1),
            (urgent, jnp.int32(0)),
        )[0]


def _sweep_most_urgent(old: Estimate) -> Estimate:
    state = old.priorities.argmax().astype(jnp.int32)
    new, model = old.backed_up(state), old.model
    arrivals = lax.dynamic_index_in_dim(model.counts, state, 2, keepdims=False)
    chances = arrivals / jnp.maximum(model.visits, 1).astype(old.U.dtype)
    change = abs(read(new.U, state) - read(old.U, state))
    waiting = write(old.priorities, (state,), 0)
    return new._replace(priorities=jnp.maximum(waiting, chances.max(1) * change))


class MaximumLikelihood(_Estimating):
    """Acts epsilon-greedily on the model that its counts make likeliest (book, sections 16.1-16.3).

    `memory.model` is a `LearnedModel`, and `memory.U` and `memory.Q` are its values.

    Args:
        updates: What follows each step. `"full"` solves the model. `"randomized"` backs up the
            state just left and some drawn uniformly. `"prioritized"` backs it up and then the
            predecessors with the largest `max_a T[s, a, s'] * abs(change in U[s'])`.
        planning_steps: How many further states the last two back up.
        epsilon: The chance of a uniform action: a number or a schedule.
        gamma: The discount to plan with, below 1. By default, the problem's.

    Example:
        >>> import jax, admjax as adm
        >>> drone, agent = adm.problems.delivery_drone(), adm.rl.MaximumLikelihood()
        >>> adm.learn(drone, agent, key=jax.random.key(0), steps=1000).memory.Q.argmax(-1).tolist()
        [[0, 1]]
    """

    def init(self, key: PRNGKeyArray, spec: Spec) -> Estimate:
        return self._first_memory(spec, 1, 0)


class RMax(_Estimating):
    """`MaximumLikelihood` that takes a pair to pay `max_reward` for ever until it is well tried.

    That optimism does the exploring (Brafman and Tennenholtz, 2002; book, section 16.3).

    Args:
        m: The visits after which a pair's counts are trusted.
        max_reward: The largest reward. A larger one is an error. The other arguments are
            `MaximumLikelihood`'s, with a default `epsilon` of 0.
    """

    m: Scalar = real_option("m", 10, least=1)
    max_reward: Scalar = real_option("max_reward", 1.0, least=0)
    epsilon: Rate = rate_option("epsilon", 0.0)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Estimate:
        return self._first_memory(spec, jnp.ceil(self.m), self.max_reward)

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return -jnp.inf, self.max_reward


@stored_as("rl.Sample")
class Sample(NamedTuple):
    """The counts, the values `U` of the last model drawn, and the `Q` that the agent acts on."""

    model: LearnedModel
    U: Values
    Q: Table
    gamma: Scalar

    __repr__ = summary

    @property
    def shape(self) -> tuple[int, ...]:
        return self.Q.shape[-2:]

    @property
    def dtype(self) -> Any:
        return self.U.dtype


class PosteriorSampling(_Discounted):
    """Draws a model from the posterior and solves it at every step (book, section 16.6).

    It assumes rewards in [0, 1]. Its `policy` is the optimum of the posterior mean.

    Args:
        lookahead: The model on which it looks one step ahead to the drawn model's values:
            that `"sample"` itself, or the posterior `"mean"`, as in the book.
        gamma: The discount to plan with, below 1. By default, the problem's.
    """

    lookahead: Literal["sample", "mean"] = choice_option("lookahead", "sample", "mean")

    def init(self, key: PRNGKeyArray, spec: Spec) -> Sample:
        model = _model.no_experience(self._shape(spec), spec)
        return self._resampled(
            key, Sample(model, model.rewards[:, 0], model.rewards, self._discount(spec))
        )

    def noise(self, memory: PyTree) -> PyTree:
        return choice_noise(memory.shape[1])

    def policy(self, memory: Sample) -> Agent:
        (T, R, ending), mask = _model.expected(memory.model), memory.model.mask
        U = discounted_values(T, R, ending, mask, memory.gamma, memory.U)
        return GreedyPolicy(R + memory.gamma * expect(T, U))

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, 1.0

    def _choose(
        self, memory: Sample, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Sample]:
        memory = memory._replace(model=_model.with_mask(memory.model, state, available))
        return greedy(read(memory.Q, state), available, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Sample, step: Transition) -> Sample:
        return self._resampled(key, memory._replace(model=_model.with_step(memory.model, step)))

    def _resampled(self, key: PRNGKeyArray, memory: Sample) -> Sample:
        model, gamma = memory.model, memory.gamma
        T, R, ending = _model.drawn(model, key)
        U = discounted_values(T, R, ending, model.mask, gamma, memory.U)
        if self.lookahead == "mean":
            T, R, _ = _model.expected(model)
        return memory._replace(U=U, Q=masked(R + gamma * expect(T, U), model.mask))
