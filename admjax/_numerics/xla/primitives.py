"""Operations with rules of their own for `vmap` and for derivatives.

JAX's public ways to give such rules fall short: a `custom_vmap` has no reverse derivative, and a
`scan` drops a `custom_jvp` before a second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .backend import backend_of

# In a smaller batch, a transposed copy costs more than it saves.
_LARGE_BATCH = 128


def primitive(
    name: str,
    function: Callable[..., Array],
    *,
    derivative: Callable[..., Array],
    batched: Callable[..., tuple[Array, int | None]],
    shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None,
) -> Callable[..., Array]:
    """`function(*arrays, **static_options)` as one operation, whose result has the first's dtype.

    Args:
        derivative: The result's change, from that of the first array, the result and the arrays.
            The other arrays do not affect the result's value.
        batched: The result and its batch axis, from the arrays and their batch axes.
        shape: The result's shape, from that of the first array, if it differs.
    """
    operation = Primitive(name)

    def result_type(first: Any, *_: Any, **options: Any) -> Any:
        return first.update(shape=shape(first.shape), weak_type=False) if shape else first

    def jvp(arrays: Sequence[Array], changes: Sequence[Any], **options: Any) -> tuple[Array, Any]:
        result = operation.bind(*arrays, **options)
        return result, derivative(changes[0], result, *arrays)

    operation.def_impl(function)
    operation.def_abstract_eval(result_type)
    mlir.register_lowering(operation, mlir.lower_fun(function, multiple_results=False))
    ad.primitive_jvps[operation] = jvp
    batching.primitive_batchers[operation] = batched
    return operation.bind


def _first(value: Array, *_: Any) -> Array:
    return value


def _refuse(*_: Any) -> Array:
    raise NotImplementedError(
        f"JAX {jax.__version__} cannot differentiate a reverse derivative of a solution found "
        "inside lax.scan, lax.map or batch. Use jax.vmap, jax.jacfwd twice, or JAX 0.12.2 or later."
    )


# Gives its first argument, and raises if it is differentiated in any.
refuse_derivative = primitive(
    "solution",
    _first,
    derivative=_refuse,
    batched=lambda arrays, axes: (refuse_derivative(*arrays), axes[0]),
)


def layer_product(inputs: Float[Array, " m"], weights: Float[Array, "m n"]) -> Float[Array, " n"]:
    """`inputs @ weights`, in a form whose gradient over a batch is fast.

    That gradient is `inputs.T @ slopes`. XLA's fast CPU kernels take no transposed left side, so
    the derivative works on a transposed copy.
    """
    if not backend_of().copies_transposes or 1 in weights.shape or inputs.dtype != weights.dtype:
        return inputs @ weights
    return _batch_friendly_product(inputs, weights)


_batch_friendly_product = jax.custom_jvp(lambda inputs, weights: inputs @ weights)
_batch_friendly_product.defjvps(
    lambda change, _, inputs, weights: change @ weights,
    lambda change, _, inputs, weights: _batch_last(inputs, weights) @ change,
)


def _lay_out(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int | None]:
    """A large batch that shares its weights is copied, with the batch last in memory."""
    inputs, (axis, weights_axis) = arrays[0], axes
    if axis is None or weights_axis is not None or inputs.shape[axis] < _LARGE_BATCH:
        return inputs, axis
    return lax.optimization_barrier(jnp.moveaxis(inputs, axis, 1)).T, 0


_batch_last = primitive("batch_last", _first, derivative=_first, batched=_lay_out)
