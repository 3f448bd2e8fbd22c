"""Several models, of which those that are alike are traced and compiled once between them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


class Stack(eqx.Module):
    """Stands for several items of a sequence, which lie along the first axis of its arrays."""

    items: PyTree


def each(function: Callable[[Any], PyTree], items: Iterable[Any]) -> tuple[Any, ...]:
    """`function` of every item. Those of a `Stack` stay in one."""
    mapped = eqx.filter_vmap(function)
    return tuple(Stack(mapped(x.items)) if isinstance(x, Stack) else function(x) for x in items)


def joined(items: Iterable[Any]) -> PyTree:
    """All the items along one first axis."""
    parts = (
        x.items if isinstance(x, Stack) else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], x)
        for x in items
    )
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def least(arrays: Iterable[Any]) -> Array:
    """The elementwise minimum."""
    return functools.reduce(
        jnp.minimum, (_lowest(x) if isinstance(x, Stack) else x for x in arrays)
    )


def _lowest(stack: Stack) -> Array:
    # The derivative of `min` looks for its result among the items, and is NaN if XLA has computed
    # them again with other roundings.
    return jnp.take_along_axis(stack.items, stack.items.argmin(0)[None], 0)[0]
