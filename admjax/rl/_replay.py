"""Q-learning that goes over stored steps again."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._numerics.control import run_if
from .._numerics.slices import read, write
from ..core import Transition, Uniform
from ..core._interfaces import choice_noise, from_key
from ..core._pytrees import stored_as
from . import _trees
from ._buffer import Buffer
from ._schedules import LinearSchedule, Rate, Scalar, rate_at
from ._tables import Index, count_option, rate_option, real_option
from ._temporal import Memory, ModelFree, q_target

# Keeps a step that is predicted exactly from never being drawn again.
_LEAST_ERROR = 1e-6
_NONE = -1


def _no_steps(memory: Memory, capacity: int) -> Buffer:
    index, flag, mask = jnp.int32(0), jnp.bool_(False), jnp.ones(memory.shape[1], bool)
    return Buffer.empty(Transition(index, index, memory.gamma, index, mask, flag, flag), capacity)


def _error(memory: Memory, step: Transition) -> Scalar:
    return abs(q_target(memory, step) - read(memory.Q, step.observation, step.action))


def _finished(step: Transition, *reads: Scalar) -> tuple[Scalar, ...]:
    """`reads`, passed through a loop that XLA cannot tell always runs.

    It guards no work. It ends the reads of a table before the next write, which spares a copy.
    """
    return run_if(step.action >= 0, lambda _: reads, tuple(map(jnp.zeros_like, reads)))


class _Replaying(ModelFree):
    def _replay(self, memory: Memory, steps: Buffer, u: Array, count: ArrayLike) -> Memory:
        """Update from `count` draws, in turn: adding them at once overshoots on repeats."""
        return lax.fori_loop(
            0, count, lambda i, old: self._q_update(old, steps.sample(read(u, i))), memory
        )

    def _measured_update(
        self, memory: Memory, step: Transition, weight: ArrayLike = 1
    ) -> tuple[Memory, Scalar]:
        """`_q_update`, and the size of the error before it."""
        target, error = _finished(step, q_target(memory, step), _error(memory, step))
        return self._move(memory, (step.observation, step.action), target, weight), error


class DynaQ(_Replaying):
    """`QLearning` that also replays the latest outcome of pairs drawn uniformly (Sutton, 1990).

    Args:
        planning_steps: The replayed updates after each real one. The other arguments are
            `QLearning`'s.
    """

    planning_steps: int = count_option("planning_steps", 5, least=0)

    def _own_memory(self, memory: Memory) -> tuple[Buffer, Int[Array, "s a"]]:
        return _no_steps(memory, memory.Q.size), jnp.full(memory.shape, _NONE, jnp.int32)

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        (steps, places), pair = memory.own, (step.observation, step.action)
        is_new = read(places, *pair) == _NONE
        places = write(places, pair, jnp.where(is_new, steps.size, read(places, *pair)))
        place = read(places, *pair)
        steps = steps.put(place, step)._replace(size=jnp.maximum(steps.size, place + 1))
        memory = self._q_update(memory._replace(own=None), step)
        if self.planning_steps:
            u = from_key(choice_noise(steps.capacity, self.planning_steps), key, memory.dtype)
            memory = self._replay(memory, steps, u, self.planning_steps)
        return memory._replace(own=(steps, places))


class _Buffered(_Replaying):
    capacity: int = count_option("capacity", 1000)
    batch_size: int = count_option("batch_size", 32)
    warmup: int = count_option("warmup", 100, least=0)

    def __check_init__(self) -> None:
        if self.warmup > self.capacity:
            raise ValueError(f"warmup is {self.warmup}, but capacity is only {self.capacity}.")


class ReplayQLearning(_Buffered):
    """`QLearning` from batches drawn uniformly from the latest steps (book, section 17.7).

    Args:
        capacity: How many steps are kept.
        batch_size: How many are drawn at each step, and applied one after another.
        warmup: How many are kept before any update. The other arguments are `QLearning`'s.
    """

    def _own_memory(self, memory: Memory) -> Buffer:
        return _no_steps(memory, self.capacity)

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        steps = memory.own.add(step)
        u = from_key(choice_noise(self.capacity, self.batch_size), key, memory.dtype)
        count = jnp.where(steps.size >= self.warmup, self.batch_size, 0)
        return self._replay(memory._replace(own=None), steps, u, count)._replace(own=steps)


@stored_as("rl.Priorities")
class _Priorities(NamedTuple):
    sums: _trees.Tree
    largest: Scalar


class PrioritizedReplayQLearning(_Buffered):
    """`ReplayQLearning` that draws a step more often the larger its error (Schaul et al., 2016).

    A step is drawn in proportion to `p = (abs(error) + 1e-6)**exponent`, and a new one gets the
    largest `p` so far. Its update is scaled by `p**-beta`, over the batch's largest such weight.

    Args:
        exponent: From 0, for uniform draws, to 1.
        beta: How much of the draws' bias to undo: a number, or a schedule by step or episode. By
            default it rises from 0.4 to 1 over 100,000 steps. The other arguments are
            `ReplayQLearning`'s, with a default `capacity` of 10,000.
    """

    capacity: int = count_option("capacity", 10_000)
    exponent: Scalar = real_option("exponent", 0.6, least=0, most=1)
    beta: Rate = rate_option("beta", lambda: LinearSchedule(0.4, 1.0, 100_000))

    def _own_memory(self, memory: Memory) -> tuple[Buffer, _Priorities]:
        sums = _trees.empty(self.capacity, memory.Q.dtype)
        return _no_steps(memory, self.capacity), _Priorities(sums, jnp.ones_like(memory.gamma))

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        steps, (sums, largest) = memory.own
        sums = _trees.with_priority(sums, steps.position, largest, jnp.add)
        steps = steps.add(step)

        def update(memory: Memory, draw: tuple[Index, Scalar]) -> tuple[Memory, Scalar]:
            return self._measured_update(memory, steps.at(draw[0]), draw[1])

        def refresh(sums: _trees.Tree, draw: tuple[Index, Scalar]) -> tuple[_trees.Tree, None]:
            return _trees.with_priority(sums, *draw, jnp.add), None

        def replay(memory: Memory) -> Memory:
            (sums, largest), dtype = memory.own, memory.Q.dtype
            places = _trees.drawn(sums, from_key(Uniform((2, self.batch_size)), key, dtype))
            old = _trees.priority(sums, places)
            weights = (old.min() / old) ** rate_at(self.beta, memory.clock)
            memory, errors = lax.scan(update, memory._replace(own=None), (places, weights))
            new = ((errors + _LEAST_ERROR) ** self.exponent).astype(dtype)
            sums, _ = lax.scan(refresh, sums, (places, new))
            return memory._replace(own=_Priorities(sums, jnp.maximum(largest, new.max())))

        memory = memory._replace(own=_Priorities(sums, largest))
        memory = run_if(steps.size >= self.warmup, replay, memory)
        return memory._replace(own=(steps, memory.own))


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


class PrioritizedSweeping(_Replaying):
    """`DynaQ` that replays the pairs with the largest errors, and works back from them.

    After a replay, the pairs that last led to its state join the queue with their own errors
    (Moore and Atkeson, 1993). The queue lasts from step to step.

    Args:
        planning_steps: The most replayed updates after each real one.
        threshold: Only larger errors join the queue. The other arguments are `QLearning`'s.
    """

    planning_steps: int = count_option("planning_steps", 5, least=0)
    threshold: Scalar = real_option("threshold", 1e-4, least=0)

    def _own_memory(self, memory: Memory) -> tuple[Buffer, _Predecessors, Float[Array, " node"]]:
        pairs = memory.Q.size
        nodes = jnp.arange(pairs + memory.shape[0], dtype=jnp.int32)
        queue = _trees.empty(pairs, memory.Q.dtype)
        return _no_steps(memory, pairs), _Predecessors(nodes, nodes), queue

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        (steps, rings, queue), pairs = memory.own, memory.Q.size
        pair = step.observation * memory.shape[1] + step.action
        steps, rings = steps.put(pair, step), rings.moved(pair, pairs + step.next_observation)

        def enqueue(queue: _trees.Tree, pair: Index, error: Scalar) -> _trees.Tree:
            return run_if(
                error > jnp.maximum(self.threshold, _trees.priority(queue, pair)),
                lambda queue: _trees.with_priority(queue, pair, error, jnp.maximum),
                queue,
            )

        def sweep(carry: tuple[Memory, _trees.Tree, Array]) -> tuple[Memory, _trees.Tree, Array]:
            memory, queue, done = carry
            top = _trees.largest(queue)
            stored = steps.at(top)
            memory = self._q_update(memory, stored)
            queue = _trees.with_priority(queue, top, 0, jnp.maximum)
            queue, _ = lax.while_loop(
                lambda walk: walk[1] < pairs,
                lambda walk: (
                    enqueue(*walk, _error(memory, steps.at(walk[1]))),
                    read(rings.after, walk[1]),
                ),
                (queue, read(rings.after, pairs + stored.observation)),
            )
            return memory, queue, done + 1

        memory, error = self._measured_update(memory._replace(own=None), step)
        memory, queue, _ = lax.while_loop(
            lambda carry: (carry[2] < self.planning_steps) & (carry[1][1] > 0),
            sweep,
            (memory, enqueue(queue, pair, error), jnp.int32(0)),
        )
        return memory._replace(own=(steps, rings, queue))
