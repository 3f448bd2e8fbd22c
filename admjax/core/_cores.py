"""Compiling a computation over many independent members, and sharing it among cores or devices.

XLA spreads single large operations over threads, but not a loop of small ones. A share of the
members on each core is up to that many times faster.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from .._numerics.arrays import is_traced
from .._numerics.control import on_cpu
from .._numerics.programs import jit
from ._failures import failing_together, raise_held, with_errors_held
from ._mesh import joined, on_each_device


class _Static(NamedTuple):
    """The hashable part of a call: the function, and all of its arguments that are not arrays."""

    function: Callable[..., PyTree]
    leaves: tuple[Any, ...]
    structure: Any
    mesh: Mesh | None


def for_members(
    function: Callable[..., PyTree],
    size: int,
    *arguments: PyTree,
    shares: int,
    compiler: Any = None,
    mesh: Mesh | None = None,
) -> PyTree:
    """`function(arange(size), *arguments)`, compiled. Every result has the member as first axis.

    Args:
        shares: The most threads worth using. Only a call on the CPU, outside any JAX
            transformation, uses more than one.
        compiler: From `new_compiler`, to keep the compilation out of the lasting cache.
        mesh: From `on_mesh`: devices to share the members among, in place of threads.
    """
    arrays, static = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(static)
    mesh = mesh if size else None
    static = _Static(function, tuple(leaves), structure, mesh)
    call = compiler or _jitted
    if mesh is not None:
        return _on_devices(functools.partial(call, static), size, arrays, mesh)

    shares = min(shares, size, _cores()) if on_cpu() else 1
    if shares > 1 and not is_traced(arrays, jax.device_put(0)):
        members = _filling(shares, size).reshape(shares, -1)
        traced = call.trace(static, members[0], arrays)
        # Traced values that a function closes over show up as further inputs.
        if len(traced.jaxpr.in_avals) == 1 + len(jax.tree.leaves(arrays)):
            return _joined(_on_threads(traced.lower().compile(), members, arrays), size)
    return call(static, np.arange(size, dtype=np.int32), arrays)


def _call(static: _Static, members: Int[Array, " n"], arrays: PyTree) -> PyTree:
    rest = jax.tree.unflatten(static.structure, static.leaves)
    arguments = eqx.combine(arrays, rest)
    if static.mesh is None:
        return static.function(members, *arguments)

    def share(arguments: PyTree, members: Int[Array, " n"]) -> PyTree:
        return with_errors_held(lambda own: static.function(own, *arguments), members)

    return on_each_device(share, static.mesh, arguments, members)


def _filling(shares: int, size: int) -> np.ndarray:
    """The members, with the last repeated to fill equal shares, which need one compilation."""
    return np.minimum(np.arange(size + -size % shares, dtype=np.int32), size - 1)


def new_compiler() -> Any:
    """A `jit` with a cache of its own, which goes when it does."""
    return jit(functools.partial(_call), static_argnums=0)


_jitted = new_compiler()


def _on_devices(call: Callable[..., PyTree], size: int, arrays: PyTree, mesh: Mesh) -> PyTree:
    # The user's own callbacks may raise too, so all devices finish before any waits for another.
    with failing_together(None if is_traced(jax.device_put(0)) else mesh):
        parts, messages = jax.block_until_ready(call(_filling(mesh.size, size), arrays))
    raise_held(joined(messages, mesh.size, mesh), mesh)
    return joined(parts, size, mesh)


def _on_threads(
    compiled: Callable[..., PyTree], shares: np.ndarray, arrays: PyTree
) -> list[PyTree]:
    arrays, wide = jax.device_put(arrays), jnp.result_type(float) == jnp.float64

    def run(members: np.ndarray) -> PyTree:
        with jax.enable_x64(wide):  # The setting is per thread.
            return jax.block_until_ready(compiled(members, arrays))

    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(run, shares))


@functools.partial(jit, static_argnums=1)
def _joined(parts: list[PyTree], size: int) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:size], *parts)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
