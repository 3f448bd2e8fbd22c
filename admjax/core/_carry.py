"""Keeping the types of what a loop carries fixed."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

_Carry = TypeVar("_Carry")


def as_arrays(tree: PyTree) -> PyTree:
    """Python and NumPy numbers as JAX arrays."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), tree)


def like(value: _Carry, model: _Carry) -> _Carry:
    """`value` in the types of `model`."""
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype else a.astype(b.dtype), value, model)


def promoted(first: Array, later: jax.ShapeDtypeStruct) -> Array:
    """A first value in a type that holds later ones too: `reset` may give 0 for a real state."""
    if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
        return first
    return first.astype(jnp.result_type(first, later.dtype))
