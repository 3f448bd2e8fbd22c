"""A linear map that the host computes, as an operation that JAX can transpose and batch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .callbacks import ask_host

# From a vector in float64, and whether to take the transpose. It must not call JAX.
HostMap = Callable[[np.ndarray, bool], np.ndarray]


def linear_on_host(
    function: HostMap, vector: Float[Array, " n"], transposed: bool = False
) -> Float[Array, " n"]:
    """`function(vector, transposed)`, or NaN if that raises `FloatingPointError`.

    Outside `jit` it is called directly, so a new function compiles nothing.
    """
    return _map.bind(vector, function=function, transposed=transposed)


@np.errstate(all="ignore")
def _each(function: HostMap, transposed: bool, vectors: Any) -> np.ndarray:
    given = np.asarray(vectors)
    results = np.full(given.shape, np.nan, given.dtype)
    for at in np.ndindex(given.shape[:-1]):
        with contextlib.suppress(FloatingPointError):
            results[at] = function(given[at].astype(float), transposed)
    return results


def _now(vectors: Any, *, function: HostMap, transposed: bool) -> Array:
    place = vectors.sharding if getattr(vectors, "committed", False) else None
    return jax.device_put(_each(function, transposed, vectors), place)


def _later(vectors: Array, *, function: HostMap, transposed: bool) -> Array:
    return ask_host(functools.partial(_each, function, transposed), vectors, vectors)


def _transpose(slopes: Any, _: Any, *, function: HostMap, transposed: bool) -> list[Any]:
    return [_map.bind(slopes, function=function, transposed=not transposed)]


def _batched(arrays: Any, axes: Any, **options: Any) -> tuple[Array, int]:
    return _map.bind(jnp.moveaxis(arrays[0], axes[0], 0), **options), 0


_map = Primitive("linear_on_host")
_map.def_impl(_now)
_map.def_abstract_eval(lambda vectors, **_: vectors)
mlir.register_lowering(_map, mlir.lower_fun(_later, multiple_results=False), cacheable=False)
ad.deflinear2(_map, _transpose)
batching.primitive_batchers[_map] = _batched
