"""Keeping rare work rare under `vmap`."""

import equinox as eqx
from jax import lax
from jaxtyping import PyTree

from .control import Tree


def anchored(tree: Tree, carry: PyTree) -> Tree:
    """`tree`, made to depend on the value that a `when` passes through.

    Under `vmap`, XLA moves whatever does not depend on that value out, and always runs it.
    """
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.optimization_barrier((arrays, carry))[0], rest)
