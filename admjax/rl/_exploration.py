"""Choosing among the available actions by their values."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.control import Tree, run_if
from .._numerics.random import sampling
from .._numerics.ties import first_best
from ..core import Agent, Discrete, Spec
from ..core._interfaces import NO_ACTION, Available, check_table_fits, require_one_run
from ..core._pytrees import stored_as

Row = Float[Array, " a"]

# Up to this many actions, a row's work is written out, which is several times faster in a loop.
_SHORT_ROW = 16
_BITS = 24


@stored_as("rl.GreedyPolicy")
class GreedyPolicy(Agent):
    """The available action with the largest `Q`; the lowest on ties."""

    Q: Float[Array, "s a"]

    def init(self, key: PRNGKeyArray, spec: Spec) -> None:
        require_one_run(self.Q.shape[:-2])
        check_table_fits(self.Q.shape, spec)

    def choose(
        self, memory: PyTree, observation: Array, available: Available, noise: None
    ) -> tuple[Int[Array, ""], PyTree]:
        best = first_best(masked(jnp.asarray(self.Q[observation]), available))
        return jnp.where(Discrete(len(self.Q)).contains(observation), best, NO_ACTION), memory


def masked(values: Row, available: Available) -> Row:
    """Minus infinity for each action that is not available."""
    return values if available is None else jnp.where(jnp.asarray(available), values, -jnp.inf)


def computed_once(values: Tree, index: Int[Array, ""]) -> Tree:
    """`values`, which XLA may neither put off nor work out again for each use.

    Copies that rounded differently could leave no action equal to the best. The values pass through
    a loop that runs if `index` is valid. Unlike a barrier, it fits in one kernel.
    """
    return run_if(index >= 0, lambda _: values, jax.tree.map(jnp.zeros_like, values))


def best_value(values: Row, available: Available) -> Float[Array, ""]:
    """The largest value of an available action."""
    values = masked(values, available)
    if len(values) > _SHORT_ROW:
        return values.max()

    def largest(part: Sequence[Array]) -> Array:
        if len(part) == 1:
            return part[0]
        left, right = largest(part[: len(part) // 2]), largest(part[len(part) // 2 :])
        return jnp.where(left > right, left, right)

    return largest(jnp.unstack(values))


def greedy(values: Row, available: Available, u: Float[Array, ""]) -> Int[Array, ""]:
    """A best available action. The uniform number `u` breaks ties evenly."""
    return _any_of(_is_best(values, available), u)


def epsilon_greedy(
    values: Row, available: Available, epsilon: Float[Array, ""], noise: Array | Sequence[Array]
) -> Int[Array, ""]:
    """Any available action with probability `epsilon`, else `greedy`, from two uniform numbers."""
    offered = True if available is None else jnp.asarray(available)
    return _any_of(jnp.where(noise[0] < epsilon, offered, _is_best(values, available)), noise[1])


def _is_best(values: Row, available: Available) -> Bool[Array, " a"]:
    return masked(values, available) >= best_value(values, available)


def _any_of(candidates: Bool[Array, " a"], u: Float[Array, ""]) -> Int[Array, ""]:
    if len(candidates) > _SHORT_ROW:
        return sampling.any_of(candidates, u)
    counts = list(itertools.accumulate(jnp.unstack(candidates.astype(jnp.int32))))
    # In whole numbers, only a product and a shift have to wait for the count.
    rank = ((u * 2**_BITS).astype(jnp.int32) * counts[-1]) >> _BITS
    # XLA repeats other operations in each of their users, whose late reads then copy the table.
    return (jnp.stack(counts) <= rank).sum(dtype=jnp.int32)
