"""Quantiles and maxima of Beta(wins + 1, losses + 1) distributions, by Gauss-Legendre quadrature.

The density is taken relative to its mode. Unlike the incomplete beta function, that stays
accurate in float32 after millions of pulls.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._numerics.arrays import dot

_Arms = Float[Array, " arm"]

# With x = sin(angle)**2, the density is below exp(-pulls * d**2) of its peak, d from the mode.
_REACH = math.sqrt(28)
_NEWTON_STEPS = 3
_MOST_PULLS_ON_ONE_PANEL = 200


def quantile(wins: _Arms, losses: _Arms, alpha: Float[Array, ""]) -> _Arms:
    """Newton's method on the log-odds, from formula 26.5.22 of Abramowitz and Stegun."""

    def one(wins: Array, losses: Array) -> Array:
        def mass(low: Array, high: Array, order: int) -> Array:
            nodes, weights, _ = _rule(order, low.dtype)
            width = high - low
            return width * (weights * _density(wins, losses, low + width * nodes)).sum()

        z, a, b = jax.scipy.special.ndtri(alpha), 1 / (2 * wins + 1), 1 / (2 * losses + 1)
        spread, harmonic = (z**2 - 3) / 6, 2 / (a + b)
        shift = z * jnp.sqrt(harmonic + spread) / harmonic
        shift += (b - a) * (spread + 5 / 6 - 2 / (3 * harmonic))
        odds = jnp.log((wins + 1) / (losses + 1)) + 2 * shift
        x = guess = jax.nn.sigmoid(odds)
        low, high = _around_mode(wins, losses, np.array([-1, 1], x.dtype))
        below, above = mass(low, x, 24), mass(x, high, 24)
        for _ in range(_NEWTON_STEPS):
            slope = x * (1 - x) * _density(wins, losses, x) * (1 / below + 1 / above)
            odds -= (jnp.log(below / above) - jax.scipy.special.logit(alpha)) / slope
            moved = mass(x, x := jax.nn.sigmoid(odds), 6)
            below, above = below + moved, above - moved
        # Within rounding of 0 or 1, a tail has no width to integrate over.
        return jnp.where(jnp.isfinite(x), x, guess)

    return jnp.vectorize(one)(wins, losses)


def maximum(
    wins: _Arms, losses: _Arms, available: Bool[Array, " arm"], most_pulls: int | None = None
) -> tuple[_Arms, Float[Array, ""]]:
    """Each arm's chance of the largest draw, and that draw's mean, among the available arms.

    A known bound on the total of pulls allows nodes that do not depend on the counts.
    """
    if most_pulls is not None and most_pulls <= _MOST_PULLS_ON_ONE_PANEL:
        degree = most_pulls + len(wins)
        edges, order = np.array([0, 1], wins.dtype), min(degree + 1, 8 + int(6 * degree**0.5))
    else:
        offsets = np.linspace(-1, 1, 7, dtype=wins.dtype)
        edges = jax.vmap(_around_mode, (0, 0, None))(wins, losses, offsets)
        edges, order = jnp.sort(edges.ravel()), 16
    nodes, weights, partial = _rule(order, wins.dtype)
    widths = (edges[1:] - edges[:-1])[:, None]
    x = edges[:-1, None] + widths * nodes[None]

    def distribution(wins: Array, losses: Array) -> tuple[Array, Array]:
        density: Any = widths * _density(wins, losses, x)
        masses = density * weights[None]
        panels = masses.sum(1, keepdims=True)
        below = dot(density, partial) + (panels.cumsum(0) - panels)
        return masses / panels.sum(), below / panels.sum()

    masses, below = jax.vmap(distribution)(wins, losses)
    counted = available[:, None, None]
    below = jnp.where(counted, jnp.maximum(below, jnp.finfo(below.dtype).eps), 1)
    largest = jnp.where(counted, masses / below * below.prod(0, keepdims=True), 0)
    return largest.sum((1, 2)) / largest.sum(), (largest * x[None]).sum() / largest.sum()


def _density(wins: Array, losses: Array, x: Any) -> Array:
    """The density at `x`, as a share of its peak."""
    pulls = jnp.maximum(wins + losses, 1)
    beyond = pulls * x - wins

    def term(count: Array, change: Array) -> Array:
        ratio = jnp.maximum(change / jnp.maximum(count, 1), -1)
        return jnp.where(count > 0, count * jnp.log1p(ratio), 0)

    return jnp.exp(term(wins, beyond) + term(losses, -beyond))


def _around_mode(wins: Array, losses: Array, offsets: np.ndarray) -> Array:
    """Points on either side of the mode. Those at -1 and 1 leave about 1e-12 outside."""
    angle = jnp.arctan2(jnp.sqrt(wins), jnp.sqrt(losses))
    angles = angle + _REACH * offsets / jnp.sqrt(jnp.maximum(wins + losses, 1))
    return jnp.sin(angles.clip(0, math.pi / 2)) ** 2


@functools.cache
def _rule(order: int, dtype: Any) -> tuple[Any, ...]:
    """Nodes and weights on [0, 1], and the matrix that integrates from 0 up to each node."""
    legendre = np.polynomial.legendre
    nodes, weights = legendre.leggauss(order)
    through_nodes = np.linalg.inv(legendre.legvander(nodes, order - 1))
    partial = legendre.legval(nodes, legendre.legint(through_nodes, lbnd=-1))
    return tuple((table / 2).astype(dtype) for table in (nodes + 1, weights, partial))
