"""Dense linear algebra that is safe under `vmap`."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import dot, stop_gradients
from .xla.batching import one_at_a_time
from .xla.primitives import primitive
from .xla.programs import jit


def factorise_dominant(matrix: Float[Array, "n n"]) -> Callable[[Array, bool], Array]:
    """A solver, given `sides` and `transposed`, of a system whose diagonal dominates each row.

    LAPACK swaps no rows of the transpose. So an unknown takes no rounding from those that it does
    not depend on, however large they are.
    """
    from jax.scipy.linalg import lu_factor, lu_solve

    factors = one_at_a_time(lu_factor)(stop_gradients(matrix).T)

    def solve(sides: Array, transposed: bool) -> Array:
        return one_at_a_time(functools.partial(lu_solve, trans=int(not transposed)))(factors, sides)

    return solve


def solve_dominant(matrix: Float[Array, "n n"], sides: Array) -> Array:
    """Solve one such system, as in `I - gamma P`. It is differentiable."""
    solve = factorise_dominant(matrix)
    return lax.custom_linear_solve(
        lambda x: dot(matrix, x), sides, lambda _, b: solve(b, False), lambda _, b: solve(b, True)
    )


def pseudo_inverse(
    matrix: Float[Array, "m n"], rtol: float | None = None, hermitian: bool = False
) -> Float[Array, "n m"]:
    """`jnp.linalg.pinv`."""
    return _pseudo_inverse(matrix, rtol=rtol, hermitian=hermitian)


@jit(static_argnames=("rtol", "hermitian"))
def _inverses(matrices: Array, rtol: float | None, hermitian: bool) -> Array:
    one = one_at_a_time(functools.partial(jnp.linalg.pinv, rtol=rtol, hermitian=hermitian))
    return jnp.vectorize(one, signature="(m,n)->(n,m)")(matrices)


def _inverse_change(change: Array, P: Array, A: Array) -> Array:
    """At constant rank (Golub and Pereyra, 1973). No product is as large as `m` by `m`."""
    outside, free = dot(dot(P, P.mT), change.mT), dot(dot(change.mT, P.mT), P)
    inside = dot(dot(P, change) + dot(outside, A), P) + dot(dot(P, A), free)
    return outside + free - inside


_pseudo_inverse = primitive(
    "pseudo_inverse",
    _inverses,
    shape=lambda A: (*A[:-2], A[-1], A[-2]),
    derivative=_inverse_change,
    batched=lambda matrices, axes, **options: (
        _pseudo_inverse(jnp.moveaxis(matrices[0], axes[0], 0), **options),
        0,
    ),
)
