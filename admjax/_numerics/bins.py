"""Sums by index that keep their digits."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

# Fewer terms than this can be added in turn.
_FEW = 256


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
