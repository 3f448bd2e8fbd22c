"""What the searches for a controller of a fixed size share.

No size need be enough, so a result's `error_bound` is its distance from the fast informed bound.
Its `policy` is a `Controller`, and `alphas` holds the value of each node.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import dot, stop_gradients
from ..._numerics.xla.programs import filter_jit, jit
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._bounds.action_vectors import fast_informed_bound
from .._bounds.sweeps import reachable
from .._policies.plans import Controller, PolicyGraph, is_random
from .._policies.solution import Solution
from .chains import GraphChain
from .evaluation import errors, policy_evaluation

# `psi[x, a]` and `eta[x, a, o, x']`.
Tables = tuple[Array, Array]

_MOST_PARAMETERS = 10**8
# Ascent has settled when changing one row would gain, to first order, this share of the values.
SETTLED = 1e-3
# The values' scale is at most this many times a controller's shortfall from the best reward.
_MOST_SHORTFALLS = 30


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


def checked_sizes(pomdp: DiscretePOMDP, nodes: Any, starts: Any) -> tuple[int, int]:
    """The two counts, if so many controllers fit in memory."""
    nodes, starts = as_count("nodes", nodes), as_count("starts", starts)
    size = starts * nodes**2 * pomdp.n_actions * pomdp.n_observations
    if size > _MOST_PARAMETERS:
        raise ValueError(
            f"{starts} controllers of {nodes} nodes have {size:.3g} probabilities, past the "
            f"limit of {_MOST_PARAMETERS:.0e}."
        )
    return nodes, starts


@filter_jit
def random_tables(pomdp: DiscretePOMDP, key: PRNGKeyArray, nodes: int, starts: int) -> Tables:
    """A controller for each start, with every row uniform on its simplex."""
    shape = starts, nodes, pomdp.n_actions
    draws = jax.random.exponential(key, (*shape, pomdp.n_observations * nodes + 1), pomdp.O.dtype)
    draws += jnp.finfo(draws.dtype).tiny
    return normalised(draws[..., 0]), normalised(draws[..., 1:].reshape(*shape, -1, nodes))


def normalised(weights: Any) -> Any:
    return weights / weights.sum(-1, keepdims=True)


def value_of(tables: Tables, pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """A controller's value at the start belief."""
    return GraphChain(pomdp, [PolicyGraph(*tables)]).start_value()[0]


@jit
def value_range(pomdp: DiscretePOMDP) -> Float[Array, "2"]:
    """The value of the best reward that can be met, and its distance from that of the worst."""
    met = reachable(pomdp)[:, None]
    best, worst = pomdp.R.max(where=met, initial=-jnp.inf), pomdp.R.min(where=met, initial=jnp.inf)
    return jnp.stack([best, jnp.where(best > worst, best - worst, 1)]) / (1 - pomdp.gamma)


@jit
def value_scale(extremes: Float[Array, "2"], value: Float[Array, ""]) -> Float[Array, ""]:
    """The range of the values, without the penalties that a controller of this value avoids."""
    best, spread = extremes
    shortfall = jnp.maximum(best - value, SETTLED * abs(best))
    return jnp.where(shortfall > 0, jnp.minimum(spread, _MOST_SHORTFALLS * shortfall), spread)
