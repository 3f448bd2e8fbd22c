"""The one rule for ties: the lowest index that is within rounding of the best."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .arrays import AnyArray, unit_roundoff


def tie_share(dtype: Any) -> float:
    """Values that differ by at most this share of their size tie."""
    return max(8 * unit_roundoff(dtype), 1e-11)


def least_tied(best: Float[AnyArray, "..."], slack: Any = 0) -> Float[AnyArray, "..."]:
    """The least value that ties with `best`. A caller's own error may be added as `slack`."""
    xp: Any = np if isinstance(best, np.ndarray | np.generic) else jnp
    return best - tie_share(best.dtype) * xp.minimum(abs(best), np.finfo(best.dtype).max) - slack


def near_best(values: Float[AnyArray, "*rows n"], slack: Any = 0) -> Bool[AnyArray, "*rows n"]:
    """Which entries tie for the best of their row. `slack` is one number, or one for each row."""
    # A network may give half precision, whose roundoff is too wide to call a tie.
    values = values if values.dtype == np.float64 else values.astype(np.float32)
    return least_tied(values.max(-1), slack)[..., None] <= values  # pyright: ignore[reportReturnType]


def first_best(values: Float[AnyArray, "*rows n"], slack: Any = 0) -> Int[AnyArray, "*rows"]:
    """The lowest index that ties for the best of its row. NumPy input stays in NumPy."""
    return first_true(near_best(values, slack))


def best_index(values: Float[Array, "*rows n"]) -> Int[Array, "*rows"]:
    """The strictly best index of each row, for the inside of an iteration."""
    return lax.argmax(values, values.ndim - 1, jnp.int32)


def first_true(flags: Bool[AnyArray, "*rows n"]) -> Int[AnyArray, "*rows"]:
    """The lowest index that is flagged in each row, or 0 if there is none."""
    if isinstance(flags, np.ndarray):
        return flags.argmax(-1)
    # On a CPU a masked minimum is faster than `argmax`.
    width = flags.shape[-1]
    first = jnp.where(flags, lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1), width)
    first = first.min(-1)
    return jnp.where(first == width, 0, first)
