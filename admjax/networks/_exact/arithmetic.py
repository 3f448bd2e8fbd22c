"""Two ways to multiply and add probabilities, each in NumPy or in JAX.

`Plain` is fast. `Wide` gives each entry an exponent of its own, so that nothing underflows. Unlike
logarithms it loses no digits to a large exponent, and it keeps the derivative at an exact zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._numerics.arrays import dot
from ..._numerics.summation import accurate_sum
from ..._numerics.wide_sums import Number, as_number, common_scale, sum_of_products
from ..._numerics.xla.programs import jit
from .plan import ROWS, Scope

# The axes of two operands and of their result, numbered from 0 so that like steps trace once.
Axes = tuple[Scope, Scope, Scope]
# Below this many entries NumPy's time goes on calls, not on arithmetic.
_SMALL = 2048


def local_axes(left: Scope, right: Scope, result: Scope) -> Axes:
    number = {v: at for at, v in enumerate(sorted({*left, *right}))}.__getitem__
    return tuple(map(number, left)), tuple(map(number, right)), tuple(map(number, result))


def aligned(left: Any, right: Any, axes: Axes) -> tuple[Any, Any, Scope]:
    """Two operands that broadcast together, and the axes of their product to sum out."""
    count = len({*axes[0], *axes[1]})

    def spread(array: Any, own: Scope) -> Any:
        sizes = dict(zip(own, array.shape, strict=True))
        return array.reshape([sizes.get(axis, 1) for axis in range(count)])

    summed = tuple(axis for axis in range(count) if axis not in axes[2])
    return spread(left, axes[0]), spread(right, axes[1]), summed


def namespace(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def long_sum(terms: Any) -> Any:
    """The sum along the last axis, which may be millions of cases long."""
    return accurate_sum(terms) if isinstance(terms, jax.Array) else terms.sum(-1)


def _traced_once(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Put a function under `jit` for JAX's arrays, so that each shape is traced only once."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jit(function, static_argnums=static)

        @functools.wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            array = first[0] if isinstance(first, tuple) else first
            return (jitted if isinstance(array, jax.Array) else function)(first, *rest)

        return call

    return decorate


class Plain:
    """Ordinary floating point."""

    @staticmethod
    def lift(table: Any) -> Any:
        return table

    @staticmethod
    def contract(left: Any, right: Any, scopes: Axes) -> Any:
        axes = local_axes(*scopes)
        if namespace(left) is np and left.size + right.size < _SMALL:
            return np.einsum(left, axes[0], right, axes[1], axes[2])
        return _contract(left, right, axes, ROWS in scopes[0], ROWS in scopes[1])

    @staticmethod
    def normalized(table: Any) -> tuple[Any, Any]:
        """Each case's share of its sum, and the logarithm of that sum."""
        xp, total = namespace(table), table.sum(tuple(range(table.ndim - 1)), keepdims=True)
        possible = total > np.finfo(table.dtype).tiny ** 0.75
        total = xp.where(possible, total, 1)
        # The derivative of a quotient squares its divisor, which could underflow.
        scale = 1 / (total if xp is np else lax.stop_gradient(total))
        log_total = xp.where(possible, xp.log(total), -np.inf).reshape(-1)
        return (table * scale) / (total * scale), log_total


@_traced_once(2, 3, 4)
def _contract(left: Any, right: Any, axes: Axes, left_has_rows: bool, right_has_rows: bool) -> Any:
    xp, (ours, theirs, result) = namespace(left), axes
    if left_has_rows and not right_has_rows:
        left, right, ours, theirs = right, left, theirs, ours
    inner = [axis for axis in ours if axis not in result]
    is_product = inner and inner == [axis for axis in theirs if axis not in result]
    if is_product and not (left_has_rows and right_has_rows):
        shared = [axis for axis in ours if axis in theirs and axis in result]
        rows = [axis for axis in ours if axis not in theirs]
        columns = [axis for axis in theirs if axis not in ours]
        sizes = dict(zip((*ours, *theirs), (*left.shape, *right.shape), strict=True))

        def grouped(array: Any, own: Scope, *groups: list[int]) -> Any:
            array = array.transpose([own.index(axis) for group in groups for axis in group])
            return array.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

        product = (np.matmul if xp is np else dot)(
            grouped(left, ours, shared, rows, inner), grouped(right, theirs, shared, inner, columns)
        )
        found = [*shared, *rows, *columns]
        return product.reshape([sizes[axis] for axis in found]).transpose(np.argsort(found))
    if xp is np:
        return np.einsum(left, ours, right, theirs, result)
    left, right, summed = aligned(left, right, (ours, theirs, result))
    return (left * right).sum(summed)


class Wide:
    """Floating point with a 32-bit exponent."""

    lift = staticmethod(_traced_once()(as_number))

    @staticmethod
    def contract(left: Number, right: Number, scopes: Axes) -> Number:
        return _wide_contract(left, right, local_axes(*scopes))

    @staticmethod
    def normalized(table: Number) -> tuple[Any, Any]:
        scale, top = common_scale(table, tuple(range(table.mantissa.ndim - 1)))
        shares, log_total = Plain.normalized(table.mantissa * scale)
        return shares, log_total + top.reshape(-1).astype(scale.dtype) * math.log(2)


@_traced_once(2)
def _wide_contract(left: Number, right: Number, axes: Axes) -> Number:
    lefts, rights, summed = zip(*map(aligned, left, right, [axes] * 3), strict=True)
    return sum_of_products(Number(*lefts), Number(*rights), summed[0])
