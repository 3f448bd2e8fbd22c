"""Control flow that keeps its meaning under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from .xla.barriers import at_most_once, prevent_folding
from .xla.unrolling import costs_less_than_a_wait

Tree = TypeVar("Tree")

# Work on many states is done in blocks of about this many numbers.
_BLOCK_NUMBERS = 2**20


def select(condition: Bool[Array, ""], chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over pytrees. A leaf that both share, such as a large table, is not copied."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def run_if(condition: Bool[Array, ""], change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`change(value)` if `condition`, else `value`.

    Under `vmap`, `lax.cond` always runs both branches. A loop of at most one trip runs `change`
    only if some member of the batch needs it. An accelerator must wait for the host to decide
    that, so it makes a small change in any case and selects.
    """
    if costs_less_than_a_wait(change, value):
        return prevent_folding(select(condition, change(value), value))
    return at_most_once(condition, change, value)


def in_blocks(function: Callable[..., PyTree], numbers: int, *rows: PyTree) -> PyTree:
    """`vmap(function)(*rows)` in bounded memory, where each call works on so many `numbers`."""
    count = len(jax.tree.leaves(rows)[0])
    blocks = -(-count * numbers // _BLOCK_NUMBERS)
    if blocks <= 1:
        return jax.vmap(function)(*rows)
    # The last row is repeated to fill equal blocks, which need only one compiled body.
    size = -(-count // blocks)
    indices = jnp.minimum(jnp.arange(count + -count % size), count - 1).reshape(-1, size)
    parts = lax.map(lambda at: jax.vmap(function)(*jax.tree.map(lambda x: x[at], rows)), indices)
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2)[:count], parts)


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
