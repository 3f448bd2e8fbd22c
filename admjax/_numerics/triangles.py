"""Triangular factors of covariances, without LAPACK on the device.

Under `vmap`, LAPACK calls wait for XLA's threads, and two at once can hold them all for ever.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Matrix = Float[Array, "n n"]


def symmetric(matrix: Matrix) -> Matrix:
    """The symmetric part."""
    return (matrix + matrix.T) / 2


def square_root(cov: Matrix) -> Matrix:
    """A Cholesky factor that takes a singular covariance too, and keeps its derivative finite."""
    floor = len(cov) * jnp.finfo(cov.dtype).eps * jnp.diag(cov)

    def eliminate(rest: Matrix, index: Array) -> tuple[Matrix, Array]:
        pivot = rest[index, index]
        used = pivot > floor[index]
        column = jnp.where(used, rest[index] * jax.lax.rsqrt(jnp.where(used, pivot, 1)), 0)
        # A traced covariance that is not valid gives NaN, which the loop reports.
        column = jnp.where(pivot >= -1e3 * abs(floor[index]), column, jnp.nan)
        return rest - jnp.outer(column, column), column

    return jax.lax.scan(eliminate, symmetric(cov), jnp.arange(len(cov)))[1].T


def cholesky(cov: Any) -> Any:
    """The lower factor, in NumPy for a NumPy array."""
    if isinstance(cov, np.ndarray):
        return np.linalg.cholesky(cov)
    return jnp.tril(square_root(cov))


def solve_lower(root: Any, sides: Any) -> Any:
    """`root^-1 sides`, for a lower triangular `root` and a matrix of sides."""
    if isinstance(root, np.ndarray) and isinstance(sides, np.ndarray):
        return np.linalg.solve(root, sides)
    root, sides = jnp.asarray(root), jnp.asarray(sides, jnp.result_type(root, sides))

    def substitute(rest: Array, index: Array) -> tuple[Array, Array]:
        row = rest[index] / root[index, index]
        return rest - jnp.outer(root[:, index], row), row

    return jax.lax.scan(substitute, sides, jnp.arange(len(root)))[1]
