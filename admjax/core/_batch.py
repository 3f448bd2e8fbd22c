"""Mapping a function over a batch in the way that suits the backend."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from .._numerics.arrays import floats_as_arrays
from .._numerics.control import on_cpu
from ._cores import for_members

_Axes = tuple[int | None, ...]


def batch(
    function: Callable[..., PyTree], in_axes: int | tuple[int | None, ...] | None = 0
) -> Callable[..., PyTree]:
    """`jax.jit(jax.vmap(function, in_axes))`, computed in this backend's fastest way for solvers.

    Under `vmap` a solver runs every member until the slowest has converged. That suits a GPU. On
    a CPU it is several times faster to solve the members one after another, a share per core.
    As with `jit`, `function` is traced once for each set of shapes, so it must be pure.

    Args:
        function: A function of positional arguments.
        in_axes: The axis to map over, or `None` for an argument that all members share: one for
            all arguments or a tuple with one for each.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> value = lambda gamma: adm.solve(adm.problems.delivery_drone(gamma)).value
        >>> [round(float(v), 1) for v in adm.batch(value)(jnp.array([0.5, 0.9]))]
        [16.4, 69.5]
    """

    @functools.wraps(function)
    def batched(*arguments: PyTree) -> PyTree:
        axes = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,) * len(arguments)
        size = _batch_size(arguments, axes)
        arguments = floats_as_arrays(arguments)
        in_turn = on_cpu() and size > 0
        way = _in_turn if in_turn else _at_once
        return for_members(way, size, function, arguments, axes, shares=size)

    return batched


def _at_once(
    _: Array, function: Callable[..., PyTree], arguments: tuple[PyTree, ...], axes: _Axes
) -> PyTree:
    arrays, static = eqx.partition(arguments, eqx.is_array)
    return jax.vmap(lambda arrays: function(*eqx.combine(arrays, static)), (axes,))(arrays)


def _in_turn(
    members: Int[Array, " n"],
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    axes: _Axes,
) -> PyTree:
    def one(member: Int[Array, ""]) -> PyTree:
        def part(leaf: Any, axis: int | None) -> Any:
            if axis is None or not eqx.is_array(leaf):
                return leaf
            return lax.dynamic_index_in_dim(
                leaf, member, axis % leaf.ndim, False, allow_negative_indices=False
            )

        pairs = zip(arguments, axes, strict=True)
        return function(*(jax.tree.map(functools.partial(part, axis=axis), x) for x, axis in pairs))

    return lax.map(one, members)


def _batch_size(arguments: tuple[PyTree, ...], axes: _Axes) -> int:
    if len(axes) != len(arguments):
        raise ValueError(f"in_axes has {len(axes)} entries for {len(arguments)} arguments.")
    sizes = {
        leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None
        for argument, axis in zip(arguments, axes, strict=True)
        if axis is not None
        for leaf in jax.tree.leaves(argument)
        if eqx.is_array(leaf)
    }
    size = sizes.pop() if len(sizes) == 1 else None
    if size is None:
        shapes = jax.tree.map(np.shape, arguments)
        raise ValueError(f"batch needs arrays of one length along the mapped axis, not {shapes}.")
    return size
