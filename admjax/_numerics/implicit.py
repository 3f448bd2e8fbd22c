"""Derivatives of fixed points by the implicit function theorem, in both modes and any order."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .arrays import dot, unit_roundoff
from .xla.boundary import entry_point
from .xla.primitives import refuse_derivative

Vector = Float[Array, " n"]
Linear = Callable[[Vector], Vector]
# Solves `A x = b` given the product with `A`, `b`, and whether `A` is the transposed system.
LinearSolver = Callable[[Linear, PyTree, bool], PyTree]

_TOLERANCE = 5e-9
# An entry far below the largest may be this many times less accurate, down to the second share.
_BY_ENTRY, _DEEPEST = 20, 1e-28
_BLOCK = 8
_MOST_BLOCKS = 10**7


@eqx.filter_custom_jvp
def with_derivatives(
    inputs: PyTree,
    values: PyTree,
    known: PyTree,
    trusted: Bool[Array, ""],
    *,
    expression: Callable[..., PyTree],
) -> PyTree:
    """`values`, differentiated as if they were `expression(inputs, values, known)`.

    Only `inputs` vary, and `expression` is not even traced unless a derivative is taken. The
    derivative is NaN unless `trusted`.
    """
    # This body is differentiated only where JAX has dropped the rule below, as a `scan` does
    # before 0.12, and the second derivative would silently be wrong.
    varying = jax.tree.leaves(eqx.filter(inputs, eqx.is_inexact_array))
    return jax.tree.map(lambda x: refuse_derivative(x, *varying) if eqx.is_array(x) else x, values)


@with_derivatives.def_jvp
@entry_point
def _with_derivatives_jvp(
    primals: Any, tangents: Any, *, expression: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    inputs, values, known, trusted = primals
    _, tangent = eqx.filter_jvp(
        lambda x: expression(x, values, known), (inputs,), (nan_unless(trusted, tangents[0]),)
    )
    # Masks inside could hide the NaN of one side, so both sides carry it, for the two modes.
    return with_derivatives(*primals, expression=expression), nan_unless(trusted, tangent)


def nan_unless(condition: Bool[Array, ""], tree: PyTree) -> PyTree:
    """`tree` if `condition`, else NaN in both value and derivative."""
    return jax.tree.map(lambda x: x * jnp.where(condition, 1, jnp.nan).astype(x.dtype), tree)


def root(function: Callable[[PyTree], PyTree], found: PyTree, solver: LinearSolver) -> PyTree:
    """`found`, a root of `function`, made differentiable in whatever `function` closes over."""

    def solve_tangent(jacobian: Linear, b: PyTree) -> PyTree:
        return lax.custom_linear_solve(
            jacobian, b, lambda A, b: solver(A, b, False), lambda A, b: solver(A, b, True)
        )

    return lax.custom_root(function, found, lambda _, guess: guess, solve_tangent)


def series_solve(A: Linear, b: Vector, transposed: bool, depth: Array | float = 1) -> Vector:
    """Solve `A x = b` for `A = I - M`, with `M` a contraction, by the series `b + M b + ...`.

    The terms shrink without a rounding floor. The sum of each block is stretched, by least squares,
    to stand for the slow tail too, if that leaves a smaller term. NaN if the series never settles.

    Each entry is found on its own scale, down to `depth` times the smallest entry of `b`.
    """
    size = _norm(b, transposed)
    goal = max(_TOLERANCE, unit_roundoff(b.dtype))
    least = jnp.maximum(depth * span_of_sizes(b), _DEEPEST)

    def unsettled(x: Vector, term: Vector) -> Array:
        overall = _norm(term, transposed) > goal
        return overall | (abs(term) > _BY_ENTRY * goal * (abs(x) + least)).any()

    def add_term(_: Any, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        x, term = carry
        return x + term, term - A(term)

    def block(carry: tuple[Vector, Vector, Array]) -> tuple[Vector, Vector, Array]:
        x, term, blocks = carry
        step, left = lax.fori_loop(0, _BLOCK, add_term, (jnp.zeros_like(x), term))
        used = term - left
        stretch = dot(left, used) / dot(used, used)
        helps = _norm(left - stretch * used, transposed) < _norm(left, transposed)
        stretch = jnp.where(helps, stretch, 0)
        return x + (1 + stretch) * step, left - stretch * used, blocks + 1

    x, term, _ = lax.while_loop(
        lambda carry: unsettled(*carry[:2]) & (carry[2] < _MOST_BLOCKS),
        block,
        (jnp.zeros_like(b), b / jnp.where(size > 0, size, 1), jnp.int32(0)),
    )
    return jnp.where(_norm(term, transposed) <= goal, x * size, jnp.nan)


def span_of_sizes(x: Vector) -> Float[Array, ""]:
    """The smallest magnitude but 0, as a share of the largest."""
    return jnp.where(x == 0, 1, abs(x) / abs(x).max()).min()


def split_singular(A: Linear, b: Vector, transposed: bool) -> tuple[Vector, Vector]:
    """Write `b = limit + A x` with `A limit = 0`, for `A = I - P` and any stochastic `P`.

    `limit` is the long-run average of `b` under `P`. Half steps make periodic chains converge.
    """
    goal = max(1e-13, 8 * unit_roundoff(b.dtype)) * _norm(b, transposed)

    def half_step(_: Any, carry: tuple[Vector, ...]) -> tuple[Vector, ...]:
        # b = y + A x holds throughout, and y tends to the limit.
        y, x, _ = carry
        change = A(y) / 2
        return y - change, x + y / 2, change

    def block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        return *lax.fori_loop(0, _BLOCK, half_step, carry[:3]), carry[3] + 1

    limit, x, _, blocks = lax.while_loop(
        lambda carry: (_norm(carry[2], transposed) > goal) & (carry[3] < _MOST_BLOCKS),
        block,
        (b, jnp.zeros_like(b), b, jnp.int32(0)),
    )
    limit = jnp.where(blocks < _MOST_BLOCKS, limit, jnp.nan)
    return limit, x - blocks * (_BLOCK / 2) * limit


def _norm(x: Vector, transposed: bool) -> Float[Array, ""]:
    """The norm in which a stochastic matrix, or its transpose, does not expand."""
    return abs(x).sum() if transposed else abs(x).max()
