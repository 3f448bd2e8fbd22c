"""Sarsa, n-step Sarsa, Sarsa(lambda) and expected Sarsa (book, sections 17.3 and 17.4)."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.control import run_if
from ..._numerics.slices import read, write
from ...core import Transition
from ...core._interfaces import from_key
from ...core._pytrees import stored_as
from .._exploration import best_value
from .._running import count_in, moved
from .._schedules import Scalar, rate_at
from .._tabular import Index, choice_option, count_option, to_real
from .base import Memory, ModelFree, bootstrap


@stored_as("rl.Waiting")
class PendingSteps(NamedTuple):
    """The steps that still lack their update, oldest first, and Sarsa(lambda)'s traces.

    Attributes:
        fresh: Whether this episode has made no update yet.
    """

    states: Int[Array, " n"]
    actions: Int[Array, " n"]
    rewards: Float[Array, " n"]
    size: Index
    fresh: Bool[Array, ""]
    traces: Float[Array, "s a"] | None = None

    def with_step(self, step: Transition) -> "PendingSteps":
        at = (self.size,)
        return self._replace(
            states=write(self.states, at, step.observation),
            actions=write(self.actions, at, step.action),
            rewards=write(self.rewards, at, step.reward),
            size=self.size + 1,
        )

    def without_oldest(self) -> "PendingSteps":
        shifted = (jnp.roll(part, -1) for part in (self.states, self.actions, self.rewards))
        return PendingSteps(*shifted, self.size - 1, jnp.bool_(False), self.traces)  # pyright: ignore[reportCallIssue]


class _OnPolicy(ModelFree):
    """Updates a step once `_delay` rewards, and the action taken after them, are known."""

    @property
    def _delay(self) -> int:
        return 1

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        return memory._replace(own=memory.own._replace(size=jnp.int32(0), fresh=jnp.bool_(True)))

    def _own_memory(self, memory: Memory) -> PendingSteps:
        indices, rewards = (jnp.zeros(self._delay, kind) for kind in (jnp.int32, memory.Q.dtype))
        return PendingSteps(indices, indices, rewards, jnp.int32(0), jnp.bool_(True))

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        def with_this_action(memory: Memory) -> Memory:
            return self._update_oldest(memory, read(memory.Q, step.observation, step.action))

        def finish(memory: Memory) -> Memory:
            # A cut episode has no next action, so one is drawn.
            state, noise = step.next_observation, from_key(self.noise(memory), key, memory.Q.dtype)
            action, _ = self._choose(memory, state, jnp.asarray(step.next_available), noise)

            def flush(memory: Memory) -> Memory:
                value = jnp.where(step.terminated, 0, read(memory.Q, state, action))
                return self._update_oldest(memory, value)

            memory = lax.while_loop(lambda memory: memory.own.size > 0, flush, memory)
            return self.begin(key, memory, state)

        memory = run_if(memory.own.size == self._delay, with_this_action, memory)
        memory = memory._replace(own=memory.own.with_step(step))
        return run_if(step.terminated | step.truncated, finish, memory)

    def _update_oldest(self, memory: Memory, value: Scalar) -> Memory:
        waiting = memory.own

        def extend(back: Array, later: Scalar) -> Scalar:
            return read(waiting.rewards, waiting.size - 1 - back) + memory.gamma * later

        target = lax.fori_loop(jnp.int32(0), waiting.size, extend, value)
        memory = self._td_update(memory, (waiting.states[0], waiting.actions[0]), target)
        return memory._replace(own=memory.own.without_oldest())


class Sarsa(_OnPolicy):
    """Moves `Q[s, a]` toward `r + gamma Q[s', a']` for the `a'` that it takes (book, section 17.3).

    It learns the values of its exploring policy, and so keeps away from cliffs. A step is learned
    from when the next one, or the episode's end, reaches `update`. The arguments are `QLearning`'s.
    """


class NStepSarsa(_OnPolicy):
    """`Sarsa` toward `r_1 + ... + gamma**(n - 1) r_n + gamma**n Q[s_n, a_n]`.

    Args:
        n: The number of rewards in a target. The other arguments are `QLearning`'s.
    """

    n: int = count_option("n", 3)

    @property
    def _delay(self) -> int:
        return self.n


class SarsaLambda(_OnPolicy):
    """`Sarsa` that passes each error back along the episode (book, section 17.4).

    Each step sets `Q += alpha * error * trace` and then `trace *= gamma * lam`, everywhere.

    Args:
        lam: How slowly the traces fade, from 0 (Sarsa) to 1.
        traces: A visit sets its trace to 1 if `"replacing"`, and adds 1 if `"accumulating"`, as
            in the book. The other arguments are `QLearning`'s.
    """

    lam: Scalar = eqx.field(default=0.9, converter=to_real("lam", least=0, most=1), kw_only=True)
    traces: Literal["replacing", "accumulating"] = choice_option(
        "traces", "replacing", "accumulating"
    )

    def _own_memory(self, memory: Memory) -> PendingSteps:
        return super()._own_memory(memory)._replace(traces=jnp.zeros_like(memory.Q))

    def _td_update(
        self, memory: Memory, entry: tuple[Index, ...], target: Scalar, weight: ArrayLike = 1
    ) -> Memory:
        fading = jnp.where(memory.own.fresh, 0, memory.gamma * self.lam).astype(memory.Q.dtype)
        traces = fading * memory.own.traces
        kept = read(traces, *entry) if self.traces == "accumulating" else 0
        traces = write(traces, entry, kept + 1)
        updates = None if memory.updates is None else count_in(memory.updates, *entry)
        earlier = None if updates is None else jnp.maximum(updates - 1, 0)
        change = rate_at(self.alpha, memory.clock, earlier) * (target - read(memory.Q, *entry))
        Q = moved(memory.Q, change * traces, memory.clock.steps)
        return memory._replace(Q=Q, updates=updates, own=memory.own._replace(traces=traces))


class ExpectedSarsa(ModelFree):
    """Moves `Q[s, a]` toward `r + gamma E Q[s', a']` under its own exploration.

    It learns the values that `Sarsa` does, with less noise. The arguments are `QLearning`'s.
    """

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        values, available = read(memory.Q, step.next_observation), jnp.asarray(step.next_available)
        mean = jnp.where(available, values, 0).sum() / available.sum(dtype=values.dtype)
        epsilon = self._epsilon(memory, step.next_observation)
        best = best_value(values, available)
        target = bootstrap(memory, step, best + epsilon * (mean - best))
        return self._td_update(memory, (step.observation, step.action), target)
