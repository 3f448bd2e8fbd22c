"""Sums with a known worst-case rounding error."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .arrays import dot, unit_roundoff
from .reductions import totals

_MOST_UNROLLED = 32
# A long sum is folded this many times over in each pass.
_FOLDS = 16
_PRODUCT_BLOCK = 1024


def row_sum(term: Callable[..., Array], *tables: Array) -> Array:
    """`term(*tables).sum(-1)` for an elementwise `term`.

    A short row is added column by column, in pairs. XLA then fuses the whole sum into one pass,
    where a reduction would first write every term to memory.
    """
    *shape, width = tables[0].shape
    if width > _MOST_UNROLLED:
        return term(*tables).sum(-1)
    rows = [table.reshape(-1, width) for table in tables]
    return _in_pairs([term(*(table[:, k] for table in rows)) for k in range(width)]).reshape(shape)


def accurate_sum(terms: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """`terms.sum(axis)`, added in pairs, so that a term is rounded only `ceil(log2(n))` times.

    A matrix product or a reduction may add in turn, which in float32 loses 1% of a million terms.
    """
    terms = jnp.moveaxis(terms, axis, 0)
    while len(terms) > _FOLDS:
        terms = jnp.pad(terms, [(0, -len(terms) % _FOLDS)] + [(0, 0)] * (terms.ndim - 1))
        folds = terms.reshape(_FOLDS, len(terms) // _FOLDS, *terms.shape[1:])
        terms = _in_pairs(jnp.unstack(folds))
    return _in_pairs(jnp.unstack(terms)) if len(terms) else terms.sum(0)


def accurate_dot(a: Float[Array, "... n"], b: Float[Array, "... n"]) -> Float[Array, "..."]:
    """The `accurate_sum` of products along the last axis."""
    return accurate_sum(jnp.multiply(*jnp.broadcast_arrays(a, b)))


def summed_products(
    left: Float[Array, "*batch record n"], right: Float[Array, "*batch record m"]
) -> Float[Array, "*batch n m"]:
    """`left.mT @ right`. A matrix product adds in turn, so it is given a block at a time."""
    *batch, count, _ = left.shape
    size = min(count, _PRODUCT_BLOCK)
    padding = [(0, 0)] * len(batch) + [(0, -count % size), (0, 0)]
    left, right = (
        jnp.pad(each, padding).reshape(*batch, -(-count // size), size, each.shape[-1])
        for each in (left, right)
    )
    return accurate_sum(dot(left.mT, right), -3)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` as rounded, and exactly what the rounding lost (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def absorbed(total: PyTree, pending: PyTree) -> tuple[PyTree, PyTree]:
    """`total + pending`, and what rounding left out of it, to be added next time (Kahan).

    It takes half the operations of `two_sum`, and is exact where `total` is the larger.
    """
    new = jax.tree.map(jnp.add, total, pending)
    return new, jax.tree.map(lambda p, after, before: p - (after - before), pending, new, total)


def _in_pairs(terms: Sequence[Array]) -> Array:
    while len(terms) > 1:
        terms = [functools.reduce(jnp.add, terms[k : k + 2]) for k in range(0, len(terms), 2)]
    return terms[0]


def roundings(width: int) -> int:
    """The most roundings that one product suffers in a `row_sum` of this width."""
    return width if width > _MOST_UNROLLED else 1 + math.ceil(math.log2(width))


def miss_from_one(
    probs: Float[Array, "*rows k"], extra: Array | float = 0, *, tight: bool
) -> Float[Array, "*rows"]:
    """An upper bound on `|sum(probs) + extra - 1|` in exact arithmetic.

    The quick bound allows for the worst rounding of the sum, which may swamp the true miss.
    """
    width, u = probs.shape[-1], unit_roundoff(probs.dtype)
    if not tight:
        return abs(row_sum(lambda p: p, probs) + extra - 1) + roundings(width) * u

    def coarse(p: Array) -> Array:
        """The nearest multiple of `4 u`. Such numbers add up without rounding."""
        return jnp.round(p / (4 * u)) * (4 * u)

    if width > _MOST_UNROLLED:
        most, rest = totals(coarse(probs), probs - coarse(probs), axis=-1)
    else:
        most, rest = row_sum(coarse, probs), row_sum(lambda p: p - coarse(p), probs)
    return abs(most - 1 + extra + rest) + 2 * (width * u) ** 2
