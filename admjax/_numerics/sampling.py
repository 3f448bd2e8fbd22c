"""Sampling by the inverse distribution function. An outcome of probability 0 is never drawn."""

import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .arrays import take

_SHORT_ROW = 8


def thresholds(weights: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """Cumulative shares of each row: outcome `i` is drawn when `i` of them are at most `u`."""
    weights = lax.stop_gradient(weights)
    if weights.shape[-1] <= _SHORT_ROW:
        sums = jnp.stack(list(itertools.accumulate(jnp.unstack(weights, axis=-1))), -1)
    else:
        # A parallel prefix sum rounds each entry on its own, which could give a zero some width.
        sums = jnp.where(weights > 0, jnp.cumsum(weights, -1), 0)
        sums = lax.cummax(sums, weights.ndim - 1)
    total = sums[..., -1:]
    return jnp.where(sums >= total, 1, sums / total)


def pick(weights: Float[Array, " k"], u: Float[Array, ""]) -> Int[Array, ""]:
    """Draw an index in proportion to `weights`, from a uniform number."""
    weights = lax.stop_gradient(weights)
    if weights.shape[0] > _SHORT_ROW:
        return search(thresholds(weights), 0, weights.shape[0], u)
    *sums, total = itertools.accumulate(jnp.unstack(weights))
    return sum(((partial <= u * total).astype(jnp.int32) for partial in sums), jnp.int32(0))


def search(
    table: Float[Array, " n"],
    first: Int[Array, ""] | int,
    width: int,
    u: Float[Array, ""],
    count: Int[Array, ""] | None = None,
) -> Int[Array, ""]:
    """Bisect the `count` thresholds (default and at most `width`) that start at `table[first]`."""
    last = (width if count is None else count) - 1
    passed = jnp.int32(0)
    for level in reversed(range((width - 1).bit_length())):
        probe = passed + (2**level - 1)
        if count is not None or width & (width - 1):
            probe = jnp.minimum(probe, last)
        passed = jnp.where(take(table, first + probe) <= u, passed + 2**level, passed)
    return passed
