"""The outcomes of a sparse model that do not fit its padded rows."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import is_traced
from ...core._pytrees import stored_as


@stored_as("models.Overflow")
class Overflow(eqx.Module):
    """The outcomes that a few wide rows have beyond the padded width, in row order.

    The builders make it, so that one wide row does not widen all the others.

    Attributes:
        rows: `state * n_actions + action` of each outcome.
        successors: The state that it reaches.
        probs: Its probability.
        rewards: Its reward, if the model pays by outcome.
        width: The most outcomes that one row has here.
    """

    rows: Int[Array, " n"]
    successors: Int[Array, " n"]
    probs: Float[Array, " n"]
    rewards: Float[Array, " n"] | None
    width: int = eqx.field(static=True)

    def total(self, values: Float[Array, " n"], shape: tuple[int, ...]) -> Float[Array, "s a"]:
        """The sum of `values` in each row."""
        if not is_traced(values, self.rows) and isinstance(values, np.ndarray):
            return np.bincount(self.rows, values, shape[0] * shape[1]).reshape(shape)  # pyright: ignore[reportReturnType]
        rows = shape[0] * shape[1]
        return jax.ops.segment_sum(values, self.rows, rows, indices_are_sorted=True).reshape(shape)
