"""Work that is split along one axis over all the devices of a mesh, in one process or many."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from ..arrays import is_traced
from .backend import beside
from .programs import jit


def on_mesh(function: Callable[..., PyTree], mesh: Mesh | None, *arguments: PyTree) -> PyTree:
    """`function(mesh, *arguments)` with the mesh's axes automatic, and the arguments on it.

    The results can then be indexed like any array. A caller whose own arrays have explicit axes
    gets them whole, in that type.
    """
    if mesh is None:
        return function(None, *arguments)
    automatic = as_automatic(mesh)
    arrays, rest = eqx.partition(arguments, eqx.is_array)

    def call(arrays: PyTree) -> PyTree:
        with beside(automatic):
            return function(automatic, *eqx.combine(arrays, rest))

    traced = (jax.typeof(leaf) for leaf in jax.tree.leaves(arrays) if is_traced(leaf))
    for callers in jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in traced):
        if not callers.empty and callers.shape_tuple != mesh.shape_tuple:
            raise ValueError(f"mesh is {mesh}, but the call is made on another: {callers}.")
        if callers.explicit_axes:
            return jax.sharding.auto_axes(call, out_sharding=whole(callers))(arrays)
    return call(jax.tree.map(functools.partial(_moved_to, automatic), arrays))


def as_automatic(mesh: Any) -> Mesh:
    """The user's mesh, checked, with every axis left to the compiler."""
    if not isinstance(mesh, Mesh) or mesh.empty or not mesh.axis_names:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh with at least one axis, such as "
            f"jax.make_mesh((jax.device_count(),), ('devices',)), not {mesh!r}."
        )
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError("This call is already sharded. Give mesh= to the outermost call only.")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def split(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """One axis of an array over every axis of the mesh."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names))


def whole(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """A copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def on_each_device(
    function: Callable[..., PyTree], mesh: Mesh, shared: PyTree, *parts: PyTree
) -> PyTree:
    """`function(shared, *parts)` on each device, with its own rows of `parts`, joined.

    An array that is on the mesh cannot be closed over, so it must come in `shared`.
    """
    arrays, rest = eqx.partition(shared, eqx.is_array)
    return jax.shard_map(
        lambda arrays, parts: function(eqx.combine(arrays, rest), *parts),
        mesh=mesh,
        in_specs=(whole(mesh).spec, split(mesh).spec),
        out_specs=split(mesh).spec,
        # The check would make every loop, the user's too, declare which of its values vary.
        check_vma=False,
    )(arrays, parts)


@jit(static_argnums=(1, 2))
def joined(parts: PyTree, size: int, mesh: Mesh) -> PyTree:
    """The first `size` rows. They stay split if they divide evenly and one process has them all."""
    stays = size % mesh.size == 0 and not mesh.is_multi_process
    rows = jax.tree.map(lambda leaf: jnp.asarray(leaf)[:size], parts)
    return jax.lax.with_sharding_constraint(rows, split(mesh) if stays else whole(mesh))


def _moved_to(mesh: Mesh, leaf: Any) -> Any:
    """Copy to every device an array that is tied to others. `jit` moves the rest itself."""
    if is_traced(leaf) or not isinstance(leaf, Array) or not leaf.committed:
        return leaf
    if getattr(leaf.sharding, "mesh", None) == mesh:
        return leaf
    with jax.ensure_compile_time_eval():
        if mesh.is_multi_process and leaf.is_fully_addressable:
            return jax.make_array_from_callback(leaf.shape, whole(mesh), lambda _: leaf)
        return jax.device_put(leaf, whole(mesh))
