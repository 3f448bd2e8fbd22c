"""Several reductions in one pass.

On a CPU, XLA writes the operand of a lone reduction to memory and then reduces it in several
scalar stages. A joint reduction is fused with what computes its operands, and vectorised.
It runs on one core, so it suits operands that are cheap to compute. None has a derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_Operation = Callable[[Array, Array], Array]


def extremes(*arrays: Array, axis: int | None = None) -> list[tuple[Array, Array]]:
    """The least and the greatest entry of each of several floating arrays of one shape."""
    parts = [(array, *way) for array in arrays for way in ((lax.min, np.inf), (lax.max, -np.inf))]
    found = _jointly(parts, axis)
    return list(zip(found[::2], found[1::2], strict=True))


def magnitude(array: Array) -> Array:
    """`abs(array).max()`."""
    [(low, high)] = extremes(array)
    return jnp.maximum(high, -low)


def magnitude_and_fault(array: Array) -> tuple[Array, Array]:
    """`abs(array).max()` with NaN as infinity, and the flat index of the first entry that is so."""
    sizes, last = jnp.where(jnp.isnan(array), jnp.inf, abs(array)), np.iinfo(np.int32).max
    places = jnp.arange(array.size, dtype=jnp.int32).reshape(array.shape)
    faults = jnp.where(jnp.isinf(sizes), places, last)
    return _jointly([(sizes, lax.max, 0), (faults, lax.min, last)], None)  # pyright: ignore[reportReturnType]


def spread(array: Array) -> Array:
    """`ptp(array)`."""
    [(low, high)] = extremes(array)
    return high - low


def midrange(array: Array) -> Array:
    """Half-way between the least entry and the greatest, without overflow."""
    [(low, high)] = extremes(array)
    return low / 2 + high / 2


def totals(*arrays: Array, axis: int | None = None) -> tuple[Array, ...]:
    """`array.sum(axis)` for each of several arrays of one shape, added in any order."""
    return _jointly([(array, lax.add, 0) for array in arrays], axis)


def _jointly(parts: Sequence[tuple[Array, _Operation, Any]], axis: int | None) -> tuple[Array, ...]:
    """Each part is an array, an operation and its identity."""
    arrays, operations, _ = zip(*parts, strict=True)
    return lax.reduce(
        lax.stop_gradient(arrays),
        tuple(np.array(identity, array.dtype) for array, _, identity in parts),
        lambda xs, ys: tuple(op(x, y) for op, x, y in zip(operations, xs, ys, strict=True)),
        range(arrays[0].ndim) if axis is None else (axis % arrays[0].ndim,),
    )
