"""Sampling from stored tables inside a loop, by bisecting thresholds worked out beforehand."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import take
from ..._numerics.random import sampling
from ...core._errors import ROW_TOLERANCE, is_distribution
from .overflow import Overflow

# Draws the next state and the reward of row `state * n_actions + action`, from a uniform number.
# A row that is not valid pays NaN, which the loop reports.
RowSampler = Callable[[Int[Array, ""], Float[Array, ""]], tuple[Int[Array, ""], Float[Array, ""]]]
# The rewards, given which rows are valid.
_Paid = Callable[[Bool[Array, "s a"]], Array]


def dense_sampler(T: Float[Array, "s a s"], paid: _Paid) -> RowSampler:
    """A draw costs the log of the number of nonzeros in a row, not of the number of states."""
    thresholds, successors, width = sampling.compacted(T)
    rewards = paid(is_distribution(T))
    if rewards.ndim == 3:
        rewards = jnp.take_along_axis(rewards, successors, -1)
    return _list_sampler(thresholds, successors, rewards, width)


def sparse_sampler(
    listed: Int[Array, "s a k"], probs: Float[Array, "s a k"], more: Overflow | None, paid: _Paid
) -> RowSampler:
    """With an overflow, one more outcome in each row stands for all of its part there."""
    *pairs, width = probs.shape
    successors = jnp.clip(listed, 0, len(probs) - 1)
    valid = (successors == listed).all(-1) & (probs.min(-1) >= 0)
    if more is None:
        valid &= abs(probs.sum(-1) - 1) <= ROW_TOLERANCE
        return _list_sampler(sampling.thresholds(probs), successors, paid(valid), width)

    rows = _WholeRows(more, valid.size, width + 1)
    weights = jnp.append(jnp.pad(probs, ((0, 0), (0, 0), (0, 1))), more.probs)
    valid &= abs(rows.totals(weights).reshape(pairs) - 1) <= ROW_TOLERANCE
    rewards = paid(valid & (more.total(1.0 * (more.probs < 0), valid.shape) == 0))
    successors = jnp.dstack([successors, jnp.full(pairs, -1, jnp.int32)])
    if rewards.ndim == 3:
        rewards = jnp.dstack([rewards, 0 * rewards[..., 0]])
    padded, spilled = rows.thresholds(weights)
    padded = padded.reshape(-1, *successors.shape[1:])
    sample_padded = _list_sampler(padded, successors, rewards, width + 1, ragged=True)

    def sample(row: Array, u: Array) -> tuple[Array, Array]:
        reached, reward = sample_padded(row, u)
        first, last = rows.firsts[row], rows.lasts[row]
        entry = jnp.minimum(sampling.search(spilled, first, more.width, u, last), last)
        if more.rewards is not None:
            reward += jnp.where(reached < 0, more.rewards[entry], 0)
        return jnp.where(reached < 0, more.successors[entry], reached), reward

    return sample


def _list_sampler(
    thresholds: Array, successors: Array, rewards: Array, width: Array | int, ragged: bool = False
) -> RowSampler:
    """Samples lists `[s, a, k]` of which at most the first `width` entries can happen.

    They are `ragged` if their thresholds were worked out for different counts.
    """
    stride = sampling.padded_width(successors.shape[2])
    if successors.shape[0] * successors.shape[1] * stride >= 2**30:
        raise ValueError(f"A table of shape {successors.shape} is too large to sample from.")

    def flat(table: Array) -> Array:
        return jnp.pad(table, ((0, 0), (0, 0), (0, stride - table.shape[2])), "edge").ravel()

    by_outcome = rewards.ndim == 3
    thresholds, successors = flat(thresholds), flat(successors)
    rewards = flat(rewards) if by_outcome else rewards.ravel()

    def sample(row: Array, u: Array) -> tuple[Array, Array]:
        last = (row + 1) * stride - 1 if ragged else None
        entry = sampling.search(thresholds, row * stride, width, u, last)
        return take(successors, entry), take(rewards, entry if by_outcome else row)

    return sample


class _WholeRows:
    """Sums along rows whose entries are listed as all the padded parts, and then the overflow."""

    def __init__(self, more: Overflow, n_rows: int, width: int) -> None:
        self.more, self.n_rows, self.width = more, n_rows, width
        self.counts = jnp.bincount(more.rows, length=n_rows).astype(jnp.int32)
        ends = jnp.cumsum(self.counts)
        self.firsts, self.lasts = ends - self.counts, jnp.maximum(ends - 1, 0)

    def thresholds(self, weights: Array) -> tuple[Array, Array]:
        """Those of the padded parts, whose last entries reach to the end, and of the overflow."""
        table = sampling.thresholds(
            weights,
            self._to_entries(self.counts + self.width),
            lambda values: jnp.append(*self._running(values)),
            lambda values: self._to_entries(self.totals(values)),
        )
        padded, spilled = jnp.split(table.reshape(2, -1), [self.n_rows * self.width], 1)
        padded = padded.reshape(2, self.n_rows, self.width)
        ends = jnp.where(self.counts[None] > 0, spilled[:, self.lasts], padded[..., -1])
        return padded.at[..., -1].set(ends), spilled.ravel()

    def totals(self, values: Array) -> Array:
        padded, spilled = self._running(values)
        return jnp.where(self.counts > 0, spilled[self.lasts], padded[:, -1])

    def _to_entries(self, by_row: Array) -> Array:
        return jnp.append(by_row.repeat(self.width), by_row[self.more.rows])

    def _running(self, values: Array) -> tuple[Array, Array]:
        padded, spilled = jnp.split(values, [self.n_rows * self.width])
        padded, rows = sampling.running_sums(padded.reshape(-1, self.width)), self.more.rows

        def double(level: Array, sums: Array) -> Array:
            earlier = jnp.arange(len(rows)) - (1 << level)
            return jnp.where(earlier >= self.firsts[rows], sums + sums[earlier], sums)

        # Doubling strides add in a tree, so a row of millions keeps its digits.
        spilled = lax.fori_loop(0, (self.more.width - 1).bit_length(), double, spilled)
        return padded, padded[rows, -1] + spilled
