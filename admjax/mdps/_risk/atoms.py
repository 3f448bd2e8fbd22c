"""The distribution of the return from each state, in a fixed number of atoms, and its backup.

    Z(s) = r + gamma Z(s')    in distribution

Each state has an even grid over its own range of returns. The returns that fall in one cell merge
into an atom at their mean, which remembers the lowest and the highest of them. So the mean is kept,
returns that are a cell apart stay exact, and how far any return has been moved is known.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import take, unit_roundoff
from ...models._operators import Scalar, Values

# Rarer atoms are dropped, before underflow could spoil their means.
_LEAST_CHANCE = 1e-20


class Moves(NamedTuple):
    """The outcomes of one step, as a flat list."""

    sources: Int[Array, " n"]
    successors: Int[Array, " n"]
    probs: Float[Array, " n"]
    rewards: Float[Array, " n"]

    def most(self, values: Float[Array, " n"], n_sources: int) -> Values:
        """The greatest of `values` among each source's possible moves."""
        possible = jnp.where(self.probs > 0, values, -jnp.inf)
        return jax.ops.segment_max(possible, self.sources, n_sources)


class Atoms(NamedTuple):
    """In rising order. An empty atom has probability 0, and lies in its cell.

    Attributes:
        lows, highs: The range of the returns that each stands for.
        noise: How far rounding may have moved a state's returns.
    """

    probs: Float[Array, "s atom"]
    means: Float[Array, "s atom"]
    lows: Float[Array, "s atom"]
    highs: Float[Array, "s atom"]
    noise: Values

    @classmethod
    def certain(cls, values: Values, count: int) -> "Atoms":
        """Each state's return is its value."""
        means = jnp.repeat(values[:, None], count, 1)
        fixed, probs = lax.stop_gradient(means), jnp.zeros_like(means).at[:, 0].set(1)
        return cls(probs, means, fixed, fixed, jnp.zeros_like(values))

    def moved(self) -> Values:
        """The furthest that any of a state's returns is from its atom."""
        means = lax.stop_gradient(self.means)
        return jnp.maximum(means - self.lows, self.highs - means).max(1) + self.noise


def back_up(later: Atoms, moves: Moves, gamma: Scalar, n_sources: int) -> Atoms:
    """The returns of one more step, in front of the `later` ones."""
    count, dtype = later.probs.shape[1], later.probs.dtype
    probs = moves.probs[:, None] * take(later.probs, moves.successors)
    returns = moves.rewards[:, None] + gamma * take(later.means, moves.successors)
    later, moves, gamma = lax.stop_gradient((later, moves, gamma))

    def extreme(sign: int) -> Values:
        own = jnp.where(later.probs > 0, sign * later.means, -jnp.inf).max(1)
        return sign * moves.most(sign * moves.rewards + gamma * own[moves.successors], n_sources)

    bottom, top = extreme(-1), extreme(1)
    cell = (top - bottom) / (count - 1)
    places = (lax.stop_gradient(returns) - bottom[moves.sources, None]) / cell[moves.sources, None]
    places = jnp.clip(jnp.where(cell[moves.sources, None] > 0, jnp.round(places), 0), 0, count - 1)
    atoms = moves.sources[:, None] * count + places.astype(jnp.int32)

    def merged(operation: str, identity: float, terms: Array) -> Float[Array, "s atom"]:
        merge = getattr(jnp.full(n_sources * count, identity, dtype).at[atoms.ravel()], operation)
        flat = merge(terms.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
        return flat.reshape(n_sources, count)

    def edge(operation: str, identity: float, edges: Array) -> Float[Array, "s atom"]:
        terms = moves.rewards[:, None] + gamma * take(edges, moves.successors)
        found = merged(operation, identity, jnp.where(probs > 0, terms, identity))
        return jnp.where(kept, found, grid)

    weights = merged("add", 0, probs)
    kept = weights > _LEAST_CHANCE
    grid = bottom[:, None] + cell[:, None] * jnp.arange(count, dtype=dtype)[None]
    lows, highs = edge("min", jnp.inf, later.lows), edge("max", -jnp.inf, later.highs)
    # The derivative of a quotient squares its divisor, so that is first brought to 1.
    weights, moments = jnp.where(kept, weights, 0), merged("add", 0, probs * returns)
    unit = jnp.where(kept, lax.stop_gradient(weights), 1)
    means = jnp.where(kept, moments / unit, 0) / jnp.where(kept, weights / unit, 1)
    means = jnp.clip(lax.stop_gradient(means), lows, highs) + (means - lax.stop_gradient(means))

    # A product and a sum are rounded, and so were the reward and gamma themselves.
    u, sizes = 1.01 * unit_roundoff(dtype), jnp.maximum(-later.lows, later.highs).max(1)
    carried = gamma * (later.noise + 3 * u * sizes)[moves.successors] + 2 * u * abs(moves.rewards)
    noise = moves.most(carried, n_sources)
    return Atoms(weights / weights.sum(1, keepdims=True), means, lows, highs, noise)
