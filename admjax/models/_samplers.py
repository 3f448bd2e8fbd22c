"""Sampling from stored tables inside a loop, by bisecting thresholds worked out beforehand."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics import sampling
from .._numerics.arrays import take
from ..core._errors import ROW_TOLERANCE, is_distribution

if TYPE_CHECKING:
    from ._dense import DiscreteMDP
    from ._sparse import Overflow, SparseMDP
    from ._tabular import TabularMDP

# Draws the next state and the reward of row `state * n_actions + action`, from a uniform number.
# A row that is not valid pays NaN, which the loop reports.
RowSampler = Callable[[Int[Array, ""], Float[Array, ""]], tuple[Int[Array, ""], Float[Array, ""]]]


def dense_sampler(model: "DiscreteMDP") -> RowSampler:
    """A draw costs the log of the number of nonzeros in a row, not of the number of states."""
    thresholds, successors, width = sampling.compacted(model.T)
    rewards = _paid(model, is_distribution(model.T))
    if rewards.ndim == 3:
        rewards = jnp.take_along_axis(rewards, successors, -1)
    return _list_sampler(thresholds, successors, rewards, width)


def sparse_sampler(model: "SparseMDP") -> RowSampler:
    """With an overflow, one more outcome in each row stands for all of its part there."""
    probs, more, (*pairs, width) = model.probs, model.overflow, model.probs.shape
    spilled = (
        jnp.zeros(pairs, probs.dtype) if more is None else more.total(more.probs, tuple(pairs))
    )
    successors = jnp.clip(model.successors, 0, model.n_states - 1)
    valid = (abs(probs.sum(-1) + spilled - 1) <= ROW_TOLERANCE) & (probs.min(-1) >= 0)
    valid &= (successors == model.successors).all(-1)
    if more is None:
        return _list_sampler(sampling.thresholds(probs), successors, _paid(model, valid), width)

    rewards = _paid(model, valid & (more.total(1.0 * (more.probs < 0), valid.shape) == 0))
    table = sampling.thresholds(jnp.dstack([probs, spilled]))
    successors = jnp.dstack([successors, jnp.full(pairs, -1, jnp.int32)])
    if rewards.ndim == 3:
        rewards = jnp.dstack([rewards, 0 * rewards[..., 0]])
    sample_padded = _list_sampler(table, successors, rewards, width + 1)
    sample_overflow, shares = _overflow_sampler(more, valid.size), table[..., -2].ravel()

    def sample(row: Array, u: Array) -> tuple[Array, Array]:
        reached, reward = sample_padded(row, u)
        entry = sample_overflow(row, (u - shares[row]) / (1 - shares[row]))
        if more.rewards is not None:
            reward += jnp.where(reached < 0, more.rewards[entry], 0)
        return jnp.where(reached < 0, more.successors[entry], reached), reward

    return sample


def _paid(model: "TabularMDP", valid: Bool[Array, "s a"]) -> Array:
    """`rewards` as they are paid: 0 at terminal states, and NaN where a row is not valid."""
    outcomes = tuple(range(2, model.rewards.ndim))
    rewards = jnp.where(jnp.expand_dims(valid, outcomes), model.rewards, jnp.nan)
    return jnp.where(jnp.expand_dims(model.terminal, (1, *outcomes)), 0, rewards)


def _list_sampler(
    thresholds: Array, successors: Array, rewards: Array, width: Array | int
) -> RowSampler:
    """Samples lists `[s, a, k]` of which at most the first `width` entries can happen."""
    stride = sampling.padded_width(successors.shape[2])
    if successors.shape[0] * successors.shape[1] * stride >= 2**31:
        raise ValueError(f"A table of shape {successors.shape} is too large to sample from.")

    def flat(table: Array) -> Array:
        return jnp.pad(table, ((0, 0), (0, 0), (0, stride - table.shape[2])), "edge").ravel()

    by_outcome = rewards.ndim == 3
    thresholds, successors = flat(thresholds), flat(successors)
    rewards = flat(rewards) if by_outcome else rewards.ravel()

    def sample(row: Array, u: Array) -> tuple[Array, Array]:
        entry = sampling.search(thresholds, row * stride, width, u)
        return take(successors, entry), take(rewards, entry if by_outcome else row)

    return sample


def _overflow_sampler(more: "Overflow", n_rows: int) -> Callable[[Array, Array], Array]:
    """Draws an entry of the overflow, given a row that has some and a uniform number."""
    counts = jnp.bincount(more.rows, length=n_rows).astype(jnp.int32)
    ends, entries = jnp.cumsum(counts), jnp.arange(len(more.rows))

    def within_rows(combine: Callable[[Array, Array], Array], values: Array) -> Array:
        """A running sum or maximum that restarts at each row, by doubling strides."""

        def double(level: Array, values: Array) -> Array:
            earlier = entries - (1 << level)
            in_row = earlier >= (ends - counts)[more.rows]
            return jnp.where(in_row, combine(values, values[earlier]), values)

        return lax.fori_loop(0, (more.width - 1).bit_length(), double, values)

    probs = lax.stop_gradient(more.probs)
    sums = within_rows(jnp.maximum, jnp.where(probs > 0, within_rows(jnp.add, probs), 0))
    totals = sums[ends[more.rows] - 1]
    # Rescaling the uniform number may round it up to 1, so the last threshold lies beyond that.
    table = jnp.where(sums >= totals, jnp.inf, sums / totals)

    def sample(row: Array, u: Array) -> Array:
        first, last = ends[row] - counts[row], jnp.maximum(ends[row] - 1, 0)
        return jnp.minimum(sampling.search(table, first, more.width, u, last), last)

    return sample
