"""Second moments of many records."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .arrays import dot
from .summation import accurate_sum

_BLOCK = 1024


def summed_products(
    left: Float[Array, "*batch record n"], right: Float[Array, "*batch record m"]
) -> Float[Array, "*batch n m"]:
    """`left.mT @ right`. A matrix product adds in turn, so it is given a block at a time."""
    *batch, count, _ = left.shape
    size = min(count, _BLOCK)
    padding = [(0, 0)] * len(batch) + [(0, -count % size), (0, 0)]
    left, right = (
        jnp.pad(each, padding).reshape(*batch, -(-count // size), size, each.shape[-1])
        for each in (left, right)
    )
    return accurate_sum(dot(left.mT, right), -3)
