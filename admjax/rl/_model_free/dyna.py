"""Dyna-Q: Q-learning that also plans on the latest outcome of each state and action."""

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ..._numerics.slices import read, write
from ...core import Transition
from ...core._interfaces import choice_noise, from_key
from .._tabular import count_option
from .base import Memory, ModelFree
from .buffer import Buffer
from .q_learning import q_update
from .replay import empty_buffer, replay_uniformly

_NONE = -1


class DynaQ(ModelFree):
    """`QLearning` that also replays the latest outcome of pairs drawn uniformly (Sutton, 1990).

    Args:
        planning_steps: The replayed updates after each real one. The other arguments are
            `QLearning`'s.
    """

    planning_steps: int = count_option("planning_steps", 5, least=0)

    def _own_memory(self, memory: Memory) -> tuple[Buffer, Int[Array, "s a"]]:
        return empty_buffer(memory, memory.Q.size), jnp.full(memory.Q.shape, _NONE, jnp.int32)

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        (steps, places), pair = memory.own, (step.observation, step.action)
        is_new = read(places, *pair) == _NONE
        places = write(places, pair, jnp.where(is_new, steps.size, read(places, *pair)))
        place = read(places, *pair)
        steps = steps.put(place, step)._replace(size=jnp.maximum(steps.size, place + 1))
        memory = q_update(self, memory._replace(own=None), step)
        if self.planning_steps:
            u = from_key(choice_noise(steps.capacity, self.planning_steps), key, memory.Q.dtype)
            memory = replay_uniformly(self, memory, steps, u, self.planning_steps)
        return memory._replace(own=(steps, places))
