"""Start probabilities that are too small for the model's type, as 1e-60 is for float32.

The floats just above the least normal one stand for them. Sums treat these as next to nothing, and
the exact filter reads the probability back.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.wide import Wide, widened

# Each next float stands for a 256th of a halving, down to the least float64.
_PER_HALVING, _HALVINGS = 256, 950


def encode_underflow(probs: Float[np.ndarray, " s"], dtype: Any) -> Float[np.ndarray, " s"]:
    """Probabilities of which none falls to 0 in `dtype`."""
    info = jnp.finfo(dtype)
    tiny, probs = float(info.tiny), probs.astype(float)
    small = (probs > 0) & (probs < tiny)
    steps = np.round(_PER_HALVING * np.log2(tiny / np.where(small, probs, tiny)))
    return np.where(small, tiny * (1 + steps * float(info.eps)), probs)


def decode_underflow(probs: Float[Array, " s"]) -> Wide:
    """The inverse of `encode_underflow`, to 0.2%."""
    info, (mantissa, exponent) = jnp.finfo(probs.dtype), widened(probs)
    fixed = lax.stop_gradient(mantissa)
    halvings = (fixed - 1) / (info.eps * _PER_HALVING)
    small = (exponent == info.minexp) & (halvings < _HALVINGS)
    whole = jnp.where(small, jnp.floor(halvings), 0)
    factor = jnp.where(small, jnp.exp2(whole - halvings) / fixed, 1)
    return widened(mantissa * factor, exponent - whole.astype(jnp.int32))
