"""Dense linear algebra that is safe under `vmap`."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .arrays import dot, stop_gradients
from .xla.batching import one_at_a_time
from .xla.primitives import primitive
from .xla.programs import jit


def factorise_dominant(matrix: Float[Array, "n n"]) -> Callable[[Array, bool], Array]:
    """A solver, given `sides` and `transposed`, of a system whose diagonal dominates each row.

    LAPACK swaps no rows of the transpose. So an unknown takes no rounding from those that it does
    not depend on, however large they are.
    """
    factors, order = one_at_a_time(_factorised)(stop_gradients(matrix).T)

    def solve(sides: Array, transposed: bool) -> Array:
        substitute = functools.partial(_substituted, transposed=not transposed)
        return one_at_a_time(substitute)(factors, order, sides)

    return solve


def _factorised(matrix: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Int[Array, " n"]]:
    """The LU factors, and the order of their rows."""
    factors, swaps, _ = lax.linalg.lu(matrix)
    rows = jnp.arange(len(matrix), dtype=swaps.dtype)
    # JAX makes the swaps one by one, which takes longer than factorising a small matrix.
    ordered = functools.partial(lax.linalg.lu_pivots_to_permutation, swaps, len(matrix))
    return factors, lax.cond((swaps == rows).all(), lambda: rows, ordered)


def _substituted(factors: Array, order: Array, sides: Array, *, transposed: bool) -> Array:
    x = sides.reshape(len(sides), -1)
    x = x if transposed else x[order]
    for lower in (False, True) if transposed else (True, False):
        x = lax.linalg.triangular_solve(
            factors, x, left_side=True, lower=lower, transpose_a=transposed, unit_diagonal=lower
        )
    return (x.at[order].set(x) if transposed else x).reshape(sides.shape)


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
