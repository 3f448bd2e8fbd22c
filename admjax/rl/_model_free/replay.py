"""Q-learning with experience replay, uniform or prioritized (book, section 17.7)."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.control import run_if
from ..._numerics.slices import read
from ...core import Transition, Uniform
from ...core._interfaces import choice_noise, from_key
from ...core._pytrees import stored_as
from .._schedules import LinearSchedule, Rate, Scalar, rate_at
from .._tabular import Index, count_option, to_rate, to_real
from . import trees
from .base import Memory, ModelFree
from .buffer import Buffer
from .q_learning import q_update, q_update_with_error

# Keeps a step that is predicted exactly from never being drawn again.
_LEAST_ERROR = 1e-6


def empty_buffer(memory: Memory, capacity: int) -> Buffer:
    index, flag, mask = jnp.int32(0), jnp.bool_(False), jnp.ones(memory.Q.shape[1], bool)
    return Buffer.empty(Transition(index, index, memory.gamma, index, mask, flag, flag), capacity)


def replay_uniformly(
    agent: ModelFree, memory: Memory, steps: Buffer, u: Array, count: ArrayLike
) -> Memory:
    """Update from `count` draws, in turn: adding them at once overshoots on repeats."""
    return lax.fori_loop(
        0, count, lambda i, old: q_update(agent, old, steps.sample(read(u, i))), memory
    )


class _Buffered(ModelFree):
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
        return empty_buffer(memory, self.capacity)

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        steps = memory.own.add(step)
        u = from_key(choice_noise(self.capacity, self.batch_size), key, memory.Q.dtype)
        count = jnp.where(steps.size >= self.warmup, self.batch_size, 0)
        memory = replay_uniformly(self, memory._replace(own=None), steps, u, count)
        return memory._replace(own=steps)


@stored_as("rl.Priorities")
class _Priorities(NamedTuple):
    sums: trees.Tree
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
    exponent: Scalar = eqx.field(
        default=0.6, converter=to_real("exponent", least=0, most=1), kw_only=True
    )
    beta: Rate = eqx.field(
        default_factory=lambda: LinearSchedule(0.4, 1.0, 100_000),
        converter=to_rate("beta"),
        kw_only=True,
    )

    def _own_memory(self, memory: Memory) -> tuple[Buffer, _Priorities]:
        sums = trees.empty(self.capacity, memory.Q.dtype)
        return empty_buffer(memory, self.capacity), _Priorities(sums, jnp.ones_like(memory.gamma))

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        steps, (sums, largest) = memory.own
        sums = trees.with_priority(sums, steps.position, largest, jnp.add)
        steps = steps.add(step)

        def update(memory: Memory, draw: tuple[Index, Scalar]) -> tuple[Memory, Scalar]:
            return q_update_with_error(self, memory, steps.at(draw[0]), draw[1])

        def refresh(sums: trees.Tree, draw: tuple[Index, Scalar]) -> tuple[trees.Tree, None]:
            return trees.with_priority(sums, *draw, jnp.add), None

        def replay(memory: Memory) -> Memory:
            (sums, largest), dtype = memory.own, memory.Q.dtype
            places = trees.drawn(sums, from_key(Uniform((2, self.batch_size)), key, dtype))
            old = trees.priority(sums, places)
            weights = (old.min() / old) ** rate_at(self.beta, memory.clock)
            memory, errors = lax.scan(update, memory._replace(own=None), (places, weights))
            new = ((errors + _LEAST_ERROR) ** self.exponent).astype(dtype)
            sums, _ = lax.scan(refresh, sums, (places, new))
            return memory._replace(own=_Priorities(sums, jnp.maximum(largest, new.max())))

        memory = memory._replace(own=_Priorities(sums, largest))
        memory = run_if(steps.size >= self.warmup, replay, memory)
        return memory._replace(own=(steps, memory.own))
