"""Keeping XLA from moving work to where it costs more."""

import equinox as eqx
from jax import lax
from jaxtyping import PyTree

from ..control import Tree


def prevent_hoisting(tree: Tree, carry: PyTree) -> Tree:
    """`tree`, made to depend on the value that a `run_if` passes through.

    Under `vmap`, XLA moves whatever does not depend on that value out, and always runs it.
    """
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.optimization_barrier((arrays, carry))[0], rest)


def prevent_folding(tree: Tree) -> Tree:
    """`tree`, hidden from XLA, which can take seconds to work out a search through a constant."""
    return lax.optimization_barrier(tree)
