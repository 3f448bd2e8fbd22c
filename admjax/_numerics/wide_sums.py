"""Sums of products of probabilities that never underflow, in NumPy or in JAX.

Each entry has an exponent of its own, as in `wide`. Here a zero also keeps the size of its
derivative, which a long chain of products would otherwise lose.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from .arrays import array_module
from .wide import capped_power, power_of_two

# Further below than any true exponent.
_FAR = 2**29


class Number(NamedTuple):
    """`mantissa * 2**exponent`.

    A zero has the exponent that it would have if the zeros in the tables were 1, since that is
    the size of its derivative. `shadow` is the mantissa that goes with it.
    """

    mantissa: Any
    shadow: Any
    exponent: Any


def as_number(table: Any) -> Number:
    """A table of ordinary probabilities."""
    return _rescaled(table, array_module(table).where(table > 0, table, 1), np.int32(0))


def sum_of_products(left: Number, right: Number, axes: tuple[int, ...]) -> Number:
    """`(left * right).sum(axes)`."""
    product = Number(
        left.mantissa * right.mantissa, left.shadow * right.shadow, left.exponent + right.exponent
    )
    if not axes:
        return _rescaled(*product)
    scale, top = common_scale(product, axes)
    total = (product.mantissa * scale).sum(axes)
    shadow = array_module(total).where(total > 0, total, (product.shadow * scale).sum(axes))
    return _rescaled(total, shadow, top.reshape(total.shape))


def common_scale(number: Number, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """What brings entries to the exponent of the largest along some axes, and that exponent."""
    xp, exponent = array_module(number.mantissa), number.exponent
    top = xp.where(number.mantissa > 0, exponent, exponent - 2 * _FAR).max(axes, keepdims=True)
    top = xp.where(top < -_FAR, top + 2 * _FAR, top)
    return capped_power(exponent - top, number.mantissa.dtype), top


def _rescaled(mantissa: Any, shadow: Any, exponent: Any) -> Number:
    """The same number with its shadow near 1."""
    if array_module(mantissa) is np:
        shadow, shift = np.frexp(shadow)
        return Number(np.ldexp(mantissa, -shift), shadow, exponent + shift)
    info, shadow = np.finfo(mantissa.dtype), lax.stop_gradient(shadow)
    bits = lax.bitcast_convert_type(shadow, f"int{info.bits}")
    shift = (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    scale = power_of_two(-shift, info)
    return Number(mantissa * scale, shadow * scale, exponent + shift)
