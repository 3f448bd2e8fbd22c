"""Tracing a program again for the kind of device that it turns out to be compiled for.

Under a user's `jit`, nothing shows where a program will run until JAX lowers it. So the trace for
the default device is paired with a placeholder for the other kind. The placeholder only notes the
transformations that it meets, and is traced if it is ever lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from ..arrays import is_traced
from .backend import ACCELERATOR, CPU, Backend, backend_of, tuned_for
from .boundary import entry_point

_Flat = Callable[..., Sequence[Any]]


def for_any_backend(program: Any, *arrays: Any) -> PyTree:
    """`program(*arrays)`, for a jitted function, with the choices of where it will run."""
    traced = program.trace(*arrays)
    jaxpr, is_cpu = traced.jaxpr, backend_of().platform == "cpu"
    # Captured tracers and named axes would be gone by the time of the second trace.
    has_names = any(hasattr(effect, "name") for effect in jaxpr.effects)
    if is_traced(jaxpr.consts) or has_names or not jax.sharding.get_abstract_mesh().empty:
        return program(*arrays)

    def now(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(program(*arrays))

    later = functools.partial(
        _placeholder.bind,
        function=now,
        types=tuple(jaxpr.out_avals),
        does=frozenset(jaxpr.effects),
        settings=(ACCELERATOR if is_cpu else CPU, jax.enable_x64.value),
    )
    ways = {"cpu": now, "default": later} if is_cpu else {"cpu": later, "default": now}
    return traced.out_tree.unflatten(lax.platform_dependent(*arrays, **ways))


def _run(*arrays: Any, function: _Flat, settings: tuple[Backend, bool], **_: Any) -> Sequence[Any]:
    with tuned_for(settings[0]), jax.enable_x64(settings[1]):
        return entry_point(function)(*arrays)


def _batched(arrays: Any, axes: Any, function: _Flat, types: Any, **params: Any) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    types = tuple(ShapedArray((size, *x.shape), x.dtype, x.weak_type) for x in types)
    mapped = jax.vmap(function, tuple(axes))
    return _placeholder.bind(*arrays, function=mapped, types=types, **params), [0] * len(types)


def _differentiated(
    arrays: Any, changes: Any, function: _Flat, types: Any, **params: Any
) -> tuple[Any, Any]:
    moving = [at for at, change in enumerate(changes) if not isinstance(change, ad.Zero)]
    real = [at for at, kind in enumerate(types) if jnp.issubdtype(kind.dtype, jnp.inexact)]
    count = len(arrays)

    def slopes(*inputs: Any) -> Sequence[Any]:
        of_moving = _with_others(function, inputs[:count], moving, real)
        return jax.jvp(of_moving, [inputs[at] for at in moving], list(inputs[count:]))[1]

    # Each part makes all the checks, so one that is not used may be dropped.
    bind = functools.partial(_placeholder.bind, *arrays, **params | {"does": frozenset()})
    results, kinds = bind(function=function, types=types), tuple(types[at] for at in real)
    found = bind(*(changes[at] for at in moving), function=slopes, types=kinds)
    return results, _placed([ad.Zero(kind.to_tangent_aval()) for kind in types], real, found)


def _transposed(pulls: Any, *arrays: Any, function: _Flat, types: Any, **params: Any) -> list[Any]:
    linear = [at for at, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    known = [at for at in range(len(arrays)) if at not in linear]
    unknowns, nothing = tuple(arrays[at].aval for at in linear), [None] * len(arrays)

    def pulled(*inputs: Any) -> Sequence[Any]:
        given = _placed(nothing, known, inputs[: len(known)])
        of_linear = _with_others(function, given, linear, range(len(types)))
        return jax.linear_transpose(of_linear, *unknowns)(list(inputs[len(known) :]))

    inputs = *(arrays[at] for at in known), *map(ad.instantiate_zeros, pulls)
    found = _placeholder.bind(*inputs, function=pulled, types=unknowns, **params)
    return _placed(nothing, linear, found)


def _with_others(function: _Flat, inputs: Any, free: list[int], wanted: Sequence[int]) -> _Flat:
    """`function`, from the inputs that are `free` to the outputs that are `wanted`."""

    def part(*own: Any) -> list[Any]:
        outputs = function(*_placed(inputs, free, own))
        return [outputs[at] for at in wanted]

    return part


def _placed(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, others, strict=True))
    return [new.get(at, item) for at, item in enumerate(items)]


_placeholder = Primitive("for_other_backend")
_placeholder.multiple_results = True
_placeholder.def_impl(_run)
_placeholder.def_effectful_abstract_eval(lambda *_, types, does, **__: (types, does))
mlir.register_lowering(_placeholder, mlir.lower_fun(_run), cacheable=False)
batching.primitive_batchers[_placeholder] = _batched
ad.primitive_jvps[_placeholder] = _differentiated
ad.primitive_transposes[_placeholder] = _transposed
