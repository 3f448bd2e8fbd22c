"""The upper bound between the stored beliefs.

The optimum is convex and scales with its argument. So if a point is a sum of stored beliefs with
weights of at least 0, the same sum of their bounds is a bound there. The best weights solve a
linear program. The first pivot of its simplex method gives the sawtooth bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot, take, unit_roundoff
from .tables import Beliefs, Scalar, Tables, Vectors, faint, scores

# A point is a stored belief if they differ by this many roundings at most.
_SAME = 32
# A pivot may overdraw a weight by so many roundings, which keeps it from dividing by noise.
_SLACK = 4


class Mixtures(NamedTuple):
    """Each successor as a sum of stored beliefs, of which the last `s` are the corners."""

    members: Int[Array, "*rows k"]
    weights: Float[Array, "*rows k"]

    def mean(self, values: Float[Array, " n"]) -> Float[Array, "*rows"]:
        return (self.weights * take(values, self.members)).sum(-1)

    def under(self, actions: Int[Array, " n"]) -> "Mixtures":
        """Those of one action at each belief."""
        return Mixtures(*(table[jnp.arange(len(actions)), actions] for table in self))


class _Basis(NamedTuple):
    """The simplex method's state. Each row is scaled so that the point is all ones."""

    members: Int[Array, " s"]
    amounts: Float[Array, " s"]
    inverse: Float[Array, "s s"]
    prices: Float[Array, " s"]
    pivots: Int[Array, ""]
    going: Bool[Array, ""]


def mixtures(
    tables: Tables,
    beliefs: Beliefs,
    ahead: Float[Array, "n a o s"],
    bounds: Float[Array, " n"],
    negligible: Scalar,
) -> Mixtures:
    """The mixtures that make the least of `bounds`, up to a `negligible` gain.

    They are sound whatever `bounds` are.
    """
    rows = beliefs.rows
    depths = bounds - dot(rows, beliefs.at_corners(bounds))

    def mixture(point: Float[Array, " s"]) -> Mixtures:
        members, weights = _cheapest(rows, depths, point, negligible)
        # The members must fit under the exact point. The corners make up the rest.
        used = (weights[:, None] * take(rows, members)).sum(0)
        room = jnp.where(used > 0, point / used, 1).min().clip(max=1) * (1 - tables.share)
        members = jnp.append(members, 1 + jnp.arange(len(point), dtype=jnp.int32))
        return Mixtures(members, jnp.append(room * weights, point - room * used))

    return beliefs.map(jax.vmap(jax.vmap(mixture)), ahead)


def upper_backup(
    tables: Tables,
    beliefs: Beliefs,
    ahead: Float[Array, "n a o s"],
    mixed: Mixtures,
    bounds: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Float[Array, " n"], Int[Array, " n"]]:
    """The backup of `bounds` at each belief, the size of its terms, and the best action.

    The best is the one that may be worth most, given its rounding.
    """
    Q = dot(beliefs.rows, tables.model.R) + mixed.mean(bounds).sum(-1)
    sizes = dot(beliefs.rows, tables.reward_sizes) + mixed.mean(abs(bounds)).sum(-1)
    sizes += (ahead * abs(beliefs.at_corners(bounds))[None, None, None]).sum((2, 3))
    actions = (Q + tables.share * sizes).argmax(1).astype(jnp.int32)
    at = jnp.arange(len(Q)), actions
    return Q[at], sizes[at], actions


def losses(
    beliefs: Beliefs, ahead: Float[Array, "n o s"], mixed: Mixtures, alphas: Vectors
) -> Float[Array, "n o"]:
    """What the lower bound would gain at each successor by being mixed as the upper one is.

    Weighted by the visits of the upper bound's policy, these add up to the gap at the start.
    """
    own, later = beliefs.map(
        lambda *points: [scores(each, alphas).max(-1) for each in points], beliefs.rows, ahead
    )
    return mixed.mean(own) - later


def _cheapest(
    rows: Vectors, depths: Float[Array, " n"], point: Float[Array, " s"], negligible: Scalar
) -> tuple[Int[Array, " s"], Float[Array, " s"]]:
    """At most `s` beliefs that about fit under `point`, with the least sum of weighted `depths`."""
    n_states, u = len(point), unit_roundoff(point.dtype)
    least, mass = np.finfo(point.dtype).tiny / u, point.sum()
    scales = 1 / jnp.maximum(point / jnp.maximum(mass, least), least)
    # The largest multiple of each belief that fits. Scaled by it, no column has an entry above 1.
    fits = 1 / (rows.T * scales[:, None]).max(0)
    # A stored belief stands for itself even if that gains nothing yet, so that it gets visits.
    support = scales < 1 / faint(point.dtype)
    same = fits * scores(scales * support, rows) >= support.sum(dtype=point.dtype) * (1 - _SAME * u)
    states, slots = (jnp.arange(size, dtype=jnp.int32) for size in rows.shape[::-1])
    own = jnp.where(same, slots, len(rows)).min()
    is_same = own < len(rows)

    def pivot(old: _Basis) -> _Basis:
        best = _nearly_largest((scores(old.prices, rows) - depths) * fits)
        entering = jnp.where(is_same, own, best)
        belief, fit = take(rows, entering), take(fits, entering)
        cost = (take(depths, entering) - (old.prices * belief).sum()) * fit
        column = (old.inverse * (belief * scales * fit)[None]).sum(1)
        steps = jnp.where(column > 0, (old.amounts + _SLACK * u) / column, jnp.inf)
        leaving = lax.argmin(steps, 0, jnp.int32)
        gains = is_same | (cost < -negligible)
        swap = gains & (states == leaving)
        rate = jnp.where(gains, 1 / take(column, leaving), 0)
        row, step = rate * take(old.inverse, leaving), rate * take(old.amounts, leaving)
        return _Basis(
            jnp.where(swap, entering, old.members),
            jnp.where(swap, step, (old.amounts - step * column).clip(0)),
            jnp.where(swap[:, None], row[None], old.inverse - column[:, None] * row[None]),
            old.prices + cost * row * scales,
            old.pivots + 1,
            gains & ~is_same & (old.pivots < 2 * n_states + 4),
        )

    ones, unit = jnp.ones_like(point), jnp.eye(n_states, dtype=point.dtype)
    first = _Basis(1 + states, ones, unit, 0 * ones, jnp.int32(0), mass > 0)
    members, amounts, inverse, *_ = lax.while_loop(lambda basis: basis.going, pivot, first)
    # One step of refinement takes out the rounding that the pivots have gathered.
    fit = take(fits, members)
    missing = 1 - ((amounts * fit)[:, None] * take(rows, members)).sum(0) * scales
    weights = (amounts + (inverse * missing[None]).sum(1)) * fit * mass
    is_corner = (members >= 1) & (members <= n_states)
    return members, jnp.where((weights > least) & (weights < 2) & ~is_corner, weights, 0)


def _nearly_largest(gains: Float[Array, " n"]) -> Int[Array, ""]:
    """The index of about the largest entry, if that is positive.

    It rides in the entry's last bits, since a maximum of integers is much faster than `argmax`.
    """
    whole, mask = (
        np.dtype(f"int{8 * gains.dtype.itemsize}"),
        (1 << (len(gains) - 1).bit_length()) - 1,
    )
    keys = lax.bitcast_convert_type(gains, whole) & ~mask | jnp.arange(len(gains), dtype=whole)
    return (keys.max() & mask).astype(jnp.int32)
