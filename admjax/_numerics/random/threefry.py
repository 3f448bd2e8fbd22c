"""Counter-based random bits in plain array operations.

JAX lowers its own Threefry to a rolled loop on the CPU. Written out, XLA fuses and vectorises
it. The cipher is Threefry-2x32 with 20 rounds (Salmon et al., 2011), the same as JAX's.
"""

import functools
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from ..xla.programs import jit

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The range of `sqrt(4 - log(1 - x**2))` for the `x` that 48 bits give.
_TAIL_RANGE = 2.0, 6.17


@jit
def threefry(key: Words, counter: Words) -> Words:
    """Encrypt `counter` under `key`, elementwise with broadcasting."""
    first, second, left, right = jnp.broadcast_arrays(*key, *counter)
    schedule = (first, second, first ^ second ^ _PARITY)
    left, right = left + first, right + second
    for done in range(1, 21):
        shift = _ROTATIONS[(done - 1) % 8]
        left = left + right
        right = left ^ ((right << shift) | (right >> (32 - shift)))
        if done % 4 == 0:
            injection = done // 4
            left = left + schedule[injection % 3]
            right = right + schedule[(injection + 1) % 3] + np.uint32(injection)
    return left, right


def key_words(key: PRNGKeyArray) -> Words:
    """The 64 bits that stand for a JAX key of any implementation."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), not {key!r}.")
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise ValueError(f"key must be one key, not a batch of shape {data.shape[:-1]}; use vmap.")
    # A longer key is folded. `jax.random.bits` would not do: under `vmap`, "rbg" ignores all keys
    # but the first.
    padded = jnp.pad(data, (0, 1)) if len(data) % 2 else data
    return functools.reduce(threefry, ((padded[i], padded[i + 1]) for i in range(0, len(data), 2)))


def to_key(words: Words) -> PRNGKeyArray:
    """A JAX key made of 64 random bits."""
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def to_uniform(words: Words, dtype: Any) -> Float[Array, "..."]:
    """Uniform numbers on [0, 1). In float32, 48 bits are rounded down, so `u < 1e-9` is fair."""
    high, low = words
    if jnp.dtype(dtype) == jnp.float64:
        bits = (high.astype(jnp.uint64) << 32) | low.astype(jnp.uint64)
        return lax.bitcast_convert_type((bits >> 12) | np.uint64(0x3FF << 52), jnp.float64) - 1
    coarse, fine = _fraction(high), _fraction(low) * 2.0**-24
    nearest = coarse + fine
    bits = lax.bitcast_convert_type(nearest, jnp.int32) - (nearest - coarse > fine)
    return lax.bitcast_convert_type(bits, jnp.float32)


def to_normal(words: Words, dtype: Any) -> Float[Array, "..."]:
    """Standard normal numbers, by the inverse distribution function. They reach about 8."""
    if jnp.dtype(dtype) == jnp.float64:
        # Half a grid step keeps the argument symmetric and off -1, where the inverse is infinite.
        return 2**0.5 * lax.erf_inv(2 * to_uniform(words, dtype) - (1 - 2.0**-52))
    # `erf_inv` stops at 5.4, as its argument cannot come nearer to 1. This takes the distance.
    high, low = words
    tails = _fraction(high) + (_fraction(low) + 2.0**-25) * 2.0**-24
    least, most = _TAIL_RANGE
    depth = (2 * jnp.sqrt(4 - jnp.log(tails * (2 - tails))) - (least + most)) / (most - least)
    ratio = functools.reduce(lambda total, term: total * depth + term, _normal_polynomial())
    return ratio * jnp.where(high & 1, tails - 1, 1 - tails)


def _fraction(word: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """The first 24 bits, as a number on [0, 1)."""
    return (word >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


@functools.cache
def _normal_polynomial() -> list[float]:
    """`z / x` where `P(|Z| < z) = x`, to a millionth over `_TAIL_RANGE`. Highest power first."""

    def ratio(depth: np.ndarray) -> np.ndarray:
        x = np.sqrt(-np.expm1(4 - depth**2))
        tail = np.exp(4 - depth**2) / (1 + x) / 2
        return -np.vectorize(statistics.NormalDist().inv_cdf)(tail) / x

    fit = np.polynomial.Chebyshev.interpolate(ratio, 16, _TAIL_RANGE)
    return np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1].tolist()
