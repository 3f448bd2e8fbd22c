"""A search tree as arrays of fixed size, and how dead ends are cut out of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.control import select
from .._planner.dynamics import entry, with_entry
from .._planner.state_index import Keys

# A node's rows. An action's value is infinite until it is tried, and minus that if it is not
# available. Its weight is its own factor in the exploration bonus.
# A long search has two more, for what rounding has lost of the count and of the value.
COUNT, VALUE, WEIGHT, LOST_COUNT, LOST_VALUE = range(5)
UNSEEN, DEAD = -1, -2
# A loss is huge if it is this many times the size of every other return.
_HUGE = 1e3


class Tree(NamedTuple):
    keys: Keys
    nodes: Float[Array, "row part action"]
    # What each state's next visit will take, or `UNSEEN`, or `DEAD` if all is ruled out.
    choices: Int[Array, " row"]
    # The lowest return, negated, and the highest. One is NaN or infinity if anything went wrong.
    extremes: Float[Array, "2"]
    # Whatever else a search keeps for its rows.
    store: Any = None

    @property
    def visits(self) -> Int[Array, "row action"]:
        return self.nodes[:, COUNT::LOST_COUNT].astype(jnp.int32).sum(1, dtype=jnp.int32)

    def edge(self, row: Array, choice: Array) -> Int[Array, ""]:
        """One number for a row and a choice made there."""
        return row << (self.nodes.shape[-1] - 1).bit_length() | choice

    def row_and_choice(self, edge: Array) -> tuple[Int[Array, ""], Int[Array, ""]]:
        shift = (self.nodes.shape[-1] - 1).bit_length()
        return edge >> shift, edge & ((1 << shift) - 1)

    def nodes_after(self, row: Array, choice: Array, value: Array, has_prior: bool) -> Array:
        """The nodes after one more return for a choice: `N += 1` and `Q += (value - Q) / N`."""
        at, shape = (row, jnp.int32(0), choice), (1, self.nodes.shape[1], 1)
        old = lax.dynamic_slice(self.nodes, at, shape, allow_negative_indices=False)
        count, mean, weight, *lost = old.ravel()
        change, more = (value - mean) / (count + 1), 1
        if lost:
            change, more = change + lost[1], 1 + lost[0]
        total, moved = count + more, mean + change
        if lost:
            lost = more - (total - count), jnp.where(jnp.isinf(mean), 0, change - (moved - mean))
        # An action that is ruled out stays so.
        moved = jnp.where(count == 0, value, jnp.where(mean == -jnp.inf, mean, moved))
        weight = weight * total / (total + 1) if has_prior else lax.rsqrt(total)
        new = jnp.stack([total, moved, weight, *lost]).reshape(shape)
        return lax.dynamic_update_slice(self.nodes, new, at, allow_negative_indices=False)

    def ruled_out(self, edges: Array, length: Array, dead: Any, root: Array, choose: Any) -> "Tree":
        """Rule out a path's last action if it met a `dead` end, and each above with no other way.

        `choose(node, extremes)` gives a node's next choice.
        """

        def step(carry: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
            tree, level = carry[0], carry[1] - 1
            row, choice = tree.row_and_choice(entry(edges, level))
            counts, Q, *rest = entry(tree.nodes, row)
            taken = jnp.arange(len(Q)) == choice
            node = jnp.stack([counts + taken, jnp.where(taken, -jnp.inf, Q), *rest])
            nodes = with_entry(tree.nodes, row, node)
            # XLA would copy the table if anything still read the old one.
            node = entry(nodes, row)
            dead = (node[VALUE] == -jnp.inf).all() & (row != root)
            chosen = jnp.where(dead, DEAD, choose(node, tree.extremes))
            choices = with_entry(tree.choices, row, chosen)
            return tree._replace(nodes=nodes, choices=choices), level, dead

        return lax.while_loop(lambda carry: carry[2], step, (self, length, dead))[0]


class Place(NamedTuple):
    level: Int[Array, ""]
    state: PyTree
    row: Int[Array, ""]
    ended: Bool[Array, ""]


class Path(NamedTuple):
    edges: Int[Array, " level"]
    rewards: Float[Array, " level"]


class Progress(NamedTuple):
    tree: Tree
    place: Place
    path: Path
    # Where this simulation's noise begins.
    first_draw: Int[Array, ""]


def without_huge_losses(
    grow: Callable[[Array], Tree], empty: Tree, root: Array, ordinary: Any
) -> Tree:
    """`grow(-inf)` or, if that met a huge loss which the root can avoid, `grow(floor)`.

    That rules out whatever pays less than `floor`. Such a loss would swamp the means above it, and
    the default exploration. It must also dwarf the size that is `ordinary`.
    """

    def search(carry: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
        old, floor, _ = carry
        new, is_first = grow(floor), floor == -jnp.inf
        own_floor, Q = -new.extremes[0] / _HUGE, abs(new.nodes[:, VALUE])
        mixed = (abs(new.extremes[1]) < -own_floor) & ((Q > 0) & (-own_floor > Q)).any()
        size, at_root = abs(new.extremes).max(), entry(new.nodes, root)[VALUE]
        avoided = (size > 0) & (size < -floor) & jnp.isfinite(at_root).any()
        again = is_first & mixed & (ordinary < -own_floor) & jnp.isfinite(own_floor)
        return select(is_first | avoided, new, old), own_floor, again

    first = empty, jnp.full((), -jnp.inf, empty.nodes.dtype), jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[2], search, first)[0]
