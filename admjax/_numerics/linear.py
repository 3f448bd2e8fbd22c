"""Dense linear algebra that is safe under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from .arrays import dot, stop_gradients
from .xla.backend import backend_of
from .xla.programs import jit


def factorise_dominant(matrix: Float[Array, "n n"]) -> Callable[[Array, bool], Array]:
    """A solver, given `sides` and `transposed`, of a system whose diagonal dominates each row.

    LAPACK swaps no rows of the transpose. So an unknown takes no rounding from those that it does
    not depend on, however large they are.
    """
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
    return _pseudo_inverse.bind(matrix, rtol=rtol, hermitian=hermitian)


def _inverses(matrices: Array, **options: Any) -> Array:
    one = one_at_a_time(functools.partial(jnp.linalg.pinv, **options))
    return jnp.vectorize(one, signature="(m,n)->(n,m)")(matrices)


def _inverse_change(change: Array, P: Array, A: Array, **_: Any) -> Array:
    """At constant rank (Golub and Pereyra, 1973). No product is as large as `m` by `m`."""
    outside, free = dot(dot(P, P.mT), change.mT), dot(dot(change.mT, P.mT), P)
    inside = dot(dot(P, change) + dot(outside, A), P) + dot(dot(P, A), free)
    return outside + free - inside


# A `scan` would drop a `custom_jvp` before a second derivative.
_pseudo_inverse = Primitive("pseudo_inverse")
_pseudo_inverse.def_impl(jit(_inverses, static_argnames=("rtol", "hermitian")))
_pseudo_inverse.def_abstract_eval(
    lambda A, **_: A.update(shape=(*A.shape[:-2], A.shape[-1], A.shape[-2]), weak_type=False)
)
mlir.register_lowering(_pseudo_inverse, mlir.lower_fun(_inverses, multiple_results=False))
ad.defjvp2(_pseudo_inverse, _inverse_change)
batching.primitive_batchers[_pseudo_inverse] = lambda matrices, axes, **options: (
    _pseudo_inverse.bind(jnp.moveaxis(matrices[0], axes[0], 0), **options),
    0,
)


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Batched LAPACK calls wait for XLA's threads, and two at once can hold them all for ever."""
    if backend_of().platform != "cpu":
        return function
    return jax.custom_batching.sequential_vmap(lambda *arguments: function(*arguments))
