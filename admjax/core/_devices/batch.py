"""Mapping a function over a batch in the way that suits the backend."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from ..._numerics.arrays import floats_as_arrays
from ..._numerics.slices import item
from ..._numerics.xla.backend import backend_of
from ..._numerics.xla.members import as_member
from ..._numerics.xla.mesh import on_mesh
from .cores import for_members

_Axes = tuple[int | None, ...]


def batch(
    function: Callable[..., PyTree], in_axes: PyTree = 0, *, mesh: Mesh | None = None
) -> Callable[..., PyTree]:
    """`jax.jit(jax.vmap(function, in_axes))`, computed in this backend's fastest way for solvers.

    Under `vmap` a solver runs every member until the slowest has converged. That suits a GPU. On
    a CPU it is several times faster to solve the members one after another, a share per core.
    If a member fails, the error gives its index.

    A bare `function` is traced on every call, so it sees the present values of what it captures.
    A `jax.tree_util.Partial`, a module or a jitted function is traced once for each set of shapes.

    Args:
        function: The function to map.
        in_axes: As for `jax.vmap`. Keyword arguments are mapped over their first axis.
        mesh: Devices to share the members among. Each gets a copy of the arguments.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> value = lambda gamma: adm.solve(adm.problems.delivery_drone(gamma)).value
        >>> [round(float(v), 1) for v in adm.batch(value)(jnp.array([0.5, 0.9]))]
        [16.4, 69.5]
    """

    @functools.wraps(function)
    def batched(*positional: PyTree, **keywords: PyTree) -> PyTree:
        arguments = floats_as_arrays((positional, keywords))
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0
        axes = _axis_of_each_leaf(prefix, arguments)
        size = _batch_size(arguments, axes)

        def mapped(mesh: Mesh | None, arguments: PyTree) -> PyTree:
            return for_members(_each, size, function, arguments, axes, shares=size, mesh=mesh)

        # A GPU reports a member's failure only to whoever waits for the results.
        return jax.block_until_ready(on_mesh(mapped, mesh, arguments))

    return batched


def _each(members: Int[Array, " n"], *rest: Any) -> PyTree:
    return (_in_turn if backend_of().members_in_turn and len(members) else _at_once)(members, *rest)


def _at_once(
    members: Int[Array, " n"], function: Callable[..., PyTree], arguments: PyTree, axes: _Axes
) -> PyTree:
    def own(leaf: Any, axis: int | None) -> Array | None:
        if axis is None:
            return None
        return leaf if leaf.shape[axis] == len(members) else leaf.take(members, axis, mode="clip")

    mapped = list(map(own, jax.tree.leaves(arguments), axes))
    return jax.vmap(functools.partial(_call, function, arguments), (list(axes), 0))(mapped, members)


def _in_turn(
    members: Int[Array, " n"], function: Callable[..., PyTree], arguments: PyTree, axes: _Axes
) -> PyTree:
    def one(member: Int[Array, ""]) -> PyTree:
        def part(leaf: Any, axis: int | None) -> Array | None:
            return None if axis is None else item(leaf, member, axis % leaf.ndim)

        return _call(function, arguments, list(map(part, jax.tree.leaves(arguments), axes)), member)

    return lax.map(one, members)


def _call(
    function: Callable[..., PyTree], arguments: PyTree, parts: list[Array | None], member: Array
) -> PyTree:
    """Call with one member's `parts` in place of the mapped leaves."""
    leaves, structure = jax.tree.flatten(arguments)
    leaves = [leaf if part is None else part for leaf, part in zip(leaves, parts, strict=True)]
    positional, keywords = jax.tree.unflatten(structure, leaves)
    return as_member(member, lambda: function(*positional, **keywords))


def _axis_of_each_leaf(prefix: PyTree, arguments: PyTree) -> _Axes:
    """A leaf that is not an array is shared, whatever `prefix` says."""
    axes, structure = jax.tree.flatten(prefix, lambda axis: axis is None)
    return tuple(
        axis if eqx.is_array(leaf) else None
        for axis, part in zip(axes, structure.flatten_up_to(arguments), strict=True)
        for leaf in jax.tree.leaves(part)
    )


def _batch_size(arguments: PyTree, axes: _Axes) -> int:
    sizes = {
        leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None
        for leaf, axis in zip(jax.tree.leaves(arguments), axes, strict=True)
        if axis is not None
    }
    size = sizes.pop() if len(sizes) == 1 else None
    if size is None:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(arguments)]
        raise ValueError(f"batch needs arrays of one length along the mapped axis, not {shapes}.")
    return size
