"""Sums by group that keep their digits."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

# Up to this many terms may be added one after another.
_FEW_TERMS = 4096


def segment_sums(
    terms: Float[Array, "n ..."], groups: Int[Array, " n"], count: int
) -> Float[Array, "count ..."]:
    """The sum of each group's terms. Many are added in pairs, where a scatter would stall."""
    if len(terms) <= _FEW_TERMS:
        return jax.ops.segment_sum(terms, groups, count)
    order = jnp.argsort(groups)
    terms, groups, places = terms[order], groups[order], jnp.arange(len(terms))

    def add_earlier(level: Array, sums: Array) -> Array:
        earlier = places - (1 << level)
        same = (earlier >= 0) & (groups[earlier] == groups)
        return sums + jnp.where(jnp.expand_dims(same, range(1, sums.ndim)), sums[earlier], 0)

    sums = lax.fori_loop(0, (len(terms) - 1).bit_length(), add_earlier, terms)
    last = jnp.append(groups[1:] != groups[:-1], True)
    return jax.ops.segment_sum(sums, jnp.where(last, groups, count), count)
