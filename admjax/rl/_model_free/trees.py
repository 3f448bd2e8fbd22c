"""Binary trees over a row of priorities, to find the largest or draw one in logarithmic time.

Node 1 is the root, the children of node `i` are `2 i` and `2 i + 1`, and the second half of the
array holds the priorities. Each other node holds the maximum, or the sum, of its children.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import take
from ..._numerics.random.sampling import padded_width
from ..._numerics.slices import read, write
from .._tabular import Index

Tree = Float[Array, " node"]


def empty(count: int, dtype: Any) -> Tree:
    """A tree of `count` priorities of 0."""
    return jnp.zeros(2 * padded_width(count), dtype)


def priority(tree: Tree, index: Int[Array, "..."]) -> Float[Array, "..."]:
    return take(tree, len(tree) // 2 + index)


def with_priority(
    tree: Tree, index: Index, value: ArrayLike, combine: Callable[[Array, Array], Array]
) -> Tree:
    leaf = len(tree) // 2 + index

    def mend(level: Array, tree: Tree) -> Tree:
        node = leaf >> (level + 1).astype(jnp.int32)
        return write(tree, (node,), combine(read(tree, 2 * node), read(tree, 2 * node + 1)))

    return lax.fori_loop(0, _depth(tree), mend, write(tree, (leaf,), value))


def largest(tree: Tree) -> Index:
    """The lowest index with the largest priority, in a tree of maxima."""

    def descend(_: Array, node: Index) -> Index:
        return 2 * node + (read(tree, 2 * node + 1) > read(tree, 2 * node))

    return lax.fori_loop(0, _depth(tree), descend, jnp.int32(1)) - len(tree) // 2


def drawn(tree: Tree, u: Float[Array, "2 n"]) -> Int[Array, " n"]:
    """An index for each pair of numbers, in proportion to the priorities of a tree of sums."""

    def descend(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        node, rest = carry
        left = take(tree, 2 * node)
        # Rounding must not lead into an empty half.
        right = (rest >= left) & (take(tree, 2 * node + 1) > 0)
        return 2 * node + right, jnp.where(right, rest - left, rest)

    # One number has too few digits for a whole tree, so each takes half of the levels.
    node = jnp.ones(u.shape[1], jnp.int32)
    for share, levels in zip(u, (_depth(tree) // 2, (_depth(tree) + 1) // 2), strict=True):
        node, _ = lax.fori_loop(0, levels, descend, (node, share * take(tree, node)))
    return node - len(tree) // 2


def _depth(tree: Tree) -> int:
    return len(tree).bit_length() - 2
