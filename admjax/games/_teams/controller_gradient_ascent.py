"""A good stochastic joint controller of a fixed size, by gradient ascent."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import in_blocks, select
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from ...models import DecPOMDP
from .._plans.evaluation import backup_size
from .._plans.host_game import require_size
from .controllers import Sizes, controller_sizes, controller_solution, team_value
from .solution import TeamSolution


def controller_gradient_ascent(
    team: DecPOMDP,
    *,
    key: PRNGKeyArray,
    nodes: int | Sequence[int],
    identical: bool = False,
    horizon: int | None = None,
    starts: int = 64,
    iterations: int = 300,
    learning_rate: ArrayLike = 0.2,
) -> TeamSolution:
    """A good stochastic joint controller, from the nonlinear program of section 27.6 of the book.

    The Bellman constraints are solved exactly, and Adam climbs the value that is left from many
    random starts at once. Each result is also tried with its likeliest choices made certain. The
    optimum is local: `error_bound`, which is found on the host, compares it with every policy.
    It works under `jit` and `vmap`.

    Args:
        team: The model.
        key: For the starts.
        nodes: The number of nodes, for all players or for each.
        identical: Whether all players use the same controller.
        horizon: The number of steps; by default the model's own, or unlimited.
        starts: How many climbs to make. The best is returned.
        iterations: The steps of each climb.
        learning_rate: About how far a step moves each log-probability.
    """
    sizes, horizon = controller_sizes(team, nodes, identical, horizon)
    copies, starts = team.n_players // len(sizes), as_count("starts", starts)
    iterations = as_count("iterations", iterations)
    rate = as_real("learning_rate", learning_rate, above=0)
    size = backup_size(team, [(x, a) for x, a, _ in sizes * copies])
    require_size(size, "Evaluating controllers of this size", "Use fewer nodes.")
    unknowns = math.prod(x for x, _, _ in sizes * copies) * team.n_states
    outcomes = math.prod((*team.n_actions, *team.n_observations)) * team.n_states**2
    numbers = size + unknowns**2 + outcomes
    keys = jax.random.split(key, starts)
    best = _optimize(stop_gradients(team), keys, iterations, rate, sizes, horizon, numbers)
    return controller_solution(team, best, horizon, iterations)


@functools.partial(jit, static_argnums=(4, 5, 6))
def _optimize(
    team: DecPOMDP,
    keys: PRNGKeyArray,
    iterations: int,
    rate: Array,
    sizes: Sizes,
    horizon: int | None,
    numbers: int,
) -> list[tuple[Array, Array]]:
    dtype = team.gamma.dtype
    shapes = [shape for x, a, o in sizes for shape in ((x, a), (x, a, o, x))]
    ends = np.cumsum(list(map(math.prod, shapes)))
    adam, least = optax.adam(rate.astype(dtype), b2=0.9), jnp.finfo(dtype).tiny

    def likeliest(table: Array) -> Array:
        return jax.nn.one_hot(table.argmax(-1), table.shape[-1], dtype=dtype)

    def controllers(logits: Array, certain: Array) -> list[tuple[Array, Array]]:
        tables = map(jnp.reshape, jnp.split(logits, ends[:-1]), shapes)
        rows = [jnp.where(certain, likeliest(t), jax.nn.softmax(t)) for t in tables]
        return list(zip(rows[::2], rows[1::2], strict=True))

    def value(logits: Array, certain: Array) -> Array:
        return team_value(team, controllers(logits, certain), horizon)

    def step(count: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        # The last step values the rounded controller, so that one program serves for both.
        logits, state, best, best_logits, best_certain = carry
        certain = count == iterations
        earned, slope = jax.value_and_grad(value)(logits, certain)
        better = earned >= best
        kept = select(better, (earned, logits, certain), (best, best_logits, best_certain))
        # Slopes count against the present value, so that a penalty once shed slows nothing.
        scale = jnp.maximum(abs(earned), abs(slope).max() + least)
        change, state = adam.update(-slope / scale, state)
        return logits + change, state, *kept

    def climb(key: PRNGKeyArray) -> tuple[Array, ...]:
        logits = 2 * jax.random.normal(key, (ends[-1],), dtype)
        first = logits, adam.init(logits), jnp.array(-jnp.inf, dtype), logits, jnp.bool_(False)
        return lax.fori_loop(0, iterations + 1, step, first)[2:]

    earned, logits, certain = in_blocks(climb, numbers, keys)
    return controllers(logits[earned.argmax()], certain[earned.argmax()])
