"""Prioritized sweeping: Dyna that plans where the values have changed most."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._numerics.control import run_if
from ..._numerics.slices import read, write
from ...core import Transition
from ...core._pytrees import stored_as
from .._schedules import Scalar
from .._tabular import Index, count_option, to_real
from . import trees
from .base import Memory, ModelFree
from .buffer import Buffer
from .q_learning import q_error, q_update, q_update_with_error
from .replay import empty_buffer


@stored_as("rl.Predecessors")
class _Predecessors(NamedTuple):
    """For each state, a ring of the pairs that last led to it.

    The first nodes are the pairs, and the rest head the states' rings. A lone node links to itself.
    """

    before: Int[Array, " node"]
    after: Int[Array, " node"]

    def moved(self, pair: Index, head: Index) -> "_Predecessors":
        """With `pair` taken out of its ring and put into that of `head`."""
        left, right = read(self.before, pair), read(self.after, pair)
        before, after = write(self.before, (right,), left), write(self.after, (left,), right)
        first = read(after, head)
        after = write(write(after, (pair,), first), (head,), pair)
        return _Predecessors(write(write(before, (pair,), head), (first,), pair), after)


class PrioritizedSweeping(ModelFree):
    """`DynaQ` that replays the pairs with the largest errors, and works back from them.

    After a replay, the pairs that last led to its state join the queue with their own errors
    (Moore and Atkeson, 1993). The queue lasts from step to step.

    Args:
        planning_steps: The most replayed updates after each real one.
        threshold: Only larger errors join the queue. The other arguments are `QLearning`'s.
    """

    planning_steps: int = count_option("planning_steps", 5, least=0)
    threshold: Scalar = eqx.field(
        default=1e-4, converter=to_real("threshold", least=0), kw_only=True
    )

    def _own_memory(self, memory: Memory) -> tuple[Buffer, _Predecessors, Float[Array, " node"]]:
        pairs = memory.Q.size
        nodes = jnp.arange(pairs + memory.Q.shape[0], dtype=jnp.int32)
        queue = trees.empty(pairs, memory.Q.dtype)
        return empty_buffer(memory, pairs), _Predecessors(nodes, nodes), queue

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        (steps, rings, queue), pairs = memory.own, memory.Q.size
        pair = step.observation * memory.Q.shape[1] + step.action
        steps, rings = steps.put(pair, step), rings.moved(pair, pairs + step.next_observation)

        def enqueue(queue: trees.Tree, pair: Index, error: Scalar) -> trees.Tree:
            return run_if(
                error > jnp.maximum(self.threshold, trees.priority(queue, pair)),
                lambda queue: trees.with_priority(queue, pair, error, jnp.maximum),
                queue,
            )

        def sweep(carry: tuple[Memory, trees.Tree, Array]) -> tuple[Memory, trees.Tree, Array]:
            memory, queue, done = carry
            top = trees.largest(queue)
            stored = steps.at(top)
            memory = q_update(self, memory, stored)
            queue = trees.with_priority(queue, top, 0, jnp.maximum)
            queue, _ = lax.while_loop(
                lambda walk: walk[1] < pairs,
                lambda walk: (
                    enqueue(*walk, q_error(memory, steps.at(walk[1]))),
                    read(rings.after, walk[1]),
                ),
                (queue, read(rings.after, pairs + stored.observation)),
            )
            return memory, queue, done + 1

        memory, error = q_update_with_error(self, memory._replace(own=None), step)
        memory, queue, _ = lax.while_loop(
            lambda carry: (carry[2] < self.planning_steps) & (carry[1][1] > 0),
            sweep,
            (memory, enqueue(queue, pair, error), jnp.int32(0)),
        )
        return memory._replace(own=(steps, rings, queue))
