"""Trade-offs between metrics (book, section 14.4)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Real

from .._numerics.arrays import is_traced
from .._numerics.control import in_blocks
from .._numerics.xla.programs import jit
from ..core._errors import raise_if
from ..models._checks import Table, as_array


def pareto_front(costs: Table) -> Bool[Array, " design"]:
    """Which designs no other beats: none is as low in every metric and lower in one.

    Lower is better, so negate a reward. Equal designs stand or fall together. Two metrics take a
    sort, and more take a comparison of every pair (book, section 14.4).

    Args:
        costs: By `[design, metric]`.

    Example:
        >>> import admjax as adm
        >>> adm.validation.pareto_front([[1, 4], [2, 2], [3, 3]]).tolist()
        [True, True, False]
    """
    table = as_array("costs", costs)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"costs must be a table by [design, metric], not of shape {table.shape}.")
    unknown = (table != table).any(1)
    raise_if(unknown.any(), lambda at: f"Design {at} has a cost that is NaN.", unknown.argmax())
    if not is_traced(table):
        # Ranks keep apart what float32 would round together.
        table = np.stack([np.unique_inverse(column)[1] for column in table.T], 1)
    return _front(table)


@jit
def _front(costs: Real[Any, "design metric"]) -> Bool[Array, " design"]:
    def is_beaten(design: Array, rivals: Array) -> Array:
        return (rivals <= design).all(-1) & (rivals < design).any(-1)

    if costs.shape[1] != 2:
        return ~in_blocks(lambda design: is_beaten(design[None], costs).any(), costs.size, costs)

    def lower(a: Array, b: Array) -> Array:
        return jnp.where(b[:, 1:] < a[:, 1:], b, a)

    # In sorted order, the earliest design with the least second cost so far is the one to beat.
    order = jnp.lexsort(costs.T[::-1])
    beaten = is_beaten(costs[order], lax.associative_scan(lower, costs[order]))
    return jnp.zeros(len(costs), bool).at[order].set(~beaten)
