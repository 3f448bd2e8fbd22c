"""Control flow that keeps its meaning under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Bool

from .arrays import is_traced

Tree = TypeVar("Tree")


def select(condition: Bool[Array, ""], chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over pytrees. A leaf that both share, such as a large table, is not copied."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def run_if(condition: Bool[Array, ""], change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`change(value)` if `condition`, else `value`.

    Under `vmap`, `lax.cond` always runs both branches. A loop of at most one trip runs `change`
    only if some member of the batch needs it.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), change(carry[1])),
        (jnp.asarray(condition), value),
    )[1]


def scan_modules(
    step: Callable[[Tree, Any], tuple[Tree, Any]],
    first: Tree,
    inputs: Any,
    length: int | None = None,
) -> tuple[Tree, Any]:
    """`lax.scan` with a carry whose leaves need not all be arrays. The others cannot change."""
    arrays, static = eqx.partition(first, eqx.is_array)

    def array_step(arrays: Tree, item: Any) -> tuple[Tree, Any]:
        carry, output = step(eqx.combine(arrays, static), item)
        return eqx.filter(carry, eqx.is_array), output

    arrays, outputs = lax.scan(array_step, arrays, inputs, length)
    return eqx.combine(arrays, static), outputs


def depends_on_first(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the result is computed from the first argument, which is one array."""
    jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]


def on_host(condition: Bool[Array, ""], function: Callable[..., None], *values: Any) -> None:
    """Call `function(*values)` in Python if `condition` holds.

    The call is an effect, so the compiler never drops it. Under `vmap` it happens once, with the
    values of the first member for which `condition` holds.
    """
    if is_traced(condition, values):
        condition, values = lax.stop_gradient((condition, values))
    if not is_traced(condition, values):
        if condition:
            function(*values)
        return

    @jax.custom_batching.custom_vmap
    def call(condition: Bool[Array, ""], values: tuple[Any, ...]) -> tuple[()]:
        lax.cond(condition, lambda: jax.debug.callback(function, *values), lambda: None)
        return ()

    @call.def_vmap
    def call_once(size: int, batched: list[Any], *arguments: Any) -> tuple[tuple[()], tuple[()]]:
        if size:
            member = jnp.argmax(arguments[0]) if batched[0] else 0
            condition, values = jax.tree.map(
                lambda leaf, has_axis: leaf[member] if has_axis else leaf, list(arguments), batched
            )
            on_host(condition, function, *values)
        return (), ()

    call(condition, values)
