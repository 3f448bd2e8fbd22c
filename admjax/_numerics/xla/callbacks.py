"""Calls to Python from a compiled program.

They are operations of our own for three reasons. `lifting.py` can take them out of a program. An
exported program, which has no Python, can do without most of them. And JAX's callbacks put their
arguments on a CPU device, of which there is none under `JAX_PLATFORMS=cuda`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, PyTree

from ..arrays import is_traced

# These take a condition and values, and give nothing. The compiler never drops them.
# Their rule for `vmap` is in `members.py`.
CHECK, NOTICE = Primitive("check_callback"), Primitive("notice_callback")
# These take a stand-in for each result, and then values.
OPTIONAL, _NEEDED = Primitive("optional_callback"), Primitive("needed_callback")


def on_host(condition: Bool[Array, ""], function: Callable[..., None], *values: Any) -> None:
    """Call `function(*values)` in Python if `condition` holds. An exported program does not.

    Under `vmap` it happens once, with the values of the first member for which `condition` holds.
    """
    _tell(NOTICE, condition, function, values)


def check(failed: Bool[Array, ""], fail: Callable[..., None], *values: Any, noted: bool) -> None:
    """As `on_host`, for a function that raises. It can be exported only if `failed` is `noted`."""
    _tell(CHECK, failed, fail, values, noted=noted)


def ask_host(
    function: Callable[..., PyTree],
    stand_in: PyTree,
    *values: Any,
    optional: bool = False,
    vectorized: bool = False,
) -> PyTree:
    """`function(*values)` in Python, in the shapes and types of `stand_in`, with no derivative.

    Args:
        optional: Whether an exported program may take `stand_in` for the result.
        vectorized: Whether `function` takes the axes of a `vmap`, in front of every array.
    """
    stand_ins, structure = jax.tree.flatten(stand_in)
    leaves, tree = jax.tree.flatten(values)
    results = (OPTIONAL if optional else _NEEDED).bind(
        *lax.stop_gradient([*stand_ins, *leaves]),
        function=Flat(function, tree),
        results=len(stand_ins),
        vectorized=vectorized,
    )
    return structure.unflatten(results)


def from_host(function: Callable[..., np.ndarray], like: np.ndarray, *values: Any) -> Array:
    """`function(*values)` in Python, for its effects too. The result has the type of `like`."""
    if is_traced(values):
        return io_callback(function, like, *values)
    return jnp.asarray(function(*values))


@dataclasses.dataclass(frozen=True)
class Flat:
    """A function of pytrees, as one from leaves to leaves."""

    function: Callable[..., Any]
    tree: Any

    def __call__(self, *leaves: Any) -> list[Any]:
        # The compiler may reuse the memory of the originals.
        return jax.tree.leaves(self.function(*self.tree.unflatten(map(np.array, leaves))))


def _tell(operation: Primitive, condition: Any, function: Any, values: Any, **params: Any) -> None:
    if is_traced(condition, values):
        condition, values = lax.stop_gradient((condition, values))
    if is_traced(condition, values):
        leaves, tree = jax.tree.flatten(values)
        operation.bind(condition, *leaves, function=Flat(function, tree), **params)
    elif condition:
        function(*values)


def _tell_now(condition: Any, *values: Any, function: Flat, **_: Any) -> list[Any]:
    if condition:
        function(*values)
    return []


def _lower_tell(context: Any, *operands: Any, function: Any, noted: bool = True) -> Any:
    if is_export(context):
        if noted:
            return []
        raise NotImplementedError(
            "This program checks its numbers at a place where a failure cannot be turned into "
            "NaN, such as a derivative's rule. An exported program cannot raise, so it is refused."
        )

    def tell(condition: Array, *values: Array) -> tuple[()]:
        lax.cond(condition, lambda: jax.debug.callback(function, *values), lambda: None)
        return ()

    return _lowered(context, tell, operands, function)


def _ask_now(*arrays: Any, function: Any, results: int, **_: Any) -> list[Array]:
    return jax.device_put(_typed(function(*arrays[results:]), arrays[:results]))


def _ask_for_all(operation: Primitive, arrays: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    size, count = _size(arrays, axes), params["results"]
    arrays = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    if not params["vectorized"]:
        params["function"] = functools.partial(_for_each, params["function"])
    return operation.bind(*arrays, **params) if size else arrays[:count], [0] * count


def _for_each(function: Callable[..., list[Any]], *arrays: Any) -> list[np.ndarray]:
    members = zip(*map(np.asarray, arrays), strict=True)
    return list(map(np.stack, zip(*(function(*member) for member in members), strict=True)))


def _lower_ask(
    operation: Primitive, context: Any, *operands: Any, function: Any, results: int, **_: Any
) -> Any:
    if is_export(context):
        if operation is OPTIONAL:
            return operands[:results]
        raise NotImplementedError(
            "This program cannot be exported, since it needs Python while it runs. max_seconds and "
            "mesh do, as do solve_constrained, stationary_distribution, policy iteration with "
            "average=True and the solve of a SemiMarkovMDP."
        )
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in context.avals_out]

    def ask(*arrays: Array) -> list[Array]:
        return jax.pure_callback(functools.partial(function), shapes, *arrays[results:])

    return _lowered(context, ask, operands, function)


def _lowered(context: Any, call: Callable[..., Any], operands: Any, function: Any) -> Any:
    """JAX's lowering of `call`, which knows about meshes, with `function` called directly."""
    callbacks = context.module_context.host_callbacks
    known, shapes = len(callbacks), context.avals_out
    results = mlir.lower_fun(call)(context, *operands)
    if len(callbacks) == known + 1 and inspect.isfunction(callbacks[-1]):  # not so for a TPU
        callbacks[-1] = lambda *arrays: tuple(_typed(function(*arrays), shapes))
    return results


def is_export(context: Any) -> bool:
    """Whether a lowering is for `jax.export`, or for a platform that is not at hand."""
    module = context.module_context
    return module.lowering_parameters.for_export or module.get_backend(optional=True) is None


def _typed(results: Sequence[Any], models: Sequence[Any]) -> list[np.ndarray]:
    return [
        np.asarray(result, model.dtype).reshape(model.shape)
        for result, model in zip(results, models, strict=True)
    ]


def _size(arrays: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)


def _no_results(effects: Any, *_: Any, **__: Any) -> tuple[list[Any], Any]:
    return [], effects


def _register() -> None:
    effects = jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
    for operation in CHECK, NOTICE:
        operation.multiple_results = True
        operation.def_impl(_tell_now)
        operation.def_effectful_abstract_eval(functools.partial(_no_results, effects))
        mlir.register_lowering(operation, _lower_tell, cacheable=False)
    for operation in OPTIONAL, _NEEDED:
        operation.multiple_results = True
        operation.def_impl(_ask_now)
        operation.def_abstract_eval(lambda *types, results, **_: types[:results])
        batching.primitive_batchers[operation] = functools.partial(_ask_for_all, operation)
        mlir.register_lowering(operation, functools.partial(_lower_ask, operation), cacheable=False)


_register()
