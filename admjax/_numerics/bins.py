"""Sums by index that keep their digits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

# Fewer terms than these can be added in turn.
_FEW, _FEW_TO_SORT = 256, 4096


def sums_by_index(
    index: Int[Array | np.ndarray, " n"], terms: Float[Array, "n ..."], count: int
) -> Float[Array, "count ..."]:
    """The sum of the finite terms that have each index.

    A scatter adds in turn, which in float32 loses 1% of a million terms. So a second pass adds up
    the terms' distances from their bin's rough mean, whose partial sums stay small.
    """

    def scattered(terms: Array) -> Array:
        return jnp.zeros((count, *terms.shape[1:]), terms.dtype).at[index].add(terms)

    if len(terms) < _FEW:
        return scattered(terms)
    sizes = scattered(jnp.ones((len(terms),) + (1,) * (terms.ndim - 1), jnp.int32))
    sizes = sizes.astype(terms.dtype)
    means = lax.stop_gradient(scattered(terms)) / jnp.maximum(sizes, 1)
    return means * sizes + scattered(terms - means[index])


def paired_sums_by_index(
    index: Int[Array, " n"], terms: Float[Array, "n ..."], count: int
) -> Float[Array, "count ..."]:
    """The same by sorting and adding in pairs, for terms that decay in order or are infinite.

    The distances of such terms from their mean do not cancel as they go.
    """
    if len(terms) <= _FEW_TO_SORT:
        return jax.ops.segment_sum(terms, index, count)
    order = jnp.argsort(index)
    terms, index, places = terms[order], index[order], jnp.arange(len(terms))

    def add_earlier(level: Array, sums: Array) -> Array:
        earlier = places - (1 << level)
        same = (earlier >= 0) & (index[earlier] == index)
        return sums + jnp.where(jnp.expand_dims(same, range(1, sums.ndim)), sums[earlier], 0)

    sums = lax.fori_loop(0, (len(terms) - 1).bit_length(), add_earlier, terms)
    last = jnp.append(index[1:] != index[:-1], True)
    return jax.ops.segment_sum(sums, jnp.where(last, index, count), count)
