"""A finite MDP as far as experience has shown it, and the agents that keep one."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.random.gamma import standard_gamma
from ..._numerics.slices import read, write
from ...core import Spec, Transition
from ...core._errors import raise_if
from ...core._pytrees import summary
from ...models._mdp import refuse_huge_dense
from .._running import MOST_COUNTED, averaged_in, count_in
from .._schedules import Scalar
from .._tabular import Index, Mask, Table, TabularAgent, as_discount, discount
from .solving import Dynamics


class LearnedModel(NamedTuple):
    """The counts of a model-based agent, which is `memory.model` (book, sections 16.1 and 16.4).

    Each method returns `(T, R)`. What a row of `T` lacks to 1 is the chance that the episode ends.
    The posterior starts from Dirichlet(1, ..., 1) over next states and Beta(1, 1) on each mean
    reward, which a reward `r` updates by `(r, 1 - r)`. For several runs, use `jax.vmap`.

    The posterior holds only for rewards in [0, 1]. Asking for it with a mean outside is an error.

    Attributes:
        visits: How often each action was taken in each state.
        counts: How often it led on to each state. The rest of the visits ended the episode.
        rewards: The mean of its rewards; 0 if there were none.
        mask: Which actions each state offers; all of them until it has been seen.
    """

    visits: Int[Array, "s a"]
    counts: Int[Array, "s a s"]
    rewards: Table
    mask: Bool[Array, "s a"]

    __repr__ = summary

    def maximum_likelihood(self) -> tuple[Dynamics, Table]:
        """The ratios of the counts. An untried action has `T = 0` and `R = 0`."""
        return likeliest_model(self)[:2]

    def posterior_mean(self) -> tuple[Dynamics, Table]:
        """The expected model, for rewards in [0, 1]."""
        _require_unit_rewards(self.rewards)
        return mean_model(self)[:2]

    def sample(self, key: PRNGKeyArray) -> tuple[Dynamics, Table]:
        """A model drawn from the posterior, for rewards in [0, 1]."""
        _require_unit_rewards(self.rewards)
        return sampled_model(self, key)[:2]


# `T`, `R`, and the chance that the episode ends.
Tables = tuple[Dynamics, Table, Table]


def likeliest_model(model: LearnedModel) -> Tables:
    """The ratios of the counts. An untried action ends the episode."""
    visits = jnp.maximum(model.visits, 1).astype(model.rewards.dtype)
    ends = jnp.where(model.visits > 0, terminations(model), 1)
    return model.counts / visits[..., None], model.rewards, ends / visits


def mean_model(model: LearnedModel) -> Tables:
    """The mean of the posterior."""
    visits, counts = (x.astype(model.rewards.dtype) for x in (model.visits, model.counts))
    total = visits + counts.shape[-1]
    R = (visits * model.rewards + 1) / (visits + 2)
    return (counts + 1) / total[..., None], R, terminations(model) / total


def sampled_model(model: LearnedModel, key: PRNGKeyArray) -> Tables:
    """A draw from the posterior."""
    visits, counts = (x.astype(model.rewards.dtype) for x in (model.visits, model.counts))
    ends, wins, losses = terminations(model), visits * model.rewards, visits * (1 - model.rewards)
    parts = counts + 1, jnp.maximum(ends, 1), wins + 1, losses + 1
    draws = standard_gamma(key, jnp.concatenate([part.ravel() for part in parts]))
    onward = draws[: counts.size].reshape(counts.shape)
    ended, won, lost = draws[counts.size :].reshape(3, *visits.shape)
    ended = jnp.where(ends > 0, ended, 0)
    total = onward.sum(-1) + ended
    return onward / total[..., None], won / (won + lost), ended / total


def terminations(model: LearnedModel) -> Table:
    """How often each action ended the episode."""
    return (model.visits - model.counts.sum(-1)).astype(model.rewards.dtype)


def _require_unit_rewards(rewards: Table) -> None:
    def describe(rewards: np.ndarray) -> str:
        *_, state, action = at = np.unravel_index(abs(rewards - 0.5).argmax(), rewards.shape)
        return (
            f"The posterior assumes rewards in the range [0, 1], but action {action} in state "
            f"{state} paid {rewards[at]:g} on average. Rescale the problem's rewards, or use "
            "maximum_likelihood()."
        )

    raise_if(((rewards < 0) | (rewards > 1)).any(), describe, rewards)


def empty_model(shape: tuple[int, int], spec: Spec) -> LearnedModel:
    refuse_huge_dense(*shape)
    visits, counts = jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, shape[0]), jnp.int32)
    rewards = jnp.zeros(shape, float_dtype(spec.gamma))
    return LearnedModel(visits, counts, rewards, jnp.ones(shape, bool))


def with_mask(model: LearnedModel, state: Index, available: Mask) -> LearnedModel:
    """The model that knows what `state` offers. A terminal state may offer nothing."""
    return model._replace(mask=write(model.mask, (state,), available | ~available.any()))


def with_step(model: LearnedModel, step: Transition) -> LearnedModel:
    """The model that has counted one more step."""
    pair = step.observation, step.action
    visits, rewards = averaged_in(model.visits, model.rewards, pair, step.reward)
    # Once the visits have stopped counting, their outcomes must stop too.
    onward = ~step.terminated & (read(visits, *pair) < MOST_COUNTED)
    counts = count_in(model.counts, *pair, step.next_observation, by=onward)
    model = LearnedModel(visits, counts, rewards, model.mask)
    return with_mask(model, step.next_observation, jnp.asarray(step.next_available))


class ModelBased(TabularAgent):
    """An agent whose memory has a `LearnedModel`. Its posterior assumes rewards in [0, 1]."""

    def _table(self, memory: PyTree) -> Table:
        return memory.model.rewards

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike] | None:
        return 0.0, 1.0


class Discounted(ModelBased):
    """One that plans for the discounted return."""

    gamma: Scalar | None = eqx.field(default=None, converter=as_discount, kw_only=True)

    def _discount(self, spec: Spec) -> Scalar:
        gamma = discount(self.gamma, spec)
        name = type(self).__name__
        message = f"{name} needs a discount below 1, not {{}}. Give it one: {name}(gamma=0.95)."
        raise_if(~((gamma >= 0) & (gamma < 1)), message.format, gamma)
        return gamma
