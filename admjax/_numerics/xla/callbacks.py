"""Calls to Python from a compiled program, which the compiler never drops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jaxtyping import Array, Bool

from ..arrays import is_traced


def on_host(condition: Bool[Array, ""], function: Callable[..., None], *values: Any) -> None:
    """Call `function(*values)` in Python if `condition` holds.

    Under `vmap` it happens once, with the values of the first member for which `condition` holds.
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


def from_host(function: Callable[..., np.ndarray], like: np.ndarray, *values: Any) -> Array:
    """`function(*values)` in Python, whose result has the shape and type of `like`."""
    if is_traced(values):
        return io_callback(function, like, *values)
    return jnp.asarray(function(*values))
