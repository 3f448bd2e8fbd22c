"""Where a user's program enters admjax: each public function, constructor and method.

Inside, types are promoted by JAX's standard rules whatever the caller has chosen. And since an
exported program cannot raise, the failures of a call are gathered here and blank its results.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, find_top_trace
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, PyTree

from ..arrays import is_traced
from .callbacks import is_export

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Call(threading.local):
    """The call from outside that is under way: its trace, if there is one, and its failures."""

    trace: Any = None
    failures: tuple[Bool[Array, ""], ...] = ()


_call = _Call()


def entry_point(function: _Function) -> _Function:
    """`function`, for code outside the package to call. JAX is such code when it calls a rule."""

    @functools.wraps(function)
    def entered(*positional: Any, **keywords: Any) -> Any:
        if _call.trace is not None:
            return function(*positional, **keywords)
        try:
            _call.trace = find_top_trace(())
            with _standard_promotion():
                result = function(*positional, **keywords)
                if not _call.failures:
                    return result
                return _blanked(functools.reduce(operator.or_, _call.failures), result)
        finally:
            _call.trace, _call.failures = None, ()

    return entered  # pyright: ignore[reportReturnType]


def can_note() -> bool:
    """Whether a traced value from here can reach the results of the user's call."""
    return _call.trace is not None and _recorder(_call.trace) is _recorder(find_top_trace(()))


def _recorder(trace: Any) -> Any:
    """The trace that operations end up in. Those of `vmap` and `grad` only pass them on."""
    while type(trace).__name__ != "DynamicJaxprTrace" and hasattr(trace, "parent_trace"):
        trace = trace.parent_trace
    return trace


def is_callers_axis(axis: Any) -> bool:
    """Whether the `vmap` with this axis began outside the package."""
    trace = _call.trace
    while trace is not None and getattr(trace, "axis_data", None) is not axis:
        trace = getattr(trace, "parent_trace", None)
    return _call.trace is None or trace is not None


def note_failure(failed: Bool[Array, ""]) -> bool:
    """Have an exported program blank this call's results if `failed`. Say whether it will."""
    if not can_note():
        return False
    if is_traced(flag := if_exported(failed)):
        _call.failures += (flag,)
    return True


def _standard_promotion() -> contextlib.AbstractContextManager[Any]:
    is_standard = jax.numpy_dtype_promotion.value == "standard"
    return contextlib.nullcontext() if is_standard else jax.numpy_dtype_promotion("standard")


def _blanked(failed: Bool[Array, ""], tree: PyTree) -> PyTree:
    """NaN for a real and its derivative, -1 for an integer and false for a flag, if `failed`."""

    def blank(leaf: Any) -> Any:
        if type(leaf) is dict:  # JAX would sort it.
            return {key: _blanked(failed, value) for key, value in leaf.items()}
        if not is_traced(leaf):
            return leaf
        scalar = functools.partial(lax.full_like, leaf, shape=())
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf * jnp.where(failed, scalar(np.nan), scalar(1))
        if jnp.issubdtype(leaf.dtype, jnp.signedinteger):
            return jnp.where(failed, scalar(-1), leaf)
        return leaf & ~failed if leaf.dtype == bool else leaf

    return jax.tree.map(blank, tree, is_leaf=lambda node: type(node) is dict)


def _lower_flag(context: Any, flag: Any) -> Any:
    return [flag if is_export(context) else mlir.ir_constant(np.asarray(False))]


_flag = Primitive("if_exported")
# The flag in an exported program. In any other it is false, and XLA drops what it leads to.
if_exported = _flag.bind
_flag.def_impl(lambda _: np.False_)
_flag.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_flag, _lower_flag)
# As an error does, a failure ends all the members of a batch.
batching.primitive_batchers[_flag] = lambda flags, _: (if_exported(flags[0].any()), None)
