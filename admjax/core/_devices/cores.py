"""Compiling a computation over many independent members, and sharing it among cores or devices.

XLA spreads single large operations over threads, but not a loop of small ones. A share of the
members on each core is up to that many times faster.
"""

import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from ..._numerics.xla.backend import backend_of, beside, for_batch
from ..._numerics.xla.mesh import joined, on_each_device
from ..._numerics.xla.programs import Program, jit
from ..._numerics.xla.tracing import is_outermost, under_jit
from .failures import failing_together, raise_held, with_errors_held


def for_members(
    function: Callable[..., PyTree],
    size: int,
    *arguments: PyTree,
    shares: int,
    mesh: Mesh | None = None,
) -> PyTree:
    """`function(arange(size), *arguments)`, compiled. Every result has the member as first axis.

    Args:
        shares: The most threads worth using. Only a call on the CPU, outside any JAX
            transformation, uses more than one.
        mesh: From `on_mesh`: devices to share the members among, in place of threads.
    """
    if mesh is not None and size:
        return _on_devices(function, size, arguments, mesh)
    shares = min(shares, size, usable_cores())
    if shares > 1 and backend_of(arguments).members_in_turn and is_outermost():
        members = _filling(shares, size).reshape(shares, -1)
        with beside(arguments):
            return _joined(_compiled.on_threads(list(members), function, arguments, None), size)
    return _compiled(np.arange(size, dtype=np.int32), function, arguments, None)


def _call(
    members: Int[Array, " n"], function: Callable[..., PyTree], arguments: PyTree, mesh: Mesh | None
) -> PyTree:
    if mesh is None:
        with for_batch(len(members)):
            return function(members, *arguments)

    def share(arguments: PyTree, members: Int[Array, " n"]) -> PyTree:
        return with_errors_held(lambda own: function(own, *arguments), members)

    return on_each_device(share, mesh, arguments, members)


_compiled = Program(_call, filtered=True)


def _filling(shares: int, size: int) -> np.ndarray:
    """The members, with the last repeated to fill equal shares, which need one compilation."""
    return np.minimum(np.arange(size + -size % shares, dtype=np.int32), size - 1)


def _on_devices(
    function: Callable[..., PyTree], size: int, arguments: PyTree, mesh: Mesh
) -> PyTree:
    # The user's own callbacks may raise too, so all devices finish before any waits for another.
    with failing_together(None if under_jit() else mesh):
        members = _filling(mesh.size, size)
        parts, messages = jax.block_until_ready(_compiled(members, function, arguments, mesh))
    raise_held(joined(messages, mesh.size, mesh), mesh)
    return joined(parts, size, mesh)


@jit(static_argnums=1)
def _joined(parts: list[PyTree], size: int) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:size], *parts)


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
