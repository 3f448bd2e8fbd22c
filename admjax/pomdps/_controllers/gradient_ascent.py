"""Projected gradient ascent on a controller (book, section 23.4)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._numerics.arrays import stop_gradients, to_device
from ..._numerics.control import select
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from ...models import DiscretePOMDP
from .._checks import check_endless
from .._policies.plans import Controller
from .._policies.solution import Solution
from .fixed_size import (
    SETTLED,
    Tables,
    as_solution,
    checked_sizes,
    random_tables,
    value_of,
    value_range,
    value_scale,
)

_STEP = 4.0


def controller_gradient_ascent(
    pomdp: DiscretePOMDP,
    *,
    key: PRNGKeyArray,
    nodes: int,
    starts: int = 1,
    iterations: int = 3000,
    learning_rate: Float[ArrayLike, ""] | None = None,
    throw: bool = True,
) -> Solution:
    """Climb the exact gradient of the value at the start belief, from a random controller.

    Each step moves `psi` and `eta` together and projects each row onto its simplex. It works under
    `jit` and `vmap`. A derivative in the model holds the controller found fixed.

    Args:
        pomdp: The model.
        key: Draws each first row uniformly from its simplex.
        nodes: The size of the controller.
        starts: How many climbs to make side by side. The best is returned.
        iterations: The number of steps. `converged` tells whether they ended at a stationary point.
        learning_rate: The step size. The default is `4 (1 - gamma)**2` over the range of the
            rewards in play.
        throw: Whether a model that is not valid raises a `RuntimeError`, or gives NaN.

    Example:
        >>> import jax, admjax as adm
        >>> baby, key = adm.problems.crying_baby(), jax.random.key(0)
        >>> round(float(controller_gradient_ascent(baby, nodes=2, key=key, starts=16).value), 1)
        -24.7
    """
    pomdp = check_endless(pomdp, throw)
    rate = None if learning_rate is None else as_real("learning_rate", learning_rate, above=0)
    count = to_device(as_count("iterations", iterations, least=0), jnp.int32)
    first = random_tables(pomdp, key, *checked_sizes(pomdp, nodes, starts))
    tables, settled = _ascend(stop_gradients(pomdp), first, stop_gradients(rate), count)
    return as_solution(pomdp, Controller(*tables), count, settled, throw)


@jit
def _ascend(
    pomdp: DiscretePOMDP, first: Tables, rate: Array | None, iterations: Array
) -> tuple[Tables, Array]:
    """The best end of the climbs, and whether it is stationary."""
    extremes = value_range(pomdp)

    def step(_: Array, carry: tuple[Tables, ...]) -> tuple[Tables, ...]:
        tables = carry[0]
        value, slopes = jax.value_and_grad(value_of)(tables, pomdp)
        own = _STEP * (1 - pomdp.gamma) / value_scale(extremes, value)
        size = own if rate is None else rate.astype(own.dtype)
        moved = jax.tree.map(lambda p, slope: projected(p + size * slope), tables, slopes)
        return moved, tables, value, slopes

    def climb(tables: Tables) -> tuple[Any, ...]:
        # One more step than asked for leaves the last tables' value and slopes in the carry.
        return lax.fori_loop(0, iterations + 1, step, (tables, tables, extremes[0], tables))[1:]

    tables, values, slopes = jax.vmap(climb)(first)
    tables, slopes = jax.tree.map(lambda table: table[values.argmax()], (tables, slopes))
    gains = [(g.max(-1) - (p * g).sum(-1)).max() for p, g in zip(tables, slopes, strict=True)]
    scale = value_scale(extremes, values.max())
    # A model that is not valid still gets a controller that is.
    tables = select(jnp.isnan(scale), jax.tree.map(lambda table: table[0], first), tables)
    return tables, jnp.maximum(*gains) <= SETTLED * scale


def projected(points: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """The nearest distribution to each row.

    The shift is the largest, over each entry, of the mean excess of the entries at least as large.
    Rows are short, so comparing all pairs beats sorting.
    """
    points -= points.max(-1, keepdims=True)
    above = points[..., None, :] >= points[..., None]
    shifts = (jnp.where(above, points[..., None, :], 0).sum(-1) - 1) / above.sum(-1)
    return jnp.maximum(points - shifts.max(-1, keepdims=True), 0)
