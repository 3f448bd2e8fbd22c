"""The exact values of joint plans and controllers, with their checks and their error bound."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import array_module, dot, is_traced, stop_gradients, unit_roundoff
from ..._numerics.implicit import nan_unless
from ..._numerics.xla.programs import jit
from ...core import Agent, RandomPolicy, TablePolicy
from ...core._errors import as_count, raise_if
from ...core._interfaces import require_problem
from ...core._pytrees import summary
from ...models import POMG, DecPOMDP
from ...pomdps import ConditionalPlan, Controller
from ...pomdps._controllers import GraphChain
from ...pomdps._policies import PolicyGraph, is_random
from .._common.arguments import agents_of
from .host_game import require_size


class Evaluation(eqx.Module):
    """What a joint policy earns in a `POMG`. A `DecPOMDP` has one value, and no player axis.

    Attributes:
        U: By `[player, node 1, node 2, ..., s]`; with a horizon, when all steps are left. A plan
            that ends before then starts again.
        value: Each player's value at the start distribution, with everyone in node 0.
        error_bound: A true bound on the rounding error in both.
        converged: Whether the model and the policies were valid.
    """

    U: Float[Array, "..."]
    value: Float[Array, "*player"]
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def evaluate_controllers(
    game: POMG, policy: Sequence[Any], *, horizon: int | None = None, throw: bool = True
) -> Evaluation:
    """`policy_evaluation`, for a game with a hidden state."""
    graphs, horizon = as_graphs(game, policy, horizon)
    require_discount(game, horizon)
    size = backup_size(game, [graph.actions.shape for graph in graphs])
    require_size(size, "Evaluating these policies", "Use rollout.")
    result = _evaluate(game, graphs, horizon)
    message = (
        "The model or a policy is not valid: every row must be a distribution, every index in "
        "range, every reward finite, every branch of a plan as long as the horizon, and gamma "
        "below 1 unless there is a horizon."
    )
    if throw:
        raise_if(~result.converged, lambda: message)
    return result


def as_graphs(game: POMG, policy: Any, horizon: int | None) -> tuple[list[PolicyGraph], int | None]:
    """Each player's policy in one form, and the number of steps to play."""
    require_problem(game, POMG)
    agents = agents_of(game, policy)
    horizon = game.horizon if horizon is None else as_count("horizon", horizon)
    if lengths := [agent.depth for agent in agents if isinstance(agent, ConditionalPlan)]:
        horizon = min(lengths) if horizon is None else horizon
        if horizon > min(lengths):
            raise ValueError(f"A plan covers {min(lengths)} steps, but the horizon is {horizon}.")
    return [_as_graph(game, *each) for each in enumerate(agents)], horizon


def require_discount(game: POMG, horizon: int | None) -> None:
    """Refuse an endless sum that is not discounted."""
    if horizon is None and not is_traced(game.gamma) and float(game.gamma) == 1:
        raise ValueError("With gamma=1 the rewards never end. Pass horizon=, or lower gamma.")


def backup_size(game: POMG, shapes: Sequence[tuple[int, ...]]) -> int:
    """How many numbers a backup holds, for graphs whose tables of actions have these shapes."""
    outcomes = game.n_states * math.prod(game.n_observations)
    return math.prod(map(math.prod, shapes)) * outcomes * len(game._rewards)


@functools.partial(jit, static_argnums=2)
def _evaluate(game: POMG, graphs: list[PolicyGraph], horizon: int | None) -> Evaluation:
    valid = game._is_valid() & ((game.gamma < 1) | (horizon is not None))
    for graph, n_actions in zip(graphs, game.n_actions, strict=True):
        valid &= _is_valid(graph, n_actions, horizon)
    # Without a discount, the series of a model that is not valid would never end.
    game = eqx.tree_at(lambda game: game.gamma, game, game.gamma * valid)
    chain = GraphChain(game, graphs)
    U = nan_unless(valid, chain.values(horizon))
    bound = _error_bound(stop_gradients(chain), stop_gradients(U), horizon)
    value, U = dot(game.start, U[(0,) * game.n_players]), jnp.moveaxis(U, -1, 0)
    if isinstance(game, DecPOMDP):
        value, U = value[0], U[0]
    valid &= jnp.isfinite(U).all()
    return Evaluation(U, value, jnp.where(valid, bound, jnp.inf), valid)


def _error_bound(chain: GraphChain, U: Array, horizon: int | None) -> Float[Array, ""]:
    game: Any = chain.model
    terms = sum(factor.shape[-1] for factor in game._factors) + math.prod(game.n_observations) + 8
    for graph in chain.graphs:
        terms += math.prod(graph.actions.shape[1:]) + graph.n_nodes * is_random(graph.successors)
    unit, reward = 2 * unit_roundoff(U.dtype), chain.rewards(abs(game._rewards)).max()
    at_start = unit * game.n_states * abs(U).max()
    if horizon is not None:
        steps = jnp.minimum(horizon, 1 / (1 - game.gamma))
        return unit * terms * reward * steps**2 + at_start
    residual = abs(chain.rewards() + chain.ahead(U) - U).max()
    return (residual + unit * terms * (reward + abs(U).max())) / (1 - game.gamma) + at_start


def _is_valid(graph: PolicyGraph, n_actions: int, horizon: int | None) -> Bool[Array, ""]:
    """With a horizon a graph may end, as a plan does, though not before the last step."""
    successors = graph.successors
    if horizon is None or is_random(successors):
        return graph._is_valid(n_actions)
    linked = (successors >= 0) & (successors < graph.n_nodes)
    lasts = jnp.ones(graph.n_nodes, bool)
    lasts = lax.fori_loop(1, horizon, lambda _, ok: (linked & ok[successors]).all(1), lasts)
    return PolicyGraph(graph.actions, successors * linked)._is_valid(n_actions) & lasts[0]


def _as_graph(game: POMG, player: int, agent: Agent) -> PolicyGraph:
    n_actions, n_observations = game.n_actions[player], game.n_observations[player]
    if isinstance(agent, ConditionalPlan | Controller):
        actions, successors = agent.actions, agent.successors
    elif isinstance(agent, RandomPolicy):
        actions = np.full((1, n_actions), 1 / n_actions)
        successors = np.zeros((1, n_observations), int)
    elif isinstance(agent, TablePolicy):
        actions, successors = agent.table, np.indices((len(agent.table),) * 2)[1]
    else:
        raise TypeError(
            f"Player {player}'s {type(agent).__name__} has no exact value. Give a ConditionalPlan, "
            "a Controller, a RandomPolicy or a table, or use rollout."
        )
    xp, dtype = array_module(actions, successors), game.gamma.dtype
    actions, successors = xp.asarray(actions), xp.asarray(successors)
    drawn = successors.ndim == 4
    widths = {*actions.shape[1:], *successors.shape[1:2] * drawn}
    unknown = xp is np and actions.ndim == 1 and not 0 <= actions.min() <= actions.max() < n_actions
    if successors.shape[1 + drawn] != n_observations or widths - {n_actions} or unknown:
        raise ValueError(
            f"Player {player} has {n_actions} actions and {n_observations} observations, "
            f"which its {type(agent).__name__} does not fit."
        )
    return PolicyGraph(
        actions.astype(np.int32 if actions.ndim == 1 else dtype),
        successors.astype(dtype if drawn else np.int32),
    )
