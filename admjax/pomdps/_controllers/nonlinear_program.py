"""The nonlinear program for a controller (book, section 23.3)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import is_traced, to_device, unit_roundoff
from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._checks import check_endless
from .._policies.plans import Controller
from .._policies.solution import Solution
from .fixed_size import (
    Tables,
    as_solution,
    checked_sizes,
    normalised,
    random_tables,
    value_of,
    value_range,
    value_scale,
)


def controller_nonlinear_program(
    pomdp: DiscretePOMDP,
    *,
    key: PRNGKeyArray,
    nodes: int,
    starts: int = 16,
    max_iterations: int = 10_000,
    throw: bool = True,
) -> Solution:
    """Maximise the value at the start belief over stochastic controllers. It runs on the host.

    The program's Bellman constraints are solved exactly for the values, which leaves `psi` and
    `eta` to L-BFGS-B, with compiled gradients.

    Args:
        pomdp: The model.
        key: Draws the first controllers.
        nodes: The size of the controller.
        starts: How many local optima to find. The best is returned.
        max_iterations: The most iterations for each.
        throw: Whether to raise a `RuntimeError` if the best used them all.

    Example:
        >>> import jax, admjax as adm
        >>> baby, key = adm.problems.crying_baby(), jax.random.key(0)
        >>> round(float(controller_nonlinear_program(baby, nodes=2, key=key).value), 1)
        -24.7
    """
    from scipy.optimize import Bounds, minimize

    check_endless(pomdp)
    if is_traced(pomdp, key):
        raise ValueError("The program runs on the host. Under jit, use controller_gradient_ascent.")
    most, dtype = as_count("max_iterations", max_iterations), pomdp.gamma.dtype
    psi, eta = jax.device_get(random_tables(pomdp, key, *checked_sizes(pomdp, nodes, starts)))
    like = psi[0], eta[0]

    def loss(weights: np.ndarray, scale: float) -> tuple[float, np.ndarray]:
        value, gradient = _loss(weights.astype(dtype), pomdp, like)
        return float(value) / scale, np.asarray(gradient, float) / scale

    def climb(weights: np.ndarray) -> Any:
        """Go on at a finer scale for as long as shedding large penalties leaves one."""
        scale, steps = float(extremes[1]), 0
        while True:
            settings = {"jac": True, "method": "L-BFGS-B", "bounds": box, "options": options}
            run = minimize(loss, weights, (scale,), **settings)
            run.fun, steps, weights = run.fun * scale, steps + run.nit, run.x
            before, scale = scale, float(value_scale(extremes, to_device(-run.fun, dtype)))
            if run.status == 1 or scale > before / 10:
                run.nit = steps
                return run

    extremes = value_range(pomdp)
    options = {"maxiter": most, "maxfun": 20 * most, "ftol": unit_roundoff(dtype), "gtol": 0}
    # The least weight keeps a row from vanishing, and is far below rounding.
    box = Bounds(unit_roundoff(dtype) ** 2, 1)
    best = min(map(climb, map(np.append, psi, eta)), key=lambda run: run.fun)
    if throw and best.status == 1:
        raise RuntimeError(
            "Not converged: raise max_iterations, or pass throw=False and read .converged."
        )
    weights = np.split(np.where(best.x > box.lb, best.x, 0) + 0.0, [like[0].size])
    rows = (part.reshape(table.shape) for part, table in zip(weights, like, strict=True))
    tables = (to_device(normalised(row + ~row.any(-1, keepdims=True)), dtype) for row in rows)
    counts = to_device(best.nit, jnp.int32), to_device(best.status != 1, bool)
    return as_solution(pomdp, Controller(*tables), *counts)


@jit
@jax.value_and_grad
def _loss(weights: Array, pomdp: DiscretePOMDP, like: Tables) -> Float[Array, ""]:
    """Rows are weights in a box, so the simplices need no constraints of their own."""

    def row(weights: Array) -> Array:
        # The least weight counts as none, unless that would leave nothing.
        least = unit_roundoff(weights.dtype) ** 2
        return normalised(weights - least * (weights > least).any(-1, keepdims=True))

    return -value_of(jax.tree.map(row, ravel_pytree(like)[1](weights)), pomdp)
