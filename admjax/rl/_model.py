"""A finite MDP as far as experience has shown it, and the two ways to solve it on the way."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import dot, float_dtype, unit_roundoff
from .._numerics.gamma import standard_gamma
from .._numerics.slices import increment, read, write
from ..core import Spec, Transition
from ..core._kernel import LARGEST_REDUCTION
from ..core._summary import summary
from ..models._tabular import refuse_huge_dense
from ._schedules import Scalar
from ._tables import Index, Mask
from ._temporal import toward

Table = Float[Array, "s a"]
Values = Float[Array, " s"]
Dynamics = Float[Array, "s a s"]

# Discounted models are solved to this share of their largest value.
_ACCURACY = 1e-6
_MOST_DISCOUNTED_SWEEPS = 100_000


class LearnedModel(NamedTuple):
    """The counts of a model-based agent, which is `memory.model` (book, sections 16.1 and 16.4).

    Each method returns `(T, R)`. What a row of `T` lacks to 1 is the chance that the episode ends.
    The posterior starts from Dirichlet(1, ..., 1) over next states and Beta(1, 1) on each mean
    reward, which a reward `r` updates by `(r, 1 - r)`. For several runs, use `jax.vmap`.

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
        visits = jnp.maximum(self.visits, 1).astype(self.rewards.dtype)
        return self.counts / visits[..., None], self.rewards

    def posterior_mean(self) -> tuple[Dynamics, Table]:
        """The expected model, for rewards in [0, 1]."""
        visits = self.visits.astype(self.rewards.dtype)
        T = (self.counts + 1) / (visits + self.counts.shape[-1])[..., None]
        return T, (visits * self.rewards + 1) / (visits + 2)

    def sample(self, key: PRNGKeyArray) -> tuple[Dynamics, Table]:
        """A model drawn from the posterior, for rewards in [0, 1]."""
        visits, counts = (x.astype(self.rewards.dtype) for x in (self.visits, self.counts))
        ends = (self.visits - self.counts.sum(-1)).astype(visits.dtype)
        wins = visits * self.rewards
        parts = counts + 1, jnp.maximum(ends, 1), wins + 1, visits - wins + 1
        draws = standard_gamma(key, jnp.concatenate([part.ravel() for part in parts]))
        onward, (ended, won, lost) = (
            draws[: counts.size].reshape(counts.shape),
            draws[counts.size :].reshape(3, *visits.shape),
        )
        total = onward.sum(-1) + jnp.where(ends > 0, ended, 0)
        return onward / total[..., None], won / (won + lost)


def no_experience(shape: tuple[int, int], spec: Spec) -> LearnedModel:
    """The model before any step."""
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
    visits = increment(model.visits, *pair)
    share = 1 / read(visits, *pair).astype(model.rewards.dtype)
    rewards = write(model.rewards, pair, toward(read(model.rewards, *pair), step.reward, share))
    counts = increment(model.counts, *pair, step.next_observation, by=~step.terminated)
    model = LearnedModel(visits, counts, rewards, model.mask)
    return with_mask(model, step.next_observation, jnp.asarray(step.next_available))


def expect(T: Float[Array, "*rows s"], U: Values) -> Float[Array, "*rows"]:
    """`T @ U`. A small one is written out, so that the loop around it can compile whole."""
    if T.size > LARGEST_REDUCTION:
        return dot(T, U)
    return (T * U.reshape((1,) * (T.ndim - 1) + U.shape)).sum(-1)


def discounted_values(
    T: Dynamics, R: Table, mask: Bool[Array, "s a"], gamma: Scalar, U: Values
) -> Values:
    """Value iteration from `U`, until MacQueen's bounds meet; then their midpoint."""
    u = unit_roundoff(U.dtype)
    # An episode's end is one more state, whose value never changes.
    leaks = (mask & (T.sum(-1) < 1 - 4 * u * len(U))).any()

    def sweep(before: Values) -> tuple[Values, Array]:
        after = jnp.where(mask, R + gamma * expect(T, before), -jnp.inf).max(1)
        low, high = (after - before).min(), (after - before).max()
        low, high = (
            jnp.where(leaks, jnp.minimum(low, 0), low),
            jnp.where(leaks, jnp.maximum(high, 0), high),
        )
        met = high - low <= jnp.maximum(_ACCURACY * (1 - gamma), 8 * u) * abs(after).max()
        rest = jnp.where(met & ~leaks, gamma / (1 - gamma) * (low + high) / 2, 0)
        return after + rest, met

    return _until_met(sweep, U, _MOST_DISCOUNTED_SWEEPS)


def relative_values(
    lookahead: Callable[[Values], Table], U: Values, tol: ArrayLike, most_sweeps: int
) -> Values:
    """Relative value iteration from `U`, until the changes span less than `tol`. The least is 0."""

    def sweep(before: Values) -> tuple[Values, Array]:
        after = lookahead(before).max(1)
        floor = 8 * unit_roundoff(U.dtype) * abs(after).max()
        return after - after.min(), jnp.ptp(after - before) < jnp.maximum(tol, floor)

    return _until_met(sweep, U, most_sweeps)


def _until_met(sweep: Callable[[Values], tuple[Values, Array]], U: Values, most: int) -> Values:
    return lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < most),
        lambda carry: (*sweep(carry[0]), carry[2] + 1),
        (U, jnp.bool_(False), jnp.int32(0)),
    )[0]
