"""When an iteration should stop, and what it should show on the way."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import float_dtype, is_traced
from .._errors.arguments import as_count


class Budget(eqx.Module):
    """The limits of an iteration. Its numbers are leaves, so a new one compiles nothing.

    Attributes:
        tol: The accuracy to reach. The step gives it its meaning, and its default.
        max_seconds: A cap on running time. Only with one does a loop read the clock.
        trace: How many iterates to keep.
    """

    tol: Any = None
    max_iterations: Any = None
    max_seconds: Any = None
    progress: bool = eqx.field(static=True, default=False)
    trace: int = eqx.field(static=True, default=0)

    @classmethod
    def of(
        cls,
        *,
        tol: ArrayLike | None = None,
        max_iterations: ArrayLike | None = None,
        max_seconds: ArrayLike | None = None,
        progress: bool = False,
        trace: int = 0,
        dtype: Any = None,
    ) -> "Budget":
        """A user's options, checked. A search on the host asks for a `dtype` of float64."""
        if max_iterations is not None and not is_traced(max_iterations):
            max_iterations = np.asarray(as_count("max_iterations", max_iterations), np.int32)
        tol, max_seconds = positive("tol", tol, dtype), positive("max_seconds", max_seconds, dtype)
        return cls(tol, max_iterations, max_seconds, bool(progress), trace)

    def capped(self, iterations: ArrayLike) -> "Budget":
        """The same budget, with this cap if it has none of its own."""
        given = self.max_iterations is not None
        return self if given else dataclasses.replace(self, max_iterations=iterations)


def positive(name: str, value: Any, dtype: Any = None) -> Any:
    """An option as an array, or `None`. A traced one is left for the device to check."""
    if value is None:
        return None
    is_number = isinstance(value, int | float | np.number | np.ndarray | Array)
    if np.shape(value) != () or not (is_traced(value) or (is_number and 0 < value < np.inf)):
        raise ValueError(f"{name} must be one positive number, not {value!r}.")
    return (jnp if is_traced(value) else np).asarray(value, dtype or float_dtype())
