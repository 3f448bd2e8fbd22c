"""Keeping XLA from moving work to where it costs more."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from .backend import backend_of
from .batching import in_any_member

Tree = TypeVar("Tree")


def at_most_once(condition: Bool[Array, ""], change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """A loop that applies `change` once if `condition` holds. `survey.runs_once` knows its form."""
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), change(carry[1])),
        (jnp.asarray(condition), value),
    )[1]


def prevent_hoisting(tree: Tree, carry: PyTree) -> Tree:
    """`tree`, made to depend on the value that a `run_if` passes through.

    Under `vmap`, XLA moves whatever does not depend on that value out, and always runs it.
    """
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.optimization_barrier((arrays, carry))[0], rest)


def prevent_folding(tree: Tree) -> Tree:
    """`tree`, hidden from XLA, which can take seconds to work out a search through a constant."""
    return lax.optimization_barrier(tree)


def prevent_fusion(function: Callable[[Array], Array], table: Array) -> Array:
    """`function(table)`, computed once and on its own.

    On a CPU, XLA fuses elementwise work into each of its readers, even across a barrier, and does
    not vectorise it along a short last axis. Only control flow keeps it apart.
    """
    if backend_of().platform != "cpu":
        return function(table)
    first, traced = table[(0,) * table.ndim], jax.jit(function)
    always = in_any_member((first < 0) | (first >= 0) | jnp.isnan(first))
    like = traced.eval_shape(table)
    return lax.cond(always, traced, lambda _: jnp.zeros(like.shape, like.dtype), table)
