"""Incremental means, and Monte Carlo control (book, section 17.1)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.control import run_if
from ..._numerics.slices import read, write
from ..._numerics.xla.programs import filter_jit
from ...core import Transition
from ...core._pytrees import stored_as
from ...models._checks import as_array
from .._schedules import Clock, HarmonicSchedule, Rate, RateLike, Scalar, as_rate, rate_at
from .._tabular import Index, to_rate
from .base import Memory, ModelFree
from .buffer import Buffer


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


@stored_as("rl.Stretch")
class _Stretch(NamedTuple):
    """From one first visit to the next: the discounted reward, and the discount after it."""

    state: Index
    action: Index
    reward: Scalar
    discount: Scalar


@stored_as("rl.FirstVisits")
class _FirstVisits(NamedTuple):
    """The stretches of this episode. `places[s, a]` points to that pair's, if it has one."""

    stretches: Buffer
    places: Int[Array, "s a"]
    latest: _Stretch


class MonteCarloControl(ModelFree):
    """At an episode's end, moves each `Q[s, a]` toward the return that followed its first visit.

    It never bootstraps: a cut episode counts as it stands. Its memory does not grow with an
    episode's length. The arguments are `QLearning`'s, but the default `alpha` is
    `HarmonicSchedule()`, which makes `Q` the mean of the returns.
    """

    alpha: Rate = eqx.field(
        default_factory=HarmonicSchedule, converter=to_rate("alpha"), kw_only=True
    )

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        return memory._replace(own=memory.own._replace(stretches=memory.own.stretches.cleared()))

    def _own_memory(self, memory: Memory) -> _FirstVisits:
        example = _Stretch(jnp.int32(0), jnp.int32(0), memory.gamma, memory.gamma)
        places = jnp.zeros(memory.Q.shape, jnp.int32)
        return _FirstVisits(Buffer.empty(example, memory.Q.size), places, example)

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        pair, zero = (step.observation, step.action), jnp.zeros_like(memory.gamma)

        stretches, places, _ = memory.own
        held = stretches.at(place := read(places, *pair))
        seen = (place < stretches.size) & (held.state == pair[0]) & (held.action == pair[1])

        def open_stretch(own: _FirstVisits) -> _FirstVisits:
            new = _Stretch(*pair, zero, zero + 1)
            places = write(own.places, pair, own.stretches.size)
            return _FirstVisits(own.stretches.add(new), places, new)

        stretches, places, latest = run_if(~seen, open_stretch, memory.own)
        reward = latest.reward + latest.discount * step.reward
        latest = latest._replace(reward=reward, discount=latest.discount * memory.gamma)
        stretches = stretches.put(stretches.size - 1, latest)

        def credit(back: Array, carry: tuple[Memory, Scalar]) -> tuple[Memory, Scalar]:
            stretch = stretches.at(stretches.size - 1 - back)
            later = stretch.reward + stretch.discount * carry[1]
            return self._td_update(carry[0], (stretch.state, stretch.action), later), later

        ended = step.terminated | step.truncated
        count = jnp.where(ended, stretches.size, 0)
        memory, _ = lax.fori_loop(jnp.int32(0), count, credit, (memory._replace(own=None), zero))
        size, position = (jnp.where(ended, 0, x) for x in (stretches.size, stretches.position))
        stretches = Buffer(stretches.items, size, position)
        return memory._replace(own=_FirstVisits(stretches, places, latest))
