"""Which observations are the same, for the searches that branch on them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from ...core import Box, Problem
from .._planner.state_index import as_words

# Up to this many rows, comparing all pairs is faster than sorting.
_FEW_ROWS = 256
# Fewer readings than this may be unique by chance.
_LEAST_UNIQUE = 8


def grouped(*labels: PyTree) -> Int[Array, " m"]:
    """For each row, the first that has all the same labels, bit for bit."""
    parts = jax.tree.leaves(labels)
    count = len(parts[0])
    words = jnp.hstack([as_words(part).reshape(count, -1) for part in parts]).T
    rows = jnp.arange(count, dtype=jnp.int32)
    if count <= _FEW_ROWS:
        same = (words[:, :, None] == words[:, None]).all(0)
        return jnp.where(same, rows[None], count).min(1)
    *words, order = lax.sort([*words, rows], num_keys=len(words) + 1)
    changes = jnp.stack([jnp.diff(word, prepend=word[:1]) != 0 for word in words]).any(0)
    return rows.at[order].set(order[lax.cummax(jnp.where(changes, rows, 0))])


def reads_reals(pomdp: Problem) -> bool:
    """Whether the observations are real numbers, which may yet take only a few values."""
    return isinstance(pomdp.observation_space, Box)


def never_recur(
    readings: PyTree,
    parents: Int[Array, " m"],
    counted: Bool[Array, " m"],
    single: Bool[Array, " m"] | bool = True,
) -> Bool[Array, ""]:
    """Whether most of some parent's `counted` readings are `single` and unlike all the others."""
    count = len(parents)

    def totals(flags: Array, groups: Array) -> Array:
        return jax.ops.segment_sum(flags.astype(jnp.int32), groups, count)

    alike, siblings = grouped(counted, readings), grouped(parents)
    unique = totals(counted & single & (totals(counted, alike)[alike] == 1), siblings)
    return ((unique >= _LEAST_UNIQUE) & (2 * unique > totals(counted, siblings))).any()
