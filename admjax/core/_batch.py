"""Mapping a function over a batch in the way that suits the backend."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from .._numerics.arrays import is_traced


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
        arrays, static = eqx.partition((function, arguments), eqx.is_array)
        leaves, structure = jax.tree.flatten(static)
        plan = _Plan(tuple(leaves), structure, axes)
        if jax.default_backend() != "cpu" or size == 0:
            return _vectorised(plan, arrays)
        workers = min(_cores(), size)
        if workers > 1 and not is_traced(arrays, jax.device_put(0)):
            # Equal shares need one compilation; the last repeats a member to fill up.
            members = np.minimum(np.arange(size + -size % workers, dtype=np.int32), size - 1)
            shares = members.reshape(workers, -1)
            traced = _in_turn.trace(plan, arrays, shares[0])
            if not is_traced(traced.jaxpr.consts):
                return _joined(_on_threads(traced.lower().compile(), arrays, shares), size)
        return _in_turn(plan, arrays, np.arange(size, dtype=np.int32))

    return batched


class _Plan(NamedTuple):
    """The hashable part of a call: all that is not an array, and the axes to map."""

    leaves: tuple[Any, ...]
    structure: Any
    axes: tuple[int | None, ...]

    def call(self, arrays: PyTree) -> PyTree:
        function, arguments = eqx.combine(arrays, jax.tree.unflatten(self.structure, self.leaves))
        return function(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _vectorised(plan: _Plan, arrays: PyTree) -> PyTree:
    return jax.vmap(plan.call, ((None, plan.axes),))(arrays)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(plan: _Plan, arrays: PyTree, members: Int[Array, " n"]) -> PyTree:
    function, arguments = arrays

    def one(member: Int[Array, ""]) -> PyTree:
        def part(argument: PyTree, axis: int | None) -> PyTree:
            if axis is None:
                return argument
            return jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(
                    x, member, axis % x.ndim, keepdims=False, allow_negative_indices=False
                ),
                argument,
            )

        return plan.call((function, tuple(map(part, arguments, plan.axes))))

    return lax.map(one, members)


def _on_threads(
    compiled: Callable[..., PyTree], arrays: PyTree, shares: np.ndarray
) -> list[PyTree]:
    arrays, wide = jax.device_put(arrays), jnp.result_type(float) == jnp.float64

    def run(share: np.ndarray) -> PyTree:
        with jax.enable_x64(wide):  # The setting is per thread.
            return jax.block_until_ready(compiled(arrays, share))

    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(run, shares))


@functools.partial(jax.jit, static_argnums=1)
def _joined(parts: list[PyTree], size: int) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:size], *parts)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batch_size(arguments: tuple[PyTree, ...], axes: tuple[int | None, ...]) -> int:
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
