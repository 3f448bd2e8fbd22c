"""Sampling by the inverse distribution function. An outcome of probability 0 is never drawn."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .arrays import take
from .control import on_cpu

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
        return (thresholds(weights) <= u).sum(dtype=jnp.int32)
    *sums, total = itertools.accumulate(jnp.unstack(weights))
    return sum(((partial <= u * total).astype(jnp.int32) for partial in sums), jnp.int32(0))


def compacted(
    weights: Float[Array, "*rows k"],
) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"], Int[Array, ""] | int]:
    """Move each row's possible outcomes to its front, so that a search skips the others.

    Returns their thresholds, their old indices, and how many of each row to search.
    """
    possible, width = weights > 0, weights.shape[-1]
    counts = jnp.cumsum(possible, -1, jnp.int32)
    *rows, columns = jnp.indices(weights.shape, jnp.int32, sparse=True)
    at = *rows, jnp.where(possible, counts - 1, width)
    table = jnp.ones_like(weights).at[at].set(thresholds(weights), mode="drop")
    indices = jnp.zeros_like(counts).at[at].set(columns, mode="drop")
    return table, indices, jnp.maximum(counts[..., -1].max(), 1) if on_cpu() else width


def sampler(weights: Float[Array, " k"]) -> Callable[[Float[Array, ""]], Int[Array, ""]]:
    """`pick` for weights that serve many draws."""
    table, indices, count = compacted(weights)
    return lambda u: take(indices, search(table, 0, count, u, last=count - 1))


def search(
    table: Float[Array, " n"],
    first: Int[Array, ""] | int,
    width: Int[Array, ""] | int,
    u: Float[Array, ""],
    last: Int[Array, ""] | int | None = None,
) -> Int[Array, ""]:
    """The index of the first threshold above `u`, among at most `width` from `table[first]`.

    Without `last`, the index of the final one, the row must be padded to a power of two.
    """
    fixed = isinstance(width, int)
    levels = (width - 1).bit_length() if fixed else 32 - lax.clz(width - 1)
    u = lax.stop_gradient(u)

    def halve(done: Array, at: Array) -> Array:
        half = jnp.int32(1 << (levels - 1 - done))
        passed = take(table, at if last is None else jnp.minimum(at, last)) <= u
        return at + jnp.where(passed, (half + 1) // 2, -(half // 2))

    middle = jnp.asarray(first, jnp.int32) + ((1 << levels) - 1) // 2
    # On a CPU the loop keeps each read apart from the arithmetic, which XLA can then vectorise.
    return lax.fori_loop(0, levels, halve, middle, unroll=fixed and not on_cpu())


def padded_width(width: int) -> int:
    """The least power of two that holds `width` thresholds."""
    return 1 << (width - 1).bit_length()
