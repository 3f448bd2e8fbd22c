"""Types, precision and indexing."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PyTree

# For a function that gives NumPy arrays for NumPy arrays, and JAX's for JAX's.
AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is hidden behind `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def array_module(*trees: PyTree) -> ModuleType:
    """NumPy for concrete input, which then compiles nothing, and `jax.numpy` for traced."""
    return jnp if is_traced(*trees) else np


def float_dtype(*values: Any) -> np.dtype:
    """The floating type of the arrays among `values`, or JAX's default if there is none."""
    dtypes = [
        jax.dtypes.canonicalize_dtype(value.dtype)
        for value in values
        if hasattr(value, "dtype")
        and jnp.issubdtype(value.dtype, jnp.floating)
        and not getattr(value, "weak_type", False)
    ]
    return jnp.result_type(jnp.float32, *dtypes) if dtypes else jnp.result_type(float)


def to_device(value: Any, dtype: Any) -> Array:
    """An array of exactly `dtype`, never weakly typed, that stays concrete inside `jit`."""
    if is_traced(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    with jax.ensure_compile_time_eval():
        # The copy matters: the CPU backend may share memory that the caller goes on to edit.
        return jax.device_put(np.array(value, dtype))


def floats_as_arrays(tree: PyTree) -> PyTree:
    """Python floats as array leaves, so that a new one does not cause a new compilation."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, tree)


def unit_roundoff(dtype: Any) -> float:
    """The largest relative error of one rounding."""
    return float(jnp.finfo(dtype).eps) / 2


def take(table: Array, index: Int[Array, "..."]) -> Array:
    """`table[index]` for indices known to be in range, which skips the sign test."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def dot(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """A matrix product in full precision; GPUs default to TF32."""
    return jnp.matmul(a, b, precision="highest")


def largest(values: Float[Array, "..."], axis: int | None = None) -> Float[Array, "..."]:
    """`values.max(axis)`, where a NaN must not be lost.

    On a CPU, JAX 0.10 skips NaN in a float32 maximum of 32,768 numbers or more, counting all the
    members of a `vmap`.
    """
    return jnp.where(jnp.isnan(values).any(axis), jnp.nan, values.max(axis))


def stop_gradients(tree: PyTree) -> PyTree:
    """`stop_gradient` for a pytree whose leaves need not all be arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)
