"""UCRL2: upper confidence bounds, planned on by extended value iteration."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._schedules import Scalar
from .._tabular import Table, to_real
from .average_reward import Doubling, Memory
from .base import likeliest_model
from .solving import Dynamics, Values


class UCRL2(Doubling):
    """Follows the best policy of the best plausible model (Jaksch, Ortner and Auer, 2010).

    After `n` visits by step `t`, a row of `T` is plausible within an L1 distance of
    `sqrt(14 S log(2 A t / delta) / n)`, and a reward within `sqrt(3.5 log(2 S A t / delta) / n)`.
    It plans again once the visits of a pair have doubled, and assumes rewards in [0, 1]. With
    probability `1 - delta`, its regret is at most `34 D S sqrt(A t log(t / delta))` on a problem of
    diameter `D`.

    Args:
        delta: The chance that the truth is ever implausible.
        scale: Multiplies both widths. Below 1 it learns much sooner, without the guarantee.
    """

    delta: Scalar = eqx.field(
        default=0.05, converter=to_real("delta", above=0, most=1), kw_only=True
    )
    scale: Scalar = eqx.field(default=1.0, converter=to_real("scale", least=0), kw_only=True)

    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        (n_states, n_actions), visits = memory.model.visits.shape, memory.model.visits
        T, R = memory.restarting(likeliest_model(memory.model))

        def width(weight: float, events: int) -> Table:
            confidence = jnp.log(2 * events * time / self.delta)
            spread = jnp.sqrt(weight * confidence / jnp.maximum(visits, 1))
            return jnp.where(visits > 0, self.scale * spread, jnp.inf).astype(R.dtype)

        R = jnp.minimum(R + width(3.5, n_states * n_actions), 1)
        radius = width(14 * n_states, n_actions)
        # A terminal state stays untried for ever, and so would always look worth reaching.
        terminal = memory.ends & ~visits.any(1)

        def dynamics(U: Values) -> Dynamics:
            return best_rows(T, radius, jnp.where(terminal, -jnp.inf, U))

        return memory.solved(dynamics, R, 1 / jnp.sqrt(time))


def best_rows(T: Dynamics, radius: Table, U: Values) -> Dynamics:
    """The distribution with the largest `P @ U` within an L1 distance `radius` of each row of `T`.

    Half the radius moves from the worst states to the best.
    """
    # Ranking by comparison, unlike a sort, lets the loop compile whole.
    states = jnp.arange(len(U))
    below = (U[None] < U[:, None]) | ((U[None] == U[:, None]) & (states[None] < states[:, None]))
    ranks = below.sum(1)
    T, moved = T[..., (ranks[None] == states[:, None]).argmax(1)], jnp.minimum(radius / 2, 1)
    kept = jnp.clip(T.cumsum(-1) - moved[..., None], 0, T)
    return kept[..., ranks] + moved[..., None] * (ranks == len(U) - 1)[None, None]
