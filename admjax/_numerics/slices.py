"""Reading and writing one entry of a table in a way that leaves the table in place."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike


def read(table: Array, *index: ArrayLike) -> Array:
    """`table[index]`, as a slice."""
    rest = table.shape[len(index) :]
    starts = _starts(table, index)
    sizes = (1,) * len(index) + rest
    return lax.dynamic_slice(table, starts, sizes, allow_negative_indices=False).reshape(rest)


def item(array: Array | np.ndarray, index: ArrayLike, axis: int = 0) -> Array:
    """`array.take(index, axis)` for one index that is not negative, as a slice."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def write(table: Array, index: tuple[ArrayLike, ...], value: ArrayLike) -> Array:
    """`table.at[index].set(value)`, without the scatter that keeps a loop from compiling whole."""
    part = jnp.asarray(value, table.dtype).reshape((1,) * len(index) + table.shape[len(index) :])
    starts = _starts(table, index)
    return lax.dynamic_update_slice(table, part, starts, allow_negative_indices=False)


def increment(table: Array, *index: ArrayLike, by: ArrayLike = 1) -> Array:
    """`table.at[index].add(by)`."""
    return write(table, index, read(table, *index) + by)


def _starts(table: Array, index: tuple[ArrayLike, ...]) -> list[Array]:
    return [jnp.asarray(i, jnp.int32) for i in (*index, *(0,) * (table.ndim - len(index)))]
