"""Good controllers of a fixed size (book, sections 23.3 and 23.4).

The searches find local optima, so a result's `error_bound` is its distance from the fast informed
bound. Its `policy` is a `Controller`, and `alphas` holds the value of each node.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._numerics.arrays import dot, is_traced, stop_gradients, to_device, unit_roundoff
from ..._numerics.control import select
from ..._numerics.xla.programs import filter_jit, jit
from ...core._errors import as_count, as_real
from ...models import DiscretePOMDP
from .._bounds.offline import fast_informed_bound
from .._bounds.sweeps import check_endless, reachable
from .._policies.plans import Controller, PolicyGraph, is_random
from .._policies.solution import Solution
from .chains import GraphChain
from .evaluation import errors, policy_evaluation

# `psi[x, a]` and `eta[x, a, o, x']`.
Tables = tuple[Array, Array]

MOST_PARAMETERS = 10**8
# Ascent has settled when changing one row would gain, to first order, this share of the values.
_SETTLED = 1e-3
_STEP = 4.0
# The values' scale is at most this many times a controller's shortfall from the best reward.
_MOST_STAKES = 30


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
    first = _random_tables(pomdp, key, *_checked_sizes(pomdp, nodes, starts))
    tables, settled = _ascend(stop_gradients(pomdp), first, stop_gradients(rate), count)
    return as_solution(pomdp, Controller(*tables), count, settled, throw)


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
    psi, eta = jax.device_get(_random_tables(pomdp, key, *_checked_sizes(pomdp, nodes, starts)))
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
            before, scale = scale, float(_scale(extremes, to_device(-run.fun, dtype)))
            if run.status == 1 or scale > before / 10:
                run.nit = steps
                return run

    extremes = _extremes(pomdp)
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
    tables = (to_device(_normalised(row + ~row.any(-1, keepdims=True)), dtype) for row in rows)
    counts = to_device(best.nit, jnp.int32), to_device(best.status != 1, bool)
    return as_solution(pomdp, Controller(*tables), *counts)


def as_solution(
    pomdp: DiscretePOMDP,
    controller: Controller,
    iterations: Array,
    converged: Array,
    throw: bool = True,
) -> Solution:
    """What a controller is sure to earn, and how much more any policy could."""
    earned = policy_evaluation(pomdp, controller, throw=throw)
    # The bound holds even where rounding keeps it from being tight.
    upper = fast_informed_bound(pomdp, throw=False).value
    value, gap, alphas, actions = _bracket(pomdp, controller, earned, upper)
    return Solution(value, gap, controller, alphas, actions, iterations, converged)


@jit
def _bracket(
    pomdp: DiscretePOMDP, controller: Controller, earned: Any, upper: Array
) -> tuple[Array, ...]:
    error, actions = errors(*stop_gradients((pomdp, controller, earned.alphas))), controller.actions
    at_start = dot(error[0], stop_gradients(pomdp.start))
    value = earned.value - at_start
    gap = stop_gradients(jnp.where(earned.converged, upper - value + at_start, jnp.inf))
    actions = actions.argmax(1).astype(jnp.int32) if is_random(actions) else actions
    return value, gap, earned.alphas - error, actions


def _checked_sizes(pomdp: DiscretePOMDP, nodes: Any, starts: Any) -> tuple[int, int]:
    nodes, starts = as_count("nodes", nodes), as_count("starts", starts)
    size = starts * nodes**2 * pomdp.n_actions * pomdp.n_observations
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"{starts} controllers of {nodes} nodes have {size:.3g} probabilities, past the "
            f"limit of {MOST_PARAMETERS:.0e}."
        )
    return nodes, starts


@filter_jit
def _random_tables(pomdp: DiscretePOMDP, key: PRNGKeyArray, nodes: int, starts: int) -> Tables:
    shape = starts, nodes, pomdp.n_actions
    draws = jax.random.exponential(key, (*shape, pomdp.n_observations * nodes + 1), pomdp.O.dtype)
    draws += jnp.finfo(draws.dtype).tiny
    return _normalised(draws[..., 0]), _normalised(draws[..., 1:].reshape(*shape, -1, nodes))


def _normalised(weights: Any) -> Any:
    return weights / weights.sum(-1, keepdims=True)


def _value(tables: Tables, pomdp: DiscretePOMDP) -> Float[Array, ""]:
    return GraphChain(pomdp, [PolicyGraph(*tables)]).start_value()[0]


@jit
def _extremes(pomdp: DiscretePOMDP) -> Float[Array, "2"]:
    """The value of the best reward that can be met, and its distance from that of the worst."""
    met = reachable(pomdp)[:, None]
    best, worst = pomdp.R.max(where=met, initial=-jnp.inf), pomdp.R.min(where=met, initial=jnp.inf)
    return jnp.stack([best, jnp.where(best > worst, best - worst, 1)]) / (1 - pomdp.gamma)


@jit
def _scale(extremes: Float[Array, "2"], value: Float[Array, ""]) -> Float[Array, ""]:
    """The range of the values, without the penalties that a controller of this value avoids."""
    best, spread = extremes
    stake = jnp.maximum(best - value, _SETTLED * abs(best))
    return jnp.where(stake > 0, jnp.minimum(spread, _MOST_STAKES * stake), spread)


@jit
@jax.value_and_grad
def _loss(weights: Array, pomdp: DiscretePOMDP, like: Tables) -> Float[Array, ""]:
    """Rows are weights in a box, so the simplices need no constraints of their own."""

    def row(weights: Array) -> Array:
        # The least weight counts as none, unless that would leave nothing.
        least = unit_roundoff(weights.dtype) ** 2
        return _normalised(weights - least * (weights > least).any(-1, keepdims=True))

    return -_value(jax.tree.map(row, ravel_pytree(like)[1](weights)), pomdp)


@jit
def _ascend(
    pomdp: DiscretePOMDP, first: Tables, rate: Array | None, iterations: Array
) -> tuple[Tables, Array]:
    """The best end of the climbs, and whether it is stationary."""
    extremes = _extremes(pomdp)

    def step(_: Array, carry: tuple[Tables, ...]) -> tuple[Tables, ...]:
        tables = carry[0]
        value, slopes = jax.value_and_grad(_value)(tables, pomdp)
        own = _STEP * (1 - pomdp.gamma) / _scale(extremes, value)
        size = own if rate is None else rate.astype(own.dtype)
        moved = jax.tree.map(lambda p, slope: projected(p + size * slope), tables, slopes)
        return moved, tables, value, slopes

    def climb(tables: Tables) -> tuple[Any, ...]:
        # One more step than asked for leaves the last tables' value and slopes in the carry.
        return lax.fori_loop(0, iterations + 1, step, (tables, tables, extremes[0], tables))[1:]

    tables, values, slopes = jax.vmap(climb)(first)
    tables, slopes = jax.tree.map(lambda table: table[values.argmax()], (tables, slopes))
    gains = [(g.max(-1) - (p * g).sum(-1)).max() for p, g in zip(tables, slopes, strict=True)]
    scale = _scale(extremes, values.max())
    # A model that is not valid still gets a controller that is.
    tables = select(jnp.isnan(scale), jax.tree.map(lambda table: table[0], first), tables)
    return tables, jnp.maximum(*gains) <= _SETTLED * scale


def projected(points: Float[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """The nearest distribution to each row.

    The shift is the largest, over each entry, of the mean excess of the entries at least as large.
    Rows are short, so comparing all pairs beats sorting.
    """
    points -= points.max(-1, keepdims=True)
    above = points[..., None, :] >= points[..., None]
    shifts = (jnp.where(above, points[..., None, :], 0).sum(-1) - 1) / above.sum(-1)
    return jnp.maximum(points - shifts.max(-1, keepdims=True), 0)
