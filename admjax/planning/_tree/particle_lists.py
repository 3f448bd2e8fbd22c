"""Many growing lists of weighted states, in arrays of fixed size.

An entry links to the one before it, and to one further back. The long links are laid out so that
a draw by weight takes a logarithmic number of steps (Myers, 1983), and adding takes a constant one.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._planner.dynamics import entry, repeated, with_entry


class ParticleLists(NamedTuple):
    # For each list, its last entry and its total weight, each beside the value before that.
    lasts: Int[Array, "list 2"]
    totals: Float[Array, "list 2"]
    # For each entry, the one before it, the one further back, and how many come before it.
    links: Int[Array, "entry 3"]
    weights_before: Float[Array, " entry"]
    states: PyTree

    @classmethod
    def empty(cls, lists: int, entries: int, state: PyTree, dtype: Any) -> Self:
        """Room for so many entries in all, of states like this one."""
        by_list = jnp.zeros((lists, 2), jnp.int32), jnp.zeros((lists, 2), dtype)
        by_entry = jnp.zeros((entries, 3), jnp.int32), jnp.zeros(entries, dtype)
        return cls(*by_list, *by_entry, repeated(state, entries))

    def total(self, row: Array) -> Float[Array, ""]:
        """The weight of a list."""
        return entry(self.totals, row)[0]

    def added(
        self, row: Array, place: Array, state: PyTree, weight: Array, restarts: Bool[Array, ""]
    ) -> Self:
        """With one more state in a list, which is first emptied if it `restarts`."""
        last = jnp.where(restarts, place, entry(self.lasts, row)[0])
        total = jnp.where(restarts, 0, self.total(row))
        lasts = with_entry(self.lasts, row, jnp.stack([place, last]))
        totals = with_entry(self.totals, row, jnp.stack([total + weight, total]))
        # XLA would copy the tables if anything still read the old ones.
        last, total = entry(lasts, row)[1], entry(totals, row)[1]

        _, far, count = entry(self.links, last)
        _, further, far_count = entry(self.links, far)
        doubles = count - far_count == far_count - entry(self.links, further)[2]
        links = jnp.stack([last, jnp.where(doubles, further, last), count + 1])
        links = jnp.where(restarts, jnp.stack([place, place, 0]), links)
        return type(self)(lasts, totals, *with_entry(self[2:], place, (links, total, state)))

    def at_weight(self, row: Array, weight: Array) -> PyTree:
        """The state at which the running sum of a list's weights passes this one."""

        def is_later(place: Array) -> Array:
            return entry(self.weights_before, place) > weight

        def back(place: Array) -> Array:
            near, far, _ = entry(self.links, place)
            return jnp.where(is_later(far), far, near)

        return entry(self.states, lax.while_loop(is_later, back, entry(self.lasts, row)[0]))
