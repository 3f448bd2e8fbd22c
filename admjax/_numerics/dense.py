"""Dense linear algebra that is safe under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from .arrays import dot, frozen
from .control import on_cpu


def factorise_dominant(matrix: Float[Array, "n n"]) -> Callable[[Array, bool], Array]:
    """A solver, given `sides` and `transposed`, of a system whose diagonal dominates each row.

    LAPACK swaps no rows of the transpose. So an unknown takes no rounding from those that it does
    not depend on, however large they are.
    """
    factors = _one_at_a_time(lu_factor)(frozen(matrix).T)

    def solve(sides: Array, transposed: bool) -> Array:
        return _one_at_a_time(functools.partial(lu_solve, trans=int(not transposed)))(
            factors, sides
        )

    return solve


def solve_dominant(matrix: Float[Array, "n n"], sides: Array) -> Array:
    """Solve one such system, as in `I - gamma P`. It is differentiable."""
    solve = factorise_dominant(matrix)
    return lax.custom_linear_solve(
        lambda x: dot(matrix, x), sides, lambda _, b: solve(b, False), lambda _, b: solve(b, True)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def pseudo_inverse(
    matrix: Float[Array, "m n"], rtol: float | None = None, hermitian: bool = False
) -> Float[Array, "n m"]:
    """`jnp.linalg.pinv`."""
    return _one_at_a_time(functools.partial(jnp.linalg.pinv, rtol=rtol, hermitian=hermitian))(
        matrix
    )


@pseudo_inverse.defjvp
def _pseudo_inverse_jvp(
    rtol: float | None, hermitian: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """At constant rank (Golub and Pereyra, 1973). No product is as large as `m` by `m`."""
    (A,), (change,) = primals, tangents
    P = pseudo_inverse(A, rtol, hermitian)
    outside, free = dot(dot(P, P.T), change.T), dot(dot(change.T, P.T), P)
    inside = dot(dot(P, change) + dot(outside, A), P) + dot(dot(P, A), free)
    return P, outside + free - inside


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Batched LAPACK calls wait for XLA's threads, and two at once can hold them all for ever."""
    if not on_cpu():
        return function
    return jax.custom_batching.sequential_vmap(lambda *arguments: function(*arguments))
