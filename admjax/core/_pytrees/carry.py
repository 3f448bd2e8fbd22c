"""Keeping fixed the types of what a loop carries."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

_Carry = TypeVar("_Carry")


def as_arrays(tree: PyTree, name: str = "value") -> PyTree:
    """Python and NumPy numbers as JAX arrays."""

    def convert(leaf: Any) -> Array:
        try:
            return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        except TypeError:
            raise TypeError(
                f"The {name} must be a pytree of numbers and arrays, but it holds {leaf!r}."
            ) from None

    return jax.tree.map(convert, tree)


def like(value: _Carry, model: _Carry) -> _Carry:
    """`value` in the types of `model`."""
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype else a.astype(b.dtype), value, model)


def promoted(first: Array, later: jax.ShapeDtypeStruct) -> Array:
    """A first value in a type that holds later ones too: `reset` may give 0 for a real state."""
    if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
        return first
    return first.astype(jnp.result_type(first, later.dtype))
