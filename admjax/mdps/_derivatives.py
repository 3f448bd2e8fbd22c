"""Derivatives of exact values: the fixed point is differentiated with its policy held fixed."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool

from .._numerics.arrays import frozen
from .._numerics.implicit import Linear, LinearSolver, root, series_solve, split_singular
from ._kernels import Table, Values
from ._methods import Method, Soft, can_factorise, system_matrix
from ._process import PolicyTable, Process, States

# A direct solve costs the cube of the size; past this, the series is faster on most models.
_MOST_FACTORISED = 1024


class Known(NamedTuple):
    """What the solve found out, and the derivative takes as given."""

    policy: PolicyTable
    stopped: States
    converged: Bool[Array, ""]


def values(
    inputs: tuple[Process, Method], known: Known, found: tuple[Values, Table]
) -> tuple[Values, Table]:
    """`U` and `Q` as differentiable functions of the process."""
    process, method = inputs
    # Without convergence the linear system may be singular, so it is made trivial.
    stopping = process.stopping(known.stopped | ~known.converged)
    chain = stopping.under(known.policy)

    def change(U: Values) -> Values:
        if isinstance(method, Soft):
            return U - method.combine(stopping.lookahead(U), stopping)
        return U - chain.sweep(U)

    U = root(change, found[0], _linear_solver(frozen(chain))) * _nan_unless(
        known.converged, found[0]
    )
    return U, process.lookahead(U)


def gains(
    process: Process, known: Known, found: tuple[Values, Table, Values]
) -> tuple[Values, Table, Values]:
    """The bias, its `Q` and the gains as differentiable functions of the process.

    `known.stopped` says that there is a single gain. With several, the bias is not unique and its
    derivative is NaN.
    """
    U, _, gains = found
    chain = process.stopping(jnp.broadcast_to(~known.converged, U.shape)).under(known.policy)
    level = lax.stop_gradient(jnp.where(known.stopped, gains[0], 0))

    def imbalance(pair: tuple[Values, Values]) -> tuple[Values, Values]:
        # Measured from their level, equal gains add nothing when a row's sum is varied.
        gains, U = pair
        return gains - level - chain.expect(gains - level)[:, 0], gains + U - chain.sweep(U)

    def solver(A: Linear, b: tuple[Values, Values], transposed: bool) -> tuple[Values, Values]:
        """Solve `[[L, 0], [I, L]] x = b`, or its transpose, where `L = I - T` is singular."""
        order = slice(None, None, -1 if transposed else 1)

        def L(x: Values) -> Values:
            return A((x, jnp.zeros_like(x))[order])[order][0]  # pyright: ignore[reportArgumentType]

        first, second = b[order]
        _, particular = split_singular(L, first, transposed)
        limit, rest = split_singular(L, second - particular, transposed)
        return (particular + limit, rest)[order]  # pyright: ignore[reportReturnType]

    gains, U = root(imbalance, (gains, U), solver)
    gains = gains * _nan_unless(known.converged, U)
    U = (U - U[jnp.argmax(process.terminal)]) * _nan_unless(known.converged & known.stopped, U)
    return U, process.lookahead(U) - gains[:, None], gains


def _linear_solver(chain: Process) -> LinearSolver:
    if can_factorise(chain) and len(chain.R) <= _MOST_FACTORISED:
        factors = lu_factor(system_matrix(chain))
        return lambda _, b, transposed: lu_solve(factors, b, trans=int(transposed))
    deflation = jnp.where(chain.terminal.any(), 0, 1 / (1 - chain.gamma))
    return lambda A, b, transposed: series_solve(A, b, transposed, deflation)


def _nan_unless(condition: Array, like: Array) -> Array:
    return jnp.where(condition, 1, jnp.nan).astype(like.dtype)
