"""Planning on the maximum likelihood model, and R-MAX (book, sections 16.1 to 16.3)."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ..._numerics.slices import read, write
from ...core import Spec, Transition, Uniform
from ...core._interfaces import choice_noise, from_key
from ...core._pytrees import stored_as, summary
from .._exploration import computed_once, epsilon_greedy, masked
from .._running import MOST_COUNTED
from .._schedules import Clock, Rate, Scalar, check_rates, rate_at
from .._tabular import Index, Mask, Table, choice_option, count_option, to_rate, to_real
from .base import (
    Discounted,
    LearnedModel,
    Tables,
    empty_model,
    likeliest_model,
    with_mask,
    with_step,
)
from .solving import Values, discounted_values, expect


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
        (T, R, ending), known = likeliest_model(part), part.visits >= self.trusted
        T, R = jnp.where(known[..., None], T, 0), jnp.where(known, R, self.untrusted)
        return T, R, jnp.where(known, ending, 1)

    def _lookahead(self, part: LearnedModel) -> Array:
        T, R, _ = self.tables(part)
        return masked(R + self.gamma * expect(T, self.U), part.mask)

    def backed_up(self, state: Index) -> "Estimate":
        return self._replace(U=write(self.U, (state,), self.row(state).max()))


class _CertaintyEquivalent(Discounted):
    """Plans as if its estimate of the model were the truth."""

    updates: Literal["full", "randomized", "prioritized"] = choice_option(
        "updates", "full", "randomized", "prioritized"
    )
    planning_steps: int = count_option("planning_steps", 10, least=0)
    epsilon: Rate = eqx.field(default=0.1, converter=to_rate("epsilon"), kw_only=True)

    def _first_memory(self, spec: Spec, trusted: ArrayLike, reward: ArrayLike) -> Estimate:
        """`reward` is what an untrusted pair is taken to pay for ever."""
        model, gamma = empty_model(self._shape(spec), spec), self._discount(spec)
        check_rates(epsilon=self.epsilon)
        untrusted = jnp.asarray(reward / (1 - gamma), gamma.dtype)
        U = jnp.full(len(model.visits), untrusted)
        trusted = jnp.asarray(trusted, jnp.int32)
        return Estimate(model, U, gamma, Clock.zero(), trusted, untrusted, jnp.zeros_like(U))

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), super().noise(memory)

    def _choose(
        self, memory: Estimate, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Estimate]:
        memory = memory._replace(model=with_mask(memory.model, state, available))
        tries = read(memory.model.visits, state)
        fits = tries.sum(dtype=memory.U.dtype) < 0.999 * 2**31
        epsilon = rate_at(self.epsilon, memory.clock, jnp.where(fits, tries.sum(), MOST_COUNTED))
        values = computed_once(memory.row(state), state)
        return epsilon_greedy(values, available, epsilon, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Estimate, step: Transition) -> Estimate:
        old, clock = memory.model, memory.clock.tick(step.terminated | step.truncated)
        memory = memory._replace(model=with_step(old, step), clock=clock)
        if self.updates == "full":
            return _full_update(memory, old, step)
        if self.updates == "randomized":
            return _randomized_update(key, memory, step.observation, self.planning_steps)
        return _prioritized_update(memory, step.observation, self.planning_steps)


def _full_update(memory: Estimate, old: LearnedModel, step: Transition) -> Estimate:
    # A pair that has only ever done the one thing leaves the model as it was.
    model, pair = memory.model, (step.observation, step.action)
    visits, arrivals = read(old.visits, *pair), read(old.counts, *pair, step.next_observation)
    alike = jnp.where(step.terminated, ~read(old.counts, *pair).any(), arrivals == visits)
    same = alike & (visits >= memory.trusted) & (read(old.rewards, *pair) == step.reward)
    U = discounted_values(*memory.tables(model), model.mask, memory.gamma, memory.U, same)
    return memory._replace(U=U)


def _randomized_update(key: PRNGKeyArray, memory: Estimate, first: Index, count: int) -> Estimate:
    u = from_key(choice_noise(len(memory.U), count), key, memory.U.dtype)
    states = jnp.append(first, jax.vmap(sampling.below, (None, 0))(len(memory.U), u))
    return lax.scan(lambda old, state: (old.backed_up(state), None), memory, states)[0]


def _prioritized_update(memory: Estimate, first: Index, count: int) -> Estimate:
    def back_up_most_urgent(old: Estimate) -> Estimate:
        state = old.priorities.argmax().astype(jnp.int32)
        new, model = old.backed_up(state), old.model
        arrivals = lax.dynamic_index_in_dim(model.counts, state, 2, keepdims=False)
        chances = arrivals / jnp.maximum(model.visits, 1).astype(old.U.dtype)
        change = abs(read(new.U, state) - read(old.U, state))
        waiting = write(old.priorities, (state,), 0)
        return new._replace(priorities=jnp.maximum(waiting, chances.max(1) * change))

    return lax.while_loop(
        lambda carry: (carry[1] <= count) & (carry[0].priorities.max() > 0),
        lambda carry: (back_up_most_urgent(carry[0]), carry[1] + 1),
        (memory._replace(priorities=write(memory.priorities, (first,), jnp.inf)), jnp.int32(0)),
    )[0]


class MaximumLikelihood(_CertaintyEquivalent):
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

    def _reward_range(self) -> None:
        return None


class RMax(_CertaintyEquivalent):
    """`MaximumLikelihood` that takes a pair to pay `max_reward` for ever until it is well tried.

    That optimism does the exploring (Brafman and Tennenholtz, 2002; book, section 16.3).

    Args:
        m: The visits after which a pair's counts are trusted.
        max_reward: The largest reward. A larger one is an error. The other arguments are
            `MaximumLikelihood`'s, with a default `epsilon` of 0.
    """

    m: Scalar = eqx.field(default=10, converter=to_real("m", least=1), kw_only=True)
    max_reward: Scalar = eqx.field(
        default=1.0, converter=to_real("max_reward", least=0), kw_only=True
    )
    epsilon: Rate = eqx.field(default=0.0, converter=to_rate("epsilon"), kw_only=True)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Estimate:
        return self._first_memory(spec, jnp.ceil(self.m), self.max_reward)

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return -jnp.inf, self.max_reward
