"""IMED-RL: the indexed minimum empirical divergence strategy for MDPs."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._numerics.slices import read
from ...core import Transition
from ...core._pytrees import stored_as
from .._exploration import computed_once, greedy, masked
from .._running import averaged_in
from .._schedules import Scalar
from .._tabular import Index, Mask, count_option, to_real
from .average_reward import AverageReward, Memory
from .base import LearnedModel, Tables, terminations, with_mask
from .solving import expect, relative_values

# A share of the largest reward.
_TOL = 1e-3
# The largest x is then the last float32 below 1.
_HALVINGS = 23


@stored_as("rl.Rewards")
class _Rewards(NamedTuple):
    """The distinct rewards of each pair, and how often each was paid."""

    values: Float[Array, "s a k"]
    counts: Int[Array, "s a k"]


class IMEDRL(AverageReward):
    """Plays the action that is least ruled out as the best (Pesquerel and Maillard, 2022).

    At every step it solves its model over the well-tried actions for the bias `h`. It then plays
    the least `n K + log n`, where `n` counts an action's visits and `K` is the least divergence
    from its observed `reward + h[s']` that would make it the best. Its regret is asymptotically
    optimal on ergodic problems. It assumes rewards in [0, `max_reward`].

    Args:
        max_reward: The largest reward.
        log_bound_term: Whether to add `log(max_reward + max h)` to each `K` above 0, as statrl
            does. It then explores less.
        reward_levels: The most distinct rewards kept for a pair. A further one is merged with the
            nearest, at their mean.
    """

    max_reward: Scalar = eqx.field(
        default=1.0, converter=to_real("max_reward", above=0), kw_only=True
    )
    log_bound_term: bool = eqx.field(default=False, static=True, kw_only=True)
    reward_levels: int = count_option("reward_levels", 4)

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, self.max_reward

    def _own_memory(self, model: LearnedModel) -> _Rewards:
        shape = *model.visits.shape, self.reward_levels
        return _Rewards(jnp.zeros(shape, model.rewards.dtype), jnp.zeros(shape, jnp.int32))

    def _mean_model(self, model: LearnedModel) -> Tables:
        """With one more visit, which paid half of `max_reward` and led anywhere."""
        dtype, n_states = model.rewards.dtype, len(model.visits)
        share = 1 / (model.visits.astype(dtype) + 1)
        T = (model.counts.astype(dtype) + 1 / n_states) * share[..., None]
        R = model.rewards + share * (self.max_reward / 2 - model.rewards)
        return T, R.astype(dtype), terminations(model) * share

    def _learn(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        pair, (values, counts) = (step.observation, step.action), memory.own
        distance = abs(read(values, *pair) - step.reward)
        # An equal level comes first, then a free one, then the nearest.
        rank = jnp.where(read(counts, *pair) == 0, -1, jnp.where(distance == 0, -2, distance))
        counts, values = averaged_in(counts, values, (*pair, rank.argmin()), step.reward)
        return super()._learn(key, memory._replace(own=_Rewards(values, counts)), step)

    def _choose(
        self, memory: Memory, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Memory]:
        model = with_mask(memory.model, state, available)
        T, R = memory.restarting(self._mean_model(model))
        visits = model.visits.astype(R.dtype)
        well_tried = visits >= jnp.log(jnp.maximum(visits.max(1, keepdims=True), 1)) ** 2
        tol = _TOL * self.max_reward
        h = relative_values(lambda _: T, R, well_tried & model.mask, memory.U, tol)
        memory = memory._replace(model=model, U=h, Q=masked(R + expect(T, h), model.mask))

        q = computed_once(read(memory.Q, state), state)
        n, top = read(visits, state), self.max_reward.astype(R.dtype)
        values, counts = (read(table, state) for table in memory.own)
        rewards = jnp.column_stack([values, jnp.full_like(n, top / 2)])
        shares = jnp.column_stack([counts, jnp.ones_like(n)]) / (n[:, None] + 1)
        outcomes = rewards[:, :, None] + h[None, None]
        chances = shares[:, :, None] * read(T, state)[:, None]
        bound = top + h.max()
        K = jax.vmap(least_divergence, (0, 0, None, None))(outcomes, chances, q.max(), bound)
        K = jnp.where(q < q.max(), K + jnp.log(bound) * self.log_bound_term, 0)
        # An untried action has an index of minus infinity.
        index = computed_once(n * K + jnp.log(n), state)
        return greedy(-index, available, noise), memory


def least_divergence(values: Array, probs: Array, mean: Scalar, bound: Scalar) -> Scalar:
    """The least KL divergence to a distribution with this `mean` and no value above `bound`.

    It is the maximum over x in [0, 1) of the concave `E log(1 - x (V - mean) / (bound - mean))`.
    """
    room = jnp.maximum(bound - mean, jnp.finfo(values.dtype).eps * bound)
    excess = jnp.minimum((values - mean) / room, 1)

    def halve(_: Array, interval: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, width = interval[0], interval[1] / 2
        rising = (probs * excess / (1 - (low + width) * excess)).sum() < 0
        return jnp.where(rising, low + width, low), width

    x, _ = lax.fori_loop(0, _HALVINGS, halve, (jnp.zeros_like(room), jnp.ones_like(room)))
    return (probs * jnp.log1p(-x * excess)).sum()
