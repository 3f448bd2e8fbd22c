"""Covariances kept as `L diag(D) L'`, with `L` unit lower triangular.

Each `D` comes out as a weighted sum of squares, so no rounding can make it negative (Thornton and
Bierman's filter). Unlike a Cholesky factor, the form has a derivative at a variance of 0.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


class Factors(NamedTuple):
    """The covariance `L diag(D) L'`. `L` need not be square."""

    L: Float[Array, "n m"]
    D: Float[Array, " m"]


def of_covariance(cov: Float[Array, "n n"]) -> Factors:
    """The factors of a semidefinite matrix. Any other gives NaN."""
    floor, rows = len(cov) * jnp.finfo(cov.dtype).eps * abs(jnp.diag(cov)), jnp.arange(len(cov))

    def eliminate(rest: Array, row: Array) -> tuple[Array, tuple[Array, Array]]:
        pivot = rest[row, row]
        used = pivot > floor[row]
        column = jnp.where(used & (rows > row), rest[row] / jnp.where(used, pivot, 1), 0)
        pivot = _zeroed(pivot, ~used) + jnp.where(pivot >= -1e3 * floor[row], 0, jnp.nan)
        return rest - jnp.outer(column, rest[row]), (column + (rows == row), pivot)

    columns, D = lax.scan(eliminate, (cov + cov.T) / 2, rows)[1]
    return Factors(columns.T, D)


def semidefinite(cov: Any) -> Float[np.ndarray, "n n"]:
    """A concrete covariance in float64, less what rounding made negative in a singular one."""
    cov = np.asarray(cov, float)
    deviations = np.sqrt(abs(np.diag(cov)))
    scales = np.outer(deviations, deviations)
    values, vectors = np.linalg.eigh((cov + cov.T) / (2 * np.where(scales > 0, scales, 1)))
    return cov - scales * ((vectors * np.minimum(values, 0)) @ vectors.T)


def triangular(wide: Factors, count: int | None = None) -> tuple[Factors, Float[Array, "n m"]]:
    """The same covariance with a triangular `L`, by Gram-Schmidt, and `L^-1 wide.L`.

    It may stop after `count` rows. The others are then regressed on those, and keep what is left.
    """
    rows, rounding = jnp.arange(len(wide.L)), 4 * jnp.finfo(wide.L.dtype).eps

    def eliminate(rest: Array, row: Array) -> tuple[Array, tuple[Array, Array]]:
        products = (rest * (rest[row] * wide.D)[None]).sum(1)
        pivot = products[row]
        used = pivot > jnp.finfo(pivot.dtype).tiny ** 0.75
        column = jnp.where(used & (rows > row), products / jnp.where(used, pivot, 1), 0)
        reduced = rest - jnp.outer(column, rest[row])
        # What a cancellation leaves is rounding, which a large weight would pass off as variance.
        reduced = _zeroed(reduced, abs(reduced) <= rounding * abs(rest))
        return reduced, (column + (rows == row), pivot)

    reduced, (columns, D) = lax.scan(eliminate, wide.L, rows[:count])
    return Factors(columns.T, D), reduced


def _zeroed(value: Array, where: Array) -> Array:
    """`value`, or 0 with the derivative of `value`."""
    return value - lax.stop_gradient(jnp.where(where, value, 0))
