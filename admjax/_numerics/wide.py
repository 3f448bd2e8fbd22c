"""Probabilities with exponents of their own, and how a plain vector of floats holds them.

Unlike logarithms, such numbers lose no digits to a large exponent, and keep the derivative at an
exact zero.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

# Lower than any true exponent, yet two of them add up without wrapping.
LOWEST = -(2**29)
# The lowest powers of two that a float has stand for all smaller probabilities. The very last are
# left unused, as room for derivatives.
_PACKED_POWERS, _SPARE_POWERS = 20, 4
# Keeps the first packed power from being spent on a few halvings.
_OFFSET = 256


class Wide(NamedTuple):
    """`mantissa * 2**exponent`. The mantissa is from 1 to 2, or else both are 0."""

    mantissa: Float[Array, "..."]
    exponent: Int[Array, "..."]

    def at_scale(self, exponent: Any) -> Float[Array, "..."]:
        """The number in units of `2**exponent`."""
        return self.mantissa * capped_power(self.exponent - exponent, self.mantissa.dtype)

    def rank(self) -> Int[Array, "..."]:
        """The exponent, with zeros below all else."""
        return jnp.where(self.mantissa != 0, self.exponent, 2 * LOWEST)

    def log(self) -> Float[Array, "..."]:
        """The natural logarithm."""
        zero, powers = self.mantissa == 0, self.exponent.astype(self.mantissa.dtype)
        # Just below 1, the two terms would cancel.
        high = (self.mantissa > 1.5).astype(powers.dtype)
        logs = jnp.log(jnp.where(zero, 1, self.mantissa / (1 + high)))
        return jnp.where(zero, -jnp.inf, logs + (powers + high) * math.log(2))


def widened(values: Float[Array, "..."], exponent: Any = 0) -> Wide:
    """`values * 2**exponent`."""
    info = np.finfo(values.dtype)
    own = (_bits(abs(values)) >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)
    shift = jnp.where(values != 0, own, -jnp.maximum(exponent, LOWEST))
    power = power_of_two(jnp.clip(-shift, info.minexp - 1, info.maxexp - 2), info)
    return Wide(values * power, jnp.where(values != 0, jnp.maximum(exponent + own, LOWEST), 0))


def packed(number: Wide) -> Float[Array, "..."]:
    """Probabilities as floats. Those below `least_unpacked` are on a log scale, and never 0.

    The bits of such an entry fall as those of its count of halvings rise, so it keeps its order,
    and as many digits as a logarithm would.
    """
    dtype = number.mantissa.dtype
    edge, small = _edge(dtype), (number.mantissa > 0) & (number.exponent < _edge(dtype))
    mantissa = jnp.where(small, number.mantissa, 1)
    fixed = lax.stop_gradient(mantissa)
    halvings = (edge + _OFFSET - number.exponent).astype(dtype) - jnp.log2(fixed)
    most = _OFFSET * 2.0 ** (_PACKED_POWERS - _SPARE_POWERS)
    code = _reflected(jnp.clip(halvings, _OFFSET, most))
    # An entry's relative change is that of its probability.
    return jnp.where(small, code * (1 + (mantissa - fixed) / fixed), number.at_scale(0))


def unpacked(values: Float[Array, "..."]) -> Wide:
    """The inverse of `packed`."""
    plain, small = widened(values), (values > 0) & (values < least_unpacked(values.dtype))
    halvings = _reflected(jnp.where(small, values, least_unpacked(values.dtype)))
    whole, fixed = jnp.ceil(halvings), lax.stop_gradient(plain.mantissa)
    change = (plain.mantissa - fixed) / jnp.where(small, fixed, 1)
    return Wide(
        jnp.where(small, jnp.exp2(whole - halvings) * (1 + change), plain.mantissa),
        jnp.where(small, _edge(values.dtype) + _OFFSET - whole.astype(jnp.int32), plain.exponent),
    )


def least_unpacked(dtype: Any) -> float:
    """The least probability that `packed` leaves as it is: 1.2e-32 in float32."""
    return 2.0 ** _edge(dtype)


def capped_power(exponent: Any, dtype: Any) -> Any:
    """`2**exponent` as a scale. Only zeros need a large one, whose slope the cap keeps finite."""
    info = np.finfo(dtype)
    return power_of_two(exponent.clip(info.minexp - 1, info.maxexp - 32), info)


def power_of_two(exponent: Any, info: np.finfo) -> Any:
    """Exact, and 0 one step below the smallest normal number."""
    return ((exponent + (info.maxexp - 1)).astype(f"int{info.bits}") << info.nmant).view(info.dtype)


def _edge(dtype: Any) -> int:
    return int(np.finfo(dtype).minexp) + _PACKED_POWERS


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(values), f"int{8 * values.dtype.itemsize}")


def _reflected(values: Array) -> Array:
    """Swaps `_OFFSET` with `least_unpacked`, and each float above one with one below the other."""
    ends = np.array([_OFFSET, least_unpacked(values.dtype)], values.dtype)
    total = ends.view(f"int{8 * ends.itemsize}").sum(dtype=f"int{8 * ends.itemsize}")
    return lax.bitcast_convert_type(total - _bits(values), values.dtype)
