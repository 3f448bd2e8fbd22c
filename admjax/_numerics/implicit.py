"""Derivatives of fixed points by the implicit function theorem, in both modes and any order."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from .arrays import unit_roundoff

Vector = Float[Array, " n"]
Linear = Callable[[Vector], Vector]
# Solves `A x = b` given the product with `A`, `b`, and whether `A` is the transposed system.
LinearSolver = Callable[[Linear, PyTree, bool], PyTree]

_BLOCK = 8
_MOST_BLOCKS = 10**7


@eqx.filter_custom_jvp
def with_derivatives(
    inputs: PyTree, known: PyTree, values: PyTree, *, expression: Callable[..., PyTree]
) -> PyTree:
    """`values`, differentiated as if they were `expression(inputs, known, values)`.

    `expression` is not even traced unless a derivative is taken. `known` is held constant.
    """
    return values


@with_derivatives.def_jvp
def _with_derivatives_jvp(
    primals: Any, tangents: Any, *, expression: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    inputs, known, values = primals
    _, tangent = eqx.filter_jvp(lambda x: expression(x, known, values), (inputs,), (tangents[0],))
    return with_derivatives(*primals, expression=expression), tangent


def root(function: Callable[[PyTree], PyTree], found: PyTree, solver: LinearSolver) -> PyTree:
    """`found`, a root of `function`, made differentiable in whatever `function` closes over."""

    def solve_tangent(jacobian: Linear, b: PyTree) -> PyTree:
        return lax.custom_linear_solve(
            jacobian, b, lambda A, b: solver(A, b, False), lambda A, b: solver(A, b, True)
        )

    return lax.custom_root(function, found, lambda _, guess: guess, solve_tangent)


def series_solve(A: Linear, b: Vector, transposed: bool, deflation: Float[Array, ""]) -> Vector:
    """Solve `A x = b` for `A = I - M`, with `M` a contraction, by the series `b + M b + ...`.

    The terms shrink without a rounding floor. If `A` maps constants to `1 / deflation` of
    themselves, that slowest mode is solved outright; otherwise pass 0. NaN if it never settles.
    """
    of_ones = A(jnp.ones_like(b))
    goal = max(1e-9, unit_roundoff(b.dtype)) * _norm(b, transposed)

    def add_term(_: Any, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        x, term = carry
        return x + term, term - A(term)

    def block(carry: tuple[Vector, Vector, Array]) -> tuple[Vector, Vector, Array]:
        x, term, blocks = carry
        level = deflation * term.mean()
        return *lax.fori_loop(0, _BLOCK, add_term, (x + level, term - level * of_ones)), blocks + 1

    x, term, _ = lax.while_loop(
        lambda carry: (_norm(carry[1], transposed) > goal) & (carry[2] < _MOST_BLOCKS),
        block,
        (jnp.zeros_like(b), b, jnp.int32(0)),
    )
    return jnp.where(_norm(term, transposed) <= goal, x, jnp.nan)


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
