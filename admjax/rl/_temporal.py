"""The update that all tabular model-free agents share, and those that make it once a step."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype, is_traced, to_device
from .._numerics.slices import read, write
from .._numerics.xla.programs import filter_jit
from ..core import Spec, Transition, Uniform
from ..core._interfaces import choice_noise, from_key
from ..core._pytrees import stored_as, summary
from ..models._checks import as_array
from ._exploration import best_value, epsilon_greedy, greedy
from ._running import count_in, toward
from ._schedules import (
    Clock,
    ExponentialSchedule,
    HarmonicSchedule,
    Rate,
    RateLike,
    Scalar,
    as_rate,
    check_rates,
    counts_visits,
    rate_at,
)
from ._tables import Index, Mask, TabularAgent, discount, discount_option, rate_option


def incremental_mean(
    samples: Float[ArrayLike, " n *shape"],
    *,
    alpha: RateLike | None = None,
    initial: ArrayLike = 0.0,
) -> Float[Array, " n *shape"]:
    """The estimate `x += alpha * (sample - x)` after each sample (book, section 17.1).

    Args:
        samples: The samples, along the first axis.
        alpha: A number, or a schedule of the count of earlier samples. The default, `1 / m` for
            sample `m`, gives the sample mean.
        initial: The estimate before any sample.

    Example:
        >>> import admjax as adm
        >>> adm.rl.incremental_mean([2, 4, 9]).tolist()
        [2.0, 3.0, 5.0]
    """
    values = jnp.asarray(as_array("samples", samples), float_dtype(samples))
    if values.ndim == 0:
        raise ValueError("samples needs a first axis, along which the samples lie.")
    rate = as_rate("alpha", HarmonicSchedule() if alpha is None else alpha)
    first = jnp.broadcast_to(jnp.asarray(initial, values.dtype), values.shape[1:])
    return _running_estimates(values, rate, first)


@filter_jit
def _running_estimates(samples: Array, alpha: Rate, first: Array) -> Array:
    def absorb(carry: tuple[Array, Array], numbered: tuple[Array, Array]) -> tuple[Any, Array]:
        # `lost` is what rounding has kept out of the estimate so far.
        (estimate, lost), (count, sample) = carry, numbered
        rate = jnp.asarray(rate_at(alpha, Clock(count, count), count), first.dtype)
        change = rate * (sample - estimate) + (1 - rate) * lost
        new = jnp.where(rate == 1, sample, estimate + change)
        return (new, jnp.where(rate == 1, 0, change - (new - estimate))), new

    return lax.scan(absorb, (first, jnp.zeros_like(first)), (jnp.arange(len(samples)), samples))[1]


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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.Q.shape[-2:]

    @property
    def dtype(self) -> Any:
        return self.Q.dtype


def _as_initial(initial: ArrayLike) -> Array:
    values = as_array("initial", initial)
    if not is_traced(values) and not (abs(values) < jnp.inf).all():
        raise ValueError("initial must be finite.")
    return to_device(values, float_dtype(initial))


class ModelFree(TabularAgent):
    """An epsilon-greedy agent that moves entries of `Q` toward targets."""

    alpha: Rate = rate_option("alpha", 0.1)
    epsilon: Rate = rate_option("epsilon", lambda: ExponentialSchedule(1.0, 0.995, floor=0.01))
    initial: Float[Array, ""] | Float[Array, "s a"] = eqx.field(
        default=0.0, converter=_as_initial, kw_only=True
    )
    gamma: Scalar | None = discount_option()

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
        return Uniform(), choice_noise(memory.shape[1])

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
        memory = self._absorb(key, memory, step)
        return memory._replace(clock=memory.clock.tick(step.terminated | step.truncated))

    def _epsilon(self, memory: Memory, state: Index) -> Scalar:
        visits = None if memory.visits is None else read(memory.visits, state)
        return rate_at(self.epsilon, memory.clock, visits)

    def _move(
        self, memory: Memory, entry: tuple[Index, ...], target: Scalar, weight: ArrayLike = 1
    ) -> Memory:
        """The temporal-difference update, `Q[entry] += weight * alpha * (target - Q[entry])`."""
        # Reading the count only after it is written spares a copy of the table.
        updates = None if memory.updates is None else count_in(memory.updates, *entry)
        earlier = None if updates is None else read(updates, *entry) - 1
        rate = weight * rate_at(self.alpha, memory.clock, earlier)
        value = toward(read(memory.Q, *entry), target, rate, memory.clock.steps)
        return memory._replace(Q=write(memory.Q, entry, value), updates=updates)

    def _q_update(self, memory: Memory, step: Transition) -> Memory:
        return self._move(memory, (step.observation, step.action), q_target(memory, step))

    def _own_memory(self, memory: Memory) -> PyTree:
        return None

    @abc.abstractmethod
    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        """Make the updates that this step allows."""


def bootstrap(memory: Memory, step: Transition, value: Scalar) -> Scalar:
    """The reward and the discounted `value` of what follows, if anything does."""
    return step.reward + memory.gamma * jnp.where(step.terminated, 0, value)


def q_target(memory: Memory, step: Transition) -> Scalar:
    """`r + gamma max Q[s', a']`."""
    values = read(memory.Q, step.next_observation)
    return bootstrap(memory, step, best_value(values, step.next_available))


class QLearning(ModelFree):
    """Moves `Q[s, a]` toward `r + gamma max Q[s', a']` (book, section 17.2).

    It learns the optimal values, whichever way it explores. Every tabular model-free agent takes
    the four arguments below, explores and bootstraps over the available actions only, and
    bootstraps at a step cap but not at a termination. Its estimates are `memory.Q`.

    Args:
        alpha: The learning rate: a number, a `Schedule`, or a function of the step count.
        epsilon: The chance of a uniform action, in the same forms. By default it starts at 1 and
            shrinks by 0.995 with each episode to 0.01, so set it if episodes never end.
        initial: The first `Q`, as a number or a table. A high one drives exploration.
        gamma: The discount in the targets, by default the problem's. Where that is 1 and episodes
            never end, `Q` grows without bound unless this is lower.

    Example:
        >>> import jax, admjax as adm
        >>> cliff, agent = adm.problems.cliff_walking(), adm.rl.QLearning(alpha=0.5, epsilon=0.1)
        >>> result = adm.learn(cliff, agent, key=jax.random.key(0), steps=50_000)
        >>> round(float(result.memory.Q[0, 36].max()), 2)
        -13.0
    """

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        return self._q_update(memory, step)


class ExpectedSarsa(ModelFree):
    """Moves `Q[s, a]` toward `r + gamma E Q[s', a']` under its own exploration.

    It learns the values that `Sarsa` does, with less noise. The arguments are `QLearning`'s.
    """

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        values, available = read(memory.Q, step.next_observation), jnp.asarray(step.next_available)
        mean = jnp.where(available, values, 0).sum() / available.sum(dtype=values.dtype)
        epsilon = self._epsilon(memory, step.next_observation)
        best = best_value(values, available)
        target = bootstrap(memory, step, best + epsilon * (mean - best))
        return self._move(memory, (step.observation, step.action), target)


class DoubleQLearning(ModelFree):
    """Two tables, each of which values the other's best action (van Hasselt, 2010).

    A fair coin picks the table to update. That removes the upward bias of a maximum over noisy
    estimates. `memory.Q` is their mean. The arguments are `QLearning`'s.
    """

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        memory = super().init(key, spec)
        updates = None if memory.updates is None else jnp.stack([memory.updates] * 2)
        return memory._replace(updates=updates, own=jnp.stack([memory.Q] * 2))

    def _absorb(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        toss, tie = from_key(self.noise(memory), key, memory.Q.dtype)
        table, pair = (toss < 0.5).astype(jnp.int32), (step.observation, step.action)
        best = greedy(read(memory.own, table, step.next_observation), step.next_available, tie)
        target = bootstrap(memory, step, read(memory.own, 1 - table, step.next_observation, best))
        both = self._move(memory._replace(Q=memory.own), (table, *pair), target)
        mean = (read(both.Q, 0, *pair) + read(both.Q, 1, *pair)) / 2
        return both._replace(Q=write(memory.Q, pair, mean), own=both.Q)
