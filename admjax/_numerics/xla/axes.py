"""Keeping the axes of a user's mesh out of the types inside a program.

Under `shard_map` a type says along which axes a value varies, and with explicit axes it says how
the array is split. Every loop, gather and update would have to declare both. So the inputs lose
these marks on the way in, and the outputs regain them on the way out. No data moves for the first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.config import _check_vma
from jax._src.core import get_axis_env
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh

from ..arrays import is_traced

# From arrays to a list of arrays, and anything that holds none.
Flat = Callable[..., tuple[list[Any], Any]]


def with_plain_types(function: Flat, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    """`function(*arrays)`, traced as if there were no mesh."""
    if jax.device_count() == 1 and get_abstract_mesh().empty and not is_traced(arrays):
        return function(*arrays)
    if _check_vma.value:
        return _as_invariant(function, arrays)
    return _as_automatic(function, arrays)


def _as_automatic(function: Flat, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    """If anything is split along an explicit axis, the compiler decides. The results are whole."""
    layouts = [jax.typeof(x).sharding for x in arrays if isinstance(x, jax.Array)]
    mesh = next((each.mesh for each in layouts if each.mesh.explicit_axes), None)
    is_split = get_axis_env().explicit_mesh_axis_names or any(any(x.spec) for x in layouts)
    if mesh is None or not is_split:
        return function(*arrays)
    rest = []

    def call(*arrays: Any) -> list[Any]:
        results, static = function(*arrays)
        rest.append(static)
        return results

    whole = NamedSharding(mesh, PartitionSpec())
    automatic: Any = jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=whole)
    return automatic(*arrays), rest[0]


def _as_invariant(function: Flat, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
    """Every output varies along each axis that an input or a captured value does."""
    rest = []

    def call(*arrays: Any) -> list[Any]:
        results, static = _as_automatic(function, arrays)
        rest.append(static)
        return results

    bare = [_retyped(x, frozenset()) if _varying(x) else x for x in arrays]
    with _check_vma(False):
        traced = jax.make_jaxpr(call)(*bare)
    named = {getattr(effect, "name", "") for effect in traced.effects}  # by `axis_index`
    captured = frozenset().union(*map(_varying, traced.consts))
    axes = captured.union(*map(_varying, arrays), named & {*get_abstract_mesh().manual_axes})

    def inward(x: Any) -> Any:
        if is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact) and axes - _varying(x):
            # The true cast, whose transpose adds up the devices' gradients.
            x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
        return _retyped(x, frozenset()) if _varying(x) else x

    jaxpr = (_invariant(traced) if captured else traced).jaxpr
    results = eval_jaxpr(jaxpr, list(map(inward, traced.consts)), *map(inward, arrays))
    return [_retyped(x, axes) if axes else x for x in results], rest[0]


def _varying(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying if is_traced(x) else frozenset()


def _invariant(part: Any) -> Any:
    """A traced program, or a parameter of one of its operations, with no varying type left."""
    if isinstance(part, tuple | list) and not hasattr(part, "_fields"):
        return type(part)(map(_invariant, part)) if type(part) in (tuple, list) else part
    if not isinstance(part, Jaxpr | ClosedJaxpr):
        return part
    jaxpr: Any = getattr(part, "jaxpr", part)
    fresh = {}

    def atoms(old: Sequence[Any]) -> list[Any]:
        for atom in old:
            if not isinstance(atom, Literal) and atom not in fresh:
                is_array = hasattr(atom.aval, "manual_axis_type")
                fresh[atom] = type(atom)(_type(atom.aval, frozenset()) if is_array else atom.aval)
        return [atom if isinstance(atom, Literal) else fresh[atom] for atom in old]

    equations = [
        each.replace(
            invars=atoms(each.invars),
            outvars=atoms(each.outvars),
            params={name: _invariant(value) for name, value in each.params.items()},
        )
        for each in jaxpr.eqns
    ]
    ends = {name: atoms(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    jaxpr = jaxpr.replace(eqns=equations, **ends)
    return ClosedJaxpr(jaxpr, part.consts) if isinstance(part, ClosedJaxpr) else jaxpr


def _type(old: Any, varying: frozenset[str]) -> Any:
    layout = old.sharding
    if varying and layout.mesh.empty:
        layout = layout.update(mesh=get_abstract_mesh())
    marks = old.manual_axis_type.update(varying=varying)
    return old.update(sharding=layout, manual_axis_type=marks)


def _retyped(x: Any, varying: frozenset[str]) -> Any:
    return _retype.bind(x, varying=varying)


# Changes a type and nothing else, and so does its transpose.
_retype = Primitive("retype")
_retype.def_abstract_eval(_type)
mlir.register_lowering(_retype, lambda _, x, varying: [x])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda slope, x, varying: [_retyped(slope, x.aval.manual_axis_type.varying)])
