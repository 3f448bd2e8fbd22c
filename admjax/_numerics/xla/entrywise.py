"""Replaying a traced function with its short vectors written out, entry by entry.

On a GPU, XLA ends a kernel at nearly every `stack` or reduction, even of four numbers. Written
out, a state or a row of values is a few scalars, and a whole step can stay in one kernel.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jaxtyping import Array

from ..arrays import is_traced
from . import equations

_MOST_ENTRIES = 8

_ELEMENTWISE = frozenset(
    """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos div eq exp expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square
    stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
_FOLDS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}


class Entries:
    """A short array as its scalars, in row-major order. It is a pytree, so a loop can carry it."""

    def __init__(self, shape: tuple[int, ...], scalars: Sequence[Any]) -> None:
        self.shape, self.scalars = shape, list(scalars)


jax.tree_util.register_pytree_node(Entries, lambda x: (x.scalars, x.shape), Entries)


def apart(value: Any) -> Any:
    """A short array as `Entries`, and anything else as it is."""
    is_short = _is_small(value) and value.shape
    return Entries(value.shape, jnp.unstack(jnp.ravel(value))) if is_short else value


def whole(value: Any) -> Any:
    """The inverse of `apart`."""
    return jnp.stack(value.scalars).reshape(value.shape) if isinstance(value, Entries) else value


def evaluate(program: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """The program's outputs. Any of them, and of its inputs, may be `Entries`."""
    return equations.evaluate(program, inputs, _results)


def _results(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name == "jit":
        return evaluate(equation.params["jaxpr"], *operands)
    types: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    is_short = all(map(_is_small, types)) and any(kind.shape for kind in types)
    if is_short and (results := _written_out(equation, operands, types[-1].shape)):
        return results
    operands = [whole(operand) for operand in operands]
    if name == "dynamic_update_slice":
        # Work that XLA moves into a write's kernel cannot share one with reads of that table.
        operands[1:] = [lax.optimization_barrier(x) if is_traced(x) else x for x in operands[1:]]
    return equations.unchanged(equation, operands)


def _written_out(equation: JaxprEqn, operands: list[Any], shape: Any) -> list[Any] | None:
    """The results of an operation on short arrays, if there is a rule for it."""
    name, size = equation.primitive.name, math.prod(shape)
    scalars = [x.scalars if isinstance(x, Entries) else [x] for x in map(apart, operands)]
    if name in _ELEMENTWISE and set(map(len, scalars)) <= {1, size}:
        rows = itertools.islice(zip(*map(itertools.cycle, scalars), strict=True), size)
        return [_shaped(shape, [equations.unchanged(equation, row)[0] for row in rows])]
    if name in _LAYOUTS:
        return _moved(equation, scalars)
    if name in _FOLDS and not shape:
        return [functools.reduce(_FOLDS[name], scalars[0])]
    if name == "iota" and len(shape) == 1:
        return [Entries(shape, list(np.arange(size, dtype=equation.params["dtype"])))]
    if name == "dynamic_slice" and shape == (1,):
        at = jnp.clip(scalars[1][0], 0, len(scalars[0]) - 1).astype(jnp.int32)
        return [Entries(shape, [lax.select_n(at, *scalars[0])])]
    return None


def _moved(equation: JaxprEqn, scalars: list[list[Any]]) -> list[Any]:
    """Moving the entries' numbers with NumPy shows where each goes."""
    pool, counts = [*itertools.chain(*scalars)], itertools.count()
    numbers = [
        np.fromiter(counts, np.int32, len(own)).reshape(getattr(atom.aval, "shape", ()))
        for own, atom in zip(scalars, equation.invars, strict=True)
    ]
    places = _LAYOUTS[equation.primitive.name](numbers, **equation.params)
    return [_shaped(np.shape(each), [pool[at] for at in np.ravel(each)]) for each in places]


def _broadcast(arrays: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> list[np.ndarray]:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return [np.broadcast_to(np.expand_dims(arrays[0], new_axes), shape)]


def _slice(arrays: Any, start_indices: Any, limit_indices: Any, strides: Any) -> list[np.ndarray]:
    steps = strides or itertools.repeat(1)
    return [arrays[0][tuple(map(slice, start_indices, limit_indices, steps))]]


_LAYOUTS: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda x, dimension: [np.concatenate(x, dimension)],
    "reshape": lambda x, new_sizes, dimensions, **_: [
        np.transpose(x[0], dimensions or range(x[0].ndim)).reshape(new_sizes)
    ],
    "rev": lambda x, dimensions: [np.flip(x[0], dimensions)],
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x[0], np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: [x[0].squeeze(dimensions)],
    "stack": lambda x, axis: [np.stack(x, axis)],
    "transpose": lambda x, permutation: [x[0].transpose(permutation)],
    "unstack": lambda x, axis: list(np.moveaxis(x[0], axis, 0)),
}


def _is_small(kind: Any) -> bool:
    plain = hasattr(kind, "dtype") and isinstance(kind.dtype, np.dtype)
    return plain and 0 < math.prod(kind.shape) <= _MOST_ENTRIES


def _shaped(shape: Any, scalars: list[Any]) -> Any:
    return Entries(shape, scalars) if shape else scalars[0]
