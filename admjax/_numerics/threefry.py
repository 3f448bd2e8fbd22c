"""Counter-based random bits in plain array operations.

JAX lowers its own Threefry to a rolled loop on the CPU. Written out, XLA fuses and vectorises
it. The cipher is Threefry-2x32 with 20 rounds (Salmon et al., 2011), the same as JAX's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from .programs import jit

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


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
    """Uniform numbers on [0, 1), made by filling the mantissa of 1.0."""
    high, low = words
    if jnp.dtype(dtype) == jnp.float64:
        bits = (high.astype(jnp.uint64) << 32) | low.astype(jnp.uint64)
        return lax.bitcast_convert_type((bits >> 12) | np.uint64(0x3FF << 52), jnp.float64) - 1
    return lax.bitcast_convert_type(((high ^ low) >> 9) | np.uint32(0x7F << 23), jnp.float32) - 1


def to_normal(words: Words, dtype: Any) -> Float[Array, "..."]:
    """Standard normal numbers, by the inverse distribution function."""
    uniform = to_uniform(words, dtype)
    # Half a grid step keeps the argument symmetric and off -1, where the inverse is infinite.
    return 2**0.5 * lax.erf_inv(2 * uniform - (1 - float(jnp.finfo(uniform.dtype).eps)))
