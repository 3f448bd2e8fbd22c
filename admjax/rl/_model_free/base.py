"""The temporal-difference update, which all tabular model-free agents share."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ..._numerics.slices import read, write
from ...core import Spec, Transition, Uniform
from ...core._pytrees import stored_as, summary
from ...models._checks import as_array
from .._exploration import epsilon_greedy
from .._running import count_in, moved
from .._schedules import (
    Clock,
    ExponentialSchedule,
    Rate,
    Scalar,
    check_rates,
    counts_visits,
    rate_at,
)
from .._tabular import Index, Mask, TabularAgent, as_discount, discount, to_rate


@stored_as("rl.TemporalMemory")
class Memory(NamedTuple):
    """What a tabular model-free agent knows.

    Attributes:
        Q: The estimated action values.
        gamma: The discount.
        clock: The `steps` and `episodes` so far.
        updates: How often each entry of `Q` was updated, if `alpha` counts visits.
        visits: How often each state was acted in, if `epsilon` counts visits.
        own: What only this kind of agent keeps.
    """

    Q: Float[Array, "s a"]
    gamma: Scalar
    clock: Clock
    updates: Int[Array, "s a"] | None
    visits: Int[Array, " s"] | None
    own: Any = None

    __repr__ = summary


def _as_initial(initial: ArrayLike) -> Array:
    values = as_array("initial", initial)
    if not is_traced(values) and not (abs(values) < jnp.inf).all():
        raise ValueError("initial must be finite.")
    return to_device(values, float_dtype(initial))


class ModelFree(TabularAgent):
    """An epsilon-greedy agent that moves entries of `Q` toward targets."""

    alpha: Rate = eqx.field(default=0.1, converter=to_rate("alpha"), kw_only=True)
    epsilon: Rate = eqx.field(
        default_factory=lambda: ExponentialSchedule(1.0, 0.995, floor=0.01),
        converter=to_rate("epsilon"),
        kw_only=True,
    )
    initial: Float[Array, ""] | Float[Array, "s a"] = eqx.field(
        default=0.0, converter=_as_initial, kw_only=True
    )
    gamma: Scalar | None = eqx.field(default=None, converter=as_discount, kw_only=True)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        shape, gamma = self._shape(spec), discount(self.gamma, spec)
        if self.initial.shape not in ((), shape):
            raise ValueError(f"initial must be a number or {shape}, not {self.initial.shape}.")
        check_rates(alpha=self.alpha, epsilon=self.epsilon)
        memory = Memory(
            jnp.broadcast_to(self.initial.astype(gamma.dtype), shape),
            gamma,
            Clock.zero(),
            jnp.zeros(shape, jnp.int32) if counts_visits(self.alpha) else None,
            jnp.zeros(shape[0], jnp.int32) if counts_visits(self.epsilon) else None,
        )
        return memory._replace(own=self._own_memory(memory))

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), super().noise(memory)

    def _choose(
        self, memory: Memory, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Memory]:
        epsilon = self._epsilon(memory, state)
        return epsilon_greedy(read(memory.Q, state), available, epsilon, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        if memory.visits is not None:
            # Depending on the action puts this write after the choice's read, and spares a copy.
            visits = count_in(memory.visits, step.observation, by=step.action >= 0)
            memory = memory._replace(visits=visits)
        memory = self._update_values(key, memory, step)
        return memory._replace(clock=memory.clock.tick(step.terminated | step.truncated))

    def _epsilon(self, memory: Memory, state: Index) -> Scalar:
        visits = None if memory.visits is None else read(memory.visits, state)
        return rate_at(self.epsilon, memory.clock, visits)

    def _td_update(
        self, memory: Memory, entry: tuple[Index, ...], target: Scalar, weight: ArrayLike = 1
    ) -> Memory:
        """The temporal-difference update, `Q[entry] += weight * alpha * (target - Q[entry])`."""
        # Reading the count only after it is written spares a copy of the table.
        updates = None if memory.updates is None else count_in(memory.updates, *entry)
        earlier = None if updates is None else read(updates, *entry) - 1
        rate = weight * rate_at(self.alpha, memory.clock, earlier)
        old = read(memory.Q, *entry)
        value = moved(old, (target - old) * rate, memory.clock.steps)
        return memory._replace(Q=write(memory.Q, entry, value), updates=updates)

    def _own_memory(self, memory: Memory) -> PyTree:
        return None

    @abc.abstractmethod
    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        """Make the updates that this step allows."""


def bootstrap(memory: Memory, step: Transition, value: Scalar) -> Scalar:
    """The reward and the discounted `value` of what follows, if anything does."""
    return step.reward + memory.gamma * jnp.where(step.terminated, 0, value)
