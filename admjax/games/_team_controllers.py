"""The best joint controller of a fixed size, by enumeration or by gradient ascent."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._numerics.arrays import to_device
from .._numerics.control import select
from .._numerics.xla.programs import jit
from ..core._errors import as_count, as_real
from ..core._interfaces import require_problem
from ..models import DecPOMDP
from ..pomdps import Controller
from ..pomdps._controllers import Controllers, all_controllers
from . import _joint_values as joint
from ._host import Tables, concrete, require_room
from ._joint_values import Machine
from ._lookahead import ceiling
from ._team_solution import TeamSolution

# An enumeration is refused past this many joint controllers, times their unknowns squared.
_MOST_WORK = 10**10
_BATCH_NUMBERS = 2**20

# The numbers of nodes, actions and observations of each controller that is searched.
Sizes = tuple[tuple[int, int, int], ...]


def controller_enumeration(
    team: DecPOMDP,
    *,
    nodes: int | Sequence[int],
    identical: bool = False,
    horizon: int | None = None,
) -> TeamSolution:
    """The best of all deterministic joint controllers of one size (book, section 27.6).

    `error_bound` compares it with every policy of any size, by a bound that is often loose.
    `iterations` counts the joint controllers tried, each under one numbering of its nodes. They are
    listed on the host, where the bound is found too.

    Args:
        team: The model.
        nodes: The number of nodes, for all players or for each.
        identical: Whether all players use the same controller.
        horizon: The number of steps; by default the model's own, or unlimited.

    Example:
        >>> import admjax as adm
        >>> hiker = adm.problems.lost_hiker()
        >>> best = adm.games.controller_enumeration(hiker, nodes=3, identical=True)
        >>> round(float(best.value), 2), best.policy[0].actions.tolist()
        (38.74, [0, 1, 2])
    """
    sizes, horizon = _checked(team, nodes, identical, horizon)
    copies = team.n_players // len(sizes)
    unknowns = math.prod(x for x, _, _ in sizes * copies) * team.n_states
    most = min(_MOST_WORK // unknowns**2, 10**7)
    listed = [own for size in sizes if (own := all_controllers(*size, most)) is not None]
    count = math.prod(own.size for own in listed)
    if len(listed) < len(sizes) or count > most:
        amount = f"{count:,}" if len(listed) == len(sizes) else "too many"
        raise ValueError(
            f"There are {amount} joint controllers, past the limit of {most:,} at this size. Use "
            "fewer nodes, or controller_gradient_ascent."
        )
    tables = Tables(team, DecPOMDP)
    batch = max(1, _BATCH_NUMBERS // (unknowns**2 + tables.O.size * team.n_states))
    values = np.asarray(_enumerate(concrete(team), listed, horizon, min(batch, count)))
    slack = 64 * tables.precision * abs(values.max())
    best = int(np.argmax(values >= values.max() - slack))
    policy = tuple(Controller(*arrays) for arrays in _decoded(best, listed))
    return _solution(team, tables, policy * copies, horizon, count)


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
    sizes, horizon = _checked(team, nodes, identical, horizon)
    copies, starts = team.n_players // len(sizes), as_count("starts", starts)
    iterations, rate = (
        as_count("iterations", iterations),
        as_real("learning_rate", learning_rate, above=0),
    )
    size = joint.backup_size(team, [(x, a) for x, a, _ in sizes * copies])
    require_room(size, "Evaluating controllers of this size", "Use fewer nodes.")
    tables = Tables(team, DecPOMDP)
    unknowns = math.prod(x for x, _, _ in sizes * copies) * team.n_states
    batch = max(1, _BATCH_NUMBERS // (size + unknowns**2 + tables.O.size * team.n_states))
    keys = jax.random.split(key, starts)
    best = _optimize(concrete(team), keys, iterations, rate, sizes, horizon, min(batch, starts))
    policy = tuple(Controller(*arrays) for arrays in best)
    return _solution(team, tables, policy * copies, horizon, iterations)


def _checked(
    team: DecPOMDP, nodes: Any, identical: bool, horizon: int | None
) -> tuple[Sizes, int | None]:
    require_problem(team, DecPOMDP)
    horizon = team.horizon if horizon is None else as_count("horizon", horizon)
    joint.require_discount(concrete(team), horizon)
    counts = [as_count("nodes", x) for x in (nodes if np.ndim(nodes) else [nodes] * team.n_players)]
    if len(counts) != team.n_players:
        raise ValueError(f"nodes must be one number, or one for each of {team.n_players} players.")
    sizes = tuple(zip(counts, team.n_actions, team.n_observations, strict=True))
    if identical and len(set(sizes)) > 1:
        raise ValueError(
            f"Identical controllers need equal numbers of nodes, actions and observations: {sizes}."
        )
    return sizes[:1] if identical else sizes, horizon


def _solution(
    team: DecPOMDP, tables: Tables, policy: tuple[Controller, ...], horizon: int | None, count: int
) -> TeamSolution:
    found = joint.evaluate_controllers(team, policy, horizon=horizon)
    value, error = concrete((found.value, found.error_bound))
    gap = to_device(ceiling(tables, horizon) - float(value) + float(error), tables.dtype)
    return TeamSolution(policy, found.value, gap, to_device(count, np.int32), found.converged)


def _value(team: DecPOMDP, machines: list[Machine], horizon: int | None) -> Float[Array, ""]:
    machines = machines * (team.n_players // len(machines))
    return joint.start_value(team, joint.values(team, machines, horizon))[0]


def _decoded(index: Any, listed: list[Controllers]) -> list[tuple[Any, Any]]:
    """Each player's tables in a joint controller. The last player's change fastest."""
    tables = []
    for own in reversed(listed):
        index, digit = divmod(index, own.size)
        tables.append(own.tables(digit))
    return tables[::-1]


def _in_batches(function: Any, items: Array, batch: int) -> Any:
    """`lax.map` over whole batches, so that no remainder is compiled on its own."""
    count = len(items)
    padded = items[jnp.arange(math.ceil(count / batch) * batch).reshape(-1, batch) % count]
    results = lax.map(jax.vmap(function), padded)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)


@functools.partial(jit, static_argnums=(2, 3))
def _enumerate(team: DecPOMDP, listed: list[Controllers], horizon: int | None, batch: int) -> Array:
    def value(index: Array) -> Array:
        machines = [
            Machine(jnp.ones((len(actions), 1), team.gamma.dtype), actions[:, None], moves[:, None])
            for actions, moves in _decoded(index, listed)
        ]
        return _value(team, machines, horizon)

    count = math.prod(own.size for own in listed)
    return _in_batches(value, jnp.arange(count, dtype=jnp.int32), batch)


@functools.partial(jit, static_argnums=(4, 5, 6))
def _optimize(
    team: DecPOMDP,
    keys: PRNGKeyArray,
    iterations: int,
    rate: Array,
    sizes: Sizes,
    horizon: int | None,
    batch: int,
) -> list[tuple[Array, Array]]:
    dtype = team.gamma.dtype
    shapes = [shape for x, a, o in sizes for shape in ((x, a), (x, a, o, x))]
    ends = np.cumsum(list(map(math.prod, shapes)))
    adam, least = optax.adam(rate.astype(dtype), b2=0.9), jnp.finfo(dtype).tiny

    def controllers(logits: Array, certain: Array) -> list[tuple[Array, Array]]:
        tables = map(jnp.reshape, jnp.split(logits, ends[:-1]), shapes)
        rows = [
            jnp.where(
                certain, jax.nn.one_hot(t.argmax(-1), t.shape[-1], dtype=dtype), jax.nn.softmax(t)
            )
            for t in tables
        ]
        return list(zip(rows[::2], rows[1::2], strict=True))

    def value(logits: Array, certain: Array) -> Array:
        pairs = controllers(logits, certain)
        machines = [Machine(psi, jnp.indices(psi.shape)[1], eta) for psi, eta in pairs]
        return _value(team, machines, horizon)

    def step(count: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        # The last step values the rounded controller, so that one program serves for both.
        logits, state, best, best_logits, best_certain = carry
        certain = count == iterations
        earned, slope = jax.value_and_grad(value)(logits, certain)
        better = earned >= best
        kept = select(better, (earned, logits, certain), (best, best_logits, best_certain))
        # Slopes count against the present value, so that a penalty once shed slows nothing.
        change, state = adam.update(
            -slope / jnp.maximum(abs(earned), abs(slope).max() + least), state
        )
        return logits + change, state, *kept

    def climb(key: PRNGKeyArray) -> tuple[Array, ...]:
        logits = 2 * jax.random.normal(key, (ends[-1],), dtype)
        first = logits, adam.init(logits), jnp.array(-jnp.inf, dtype), logits, jnp.bool_(False)
        return lax.fori_loop(0, iterations + 1, step, first)[2:]

    earned, logits, certain = _in_batches(climb, keys, batch)
    return controllers(logits[earned.argmax()], certain[earned.argmax()])
