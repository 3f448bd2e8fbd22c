"""What functions capture: whether it may have changed, and whether two traces are the same."""

import dataclasses
import functools
import hashlib
import types
import weakref
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# The functions of these packages read nothing that changes, except through their closures.
_LIBRARIES = "admjax", "equinox", "jax", "jaxlib", "optax"
_JITTED: tuple[type, ...] = type(jax.jit(abs)), type(eqx.filter_jit(abs)), jax.numpy.ufunc
_PLAIN: tuple[type, ...] = type(None), bool, int, str, bytes, range, np.dtype, type
_NUMBERS: tuple[type, ...] = float, complex, np.generic, jax.Array

_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def holds_bare_function(tree: Any) -> bool:
    """Whether a leaf or a static field is a function whose captured values may have changed.

    A `Partial`, a module, a module's method and a jitted function each vouch for their own code,
    though not for the functions that they are given.
    """
    if isinstance(tree, _PLAIN + _NUMBERS + _JITTED):
        return False
    if isinstance(tree, jax.tree_util.Partial | eqx.Partial):
        parts = [tree.args, tree.keywords, tree.func if isinstance(tree.func, eqx.Module) else None]
    elif isinstance(tree, eqx.Module):
        names = [field.name for field in dataclasses.fields(tree) if field.name != "__func__"]
        parts = [getattr(tree, name, None) for name in names]
    elif callable(tree):
        return not _is_fixed(tree, ())
    else:
        parts = jax.tree.leaves(tree, is_leaf=lambda part: part is not tree)
    return any(holds_bare_function(part) for part in parts if part is not tree)


def _is_fixed(value: Any, within: tuple[int, ...]) -> bool:
    """Whether this is immutable, or a library's function that captures only what is."""
    if isinstance(value, _PLAIN + _NUMBERS + _JITTED) or id(value) in within:
        return True
    if isinstance(value, eqx.Module):
        return not holds_bare_function(value)
    parts = value if isinstance(value, tuple) else _captured(value)
    wrapped = getattr(value, "__wrapped__", None)
    if parts is None and wrapped is not None and _is_library(type(value).__module__):
        parts = (wrapped,)  # such as `jax.nn.relu`, which has a derivative of its own
    return parts is not None and all(_is_fixed(part, (*within, id(value))) for part in parts)


def _captured(function: Any) -> tuple[Any, ...] | None:
    """All that a partial or a library's function depends on, besides its code."""
    if isinstance(function, functools.partial):
        return function.func, function.args, *function.keywords.items()
    is_function = isinstance(function, types.FunctionType)
    if not is_function or not _is_library(function.__globals__.get("__name__")):
        return None
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    return function.__defaults__, *(cell.cell_contents for cell in cells)


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for two traces only if they compute the same from the same inputs and constants."""
    if jaxpr not in _fingerprints:
        numbers: dict[Any, int] = {}

        def atom(var: Any) -> Hashable:
            literal = isinstance(var, Literal)
            return var.aval, _digest(var.val) if literal else numbers.setdefault(var, len(numbers))

        def line(equation: JaxprEqn) -> Hashable:
            params = equation.params
            if equation.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
                # The rules are new objects in each trace, and play no part in running it.
                params = {name: x for name, x in params.items() if isinstance(x, ClosedJaxpr)}
            atoms = tuple(map(atom, (*equation.invars, *equation.outvars)))
            return equation.primitive, atoms, _key(tuple(params.items()), ()), repr(equation.ctx)

        inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
        whole = inputs, tuple(map(line, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
        # A frozenset keeps its hash, so a nested trace that JAX has cached costs nothing again.
        _fingerprints[jaxpr] = frozenset([whole])
    return _fingerprints[jaxpr]


def _key(value: Any, within: tuple[int, ...]) -> Hashable:
    """An operation's parameter. A user's callback, and what is mutable, equal only themselves."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, Tracer) or id(value) in within:
        return None
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr), *map(_digest, value.consts)
    if isinstance(value, Jaxpr):  # From JAX 0.12 the two are one class.
        return fingerprint(value)
    if isinstance(value, _NUMBERS):
        return _digest(value)
    if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, str):
        return value.__name__, value.__self__  # a message's `format`
    if isinstance(value, tuple):
        parts = value
    elif (parts := _captured(value)) is not None:
        # JAX's own wrapper of a callback holds an empty dict.
        parts = [part for part in parts if type(part) is not dict or part]
    elif dataclasses.is_dataclass(value) and _is_library(type(value).__module__):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value), value
    code = getattr(value, "__code__", type(value))
    return code, *(_key(part, (*within, id(value))) for part in parts)


def _digest(array: Any) -> Hashable:
    if isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array.dtype, _digest(jax.random.key_data(array))
    if isinstance(array, jax.Ref):
        return object()
    array = np.asarray(array)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
