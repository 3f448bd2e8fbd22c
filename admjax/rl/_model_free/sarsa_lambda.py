"""Sarsa with eligibility traces (book, section 17.4)."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import ArrayLike

from ..._numerics.slices import read, write
from .._running import count_in, moved
from .._schedules import Scalar, rate_at
from .._tabular import Index, choice_option, real_option
from .base import Memory
from .sarsa import OnPolicy, PendingSteps


class SarsaLambda(OnPolicy):
    """`Sarsa` that passes each error back along the episode (book, section 17.4).

    Each step sets `Q += alpha * error * trace` and then `trace *= gamma * lam`, everywhere.

    Args:
        lam: How slowly the traces fade, from 0 (Sarsa) to 1.
        traces: A visit sets its trace to 1 if `"replacing"`, and adds 1 if `"accumulating"`, as
            in the book. The other arguments are `QLearning`'s.
    """

    lam: Scalar = real_option("lam", 0.9, least=0, most=1)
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
