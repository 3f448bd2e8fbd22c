"""Counts and running means that stay right over billions of steps."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._numerics.slices import read, write

MOST_COUNTED = 2**31 - 1
_GOLDEN = np.uint32(0x9E3779B9)


def counted(count: Int[Array, "..."], by: ArrayLike = 1) -> Int[Array, "..."]:
    """`count + by`, which stops at the largest int32 where it would wrap."""
    return count + jnp.minimum(jnp.asarray(by, count.dtype), MOST_COUNTED - count)


def count_in(table: Int[Array, "..."], *index: ArrayLike, by: ArrayLike = 1) -> Int[Array, "..."]:
    """The table with one entry `counted`."""
    return write(table, index, counted(read(table, *index), by))


def averaged_in(
    counts: Int[Array, "..."], means: Array, index: tuple[ArrayLike, ...], sample: Array
) -> tuple[Int[Array, "..."], Array]:
    """The tables of counts and of means, with one more sample at an index."""
    counts = count_in(counts, *index)
    count = read(counts, *index)
    mean, rate = read(means, *index), 1 / count.astype(means.dtype)
    return counts, write(means, index, moved(mean, (sample - mean) * rate, count))


def moved(estimate: Float[Array, "..."], change: Array, count: Int[Array, ""]) -> Array:
    """`estimate + change`, rounded so that it is right on average over successive counts.

    Rounding to the nearest would drop every change below half a last place, and a mean would stall.
    """
    kind, change = jnp.finfo(estimate.dtype), change.astype(estimate.dtype)
    bits = lax.bitcast_convert_type(abs(lax.stop_gradient(estimate)), f"int{kind.bits}")
    place = lax.bitcast_convert_type(bits >> kind.nmant << kind.nmant, kind.dtype) * kind.eps
    # Multiples of the golden ratio fill (-1/2, 1/2) evenly.
    dither = (count.astype(jnp.uint32) * _GOLDEN).astype(jnp.int32).astype(kind.dtype) * 2.0**-32
    slight = (change != 0) & (abs(change) < 1024 * place)
    return estimate + jnp.where(slight, change + dither * place, change)
