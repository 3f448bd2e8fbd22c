"""A ring of the latest experience."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._numerics.random import sampling
from ..._numerics.slices import write
from ...core._pytrees import stored_as


@stored_as("rl.Buffer")
class Buffer(NamedTuple):
    """Up to a fixed number of pytrees. Once it is full, each new one replaces the oldest.

    Attributes:
        items: The pytrees, stacked along a first axis.
        size: How many it holds.
        position: Where the next one goes.
    """

    items: PyTree
    size: Int[Array, ""]
    position: Int[Array, ""]

    @classmethod
    def empty(cls, example: PyTree, capacity: int) -> "Buffer":
        """Room for `capacity` items with the shapes and types of `example`."""
        items = jax.tree.map(
            lambda leaf: jnp.zeros((capacity, *jnp.shape(leaf)), jnp.result_type(leaf)), example
        )
        return cls(items, jnp.int32(0), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.items)[0])

    def cleared(self) -> "Buffer":
        return Buffer(self.items, jnp.int32(0), jnp.int32(0))

    def add(self, item: PyTree) -> "Buffer":
        following = jnp.where(self.position + 1 < self.capacity, self.position + 1, 0)
        size = jnp.minimum(self.size + 1, self.capacity)
        return Buffer(self.put(self.position, item).items, size, following)

    def put(self, index: Int[Array, ""], item: PyTree) -> "Buffer":
        """With the item at this place replaced."""
        items = jax.tree.map(lambda stack, leaf: write(stack, (index,), leaf), self.items, item)
        return self._replace(items=items)

    def at(self, index: Int[Array, "..."]) -> PyTree:
        """The item, or the stack of items, at these places."""
        return jax.tree.map(
            lambda stack: stack.at[index].get(mode="clip", wrap_negative_indices=False), self.items
        )

    def sample(self, u: sampling.Draw) -> PyTree:
        """An item, drawn evenly."""
        return self.at(sampling.below(self.size, u))
