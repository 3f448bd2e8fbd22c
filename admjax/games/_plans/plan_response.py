"""One player's best plan when the others' policies are fixed. It runs on the host."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from ..._numerics.arrays import to_device
from ..._numerics.ties import first_best
from ...core._pytrees import summary
from ...models import POMG
from ...pomdps import ConditionalPlan
from ...pomdps._policies import PolicyGraph
from .._common.arguments import as_player
from .evaluation import as_graphs, evaluate_controllers
from .host_game import HostGame, concrete, distinct, keys_of, plan_horizon, require_size
from .plan_sets import Layer, Plans, as_plan, selected


class PlanResponse(eqx.Module):
    """One player's best reply to the others.

    Attributes:
        policy: Its best plan.
        value: What that earns it.
        regret: How much that exceeds the value of the policy that it had.
    """

    policy: ConditionalPlan
    value: Float[Array, ""]
    regret: Float[Array, ""]

    __repr__ = summary


def plan_response(
    game: POMG, policy: Sequence[Any], *, player: int, horizon: int | None = None
) -> PlanResponse:
    """The best plan of one player when the others keep their policies. It runs on the host.

    Args:
        game: A `POMG` or a `DecPOMDP`.
        policy: One for each player, in any form that `evaluate` takes.
        player: Who responds.
        horizon: The number of steps; by default the model's own, or that of the shortest plan.

    Example:
        >>> import admjax as adm
        >>> care, ignore = adm.problems.multicaregiver(), adm.pomdps.Controller([2], [[0, 0]])
        >>> best = adm.games.plan_response(care, (ignore, ignore), player=0, horizon=2)
        >>> round(float(best.value), 2), round(float(best.regret), 2)
        (-7.5, 4.25)
    """
    game, policy = concrete(game), concrete(policy)
    graphs, horizon = as_graphs(game, policy, horizon)
    horizon, tables = plan_horizon(game, horizon), HostGame(game)
    player = as_player(game, player)
    now = np.resize(evaluate_controllers(game, policy, horizon=horizon).value, game.n_players)
    policies = list(map(_unroll_graph, graphs, game.n_actions, itertools.repeat(horizon)))
    plan, value = best_plan(tables, policies, player)
    value, regret = (to_device(x, tables.dtype) for x in (value, max(value - now[player], 0)))
    return PlanResponse(as_plan(plan), value, regret)


class Stage(NamedTuple):
    """One step of a fixed policy.

    Attributes:
        actions: Each node's probability of each action.
        moves: For each action, the sparse matrix `[(node, observation), next node]` of the
            probability of taking it and moving on.
    """

    actions: Float[np.ndarray, "x a"]
    moves: list[Any]


class Unrolled(NamedTuple):
    """A fixed policy: the probability of each first node, and a stage for each step."""

    first: Float[np.ndarray, " x"]
    stages: list[Stage]


def unroll_plans(plans: Plans, weights: Float[np.ndarray, " plan"], n_actions: int) -> Unrolled:
    """The policy that draws one of `plans`."""
    support = np.flatnonzero(weights)
    stages = [_stage(*layer, n_actions) for layer in selected(plans, support)]
    return Unrolled(weights[support], stages)


def _unroll_graph(graph: PolicyGraph, n_actions: int, horizon: int) -> Unrolled:
    """A controller over `horizon` steps, each with only the nodes that it can be in."""
    actions, successors = np.asarray(graph.actions), np.asarray(graph.successors).clip(0)
    nodes, stages = np.zeros(1, int), []
    for _ in range(horizon):
        stage = _stage(actions[nodes], successors[nodes], n_actions)
        nodes = np.unique(np.concatenate([move.indices for move in stage.moves]))
        stages.append(Stage(stage.actions, [move[:, nodes] for move in stage.moves]))
    return Unrolled(np.ones(1), stages)


def best_plan(tables: HostGame, policies: Sequence[Unrolled], player: int) -> tuple[Plans, float]:
    """The best plan of `player` and its value. Ties go to the lowest action.

    The player faces a POMDP on the others' nodes and the state. This lists its distinct beliefs
    forwards, and then chooses backwards.
    """
    others = [policy for i, policy in enumerate(policies) if i != player]
    horizon = len(policies[player].stages)
    first = functools.reduce(np.kron, [policy.first for policy in others], np.ones(1))
    beliefs, levels = np.multiply.outer(first, tables.start)[None], []
    # The joint actions, by the player's own and then by those of the others together.
    joint = np.arange(len(tables.T)).reshape(tables.n_actions)
    joint = np.moveaxis(joint, player, 0).reshape(tables.n_actions[player], -1)
    R = tables.R[player % len(tables.R)][:, joint]
    for time in range(horizon):
        stages = [policy.stages[time] for policy in others]
        acting = functools.reduce(np.kron, [stage.actions for stage in stages], np.ones((1, 1)))
        rewards = np.tensordot(beliefs, np.einsum("xb,sab->xsa", acting, R))
        if time + 1 == horizon:
            nowhere = np.zeros((*rewards.shape, tables.n_observations[player]), int)
            levels.append((rewards, nowhere, nowhere))
            break
        mass = _spread(tables, player, stages, joint, beliefs)
        chances = mass.sum((-2, -1))
        beliefs = mass[chances > 0] / chances[chances > 0, None, None]
        places = np.zeros(chances.shape, int)
        places[chances > 0], firsts = distinct(keys_of(beliefs.reshape(len(beliefs), -1)))
        beliefs = beliefs[firsts]
        levels.append((rewards, chances, places))

    layers, best = [], np.zeros(1)
    for rewards, chances, places in reversed(levels):
        Q = rewards + tables.gamma * (chances * best[places]).sum(-1)
        best = Q.max(1)
        # The steps share the allowance for the model's own rounding.
        actions = first_best(Q, tables.tie(best, player) / (4 * horizon))
        layers.append(Layer(actions, places[np.arange(len(Q)), actions]))
    return selected(layers[::-1], [0]), float(best[0])


def _spread(
    tables: HostGame,
    player: int,
    stages: Sequence[Stage],
    joint: np.ndarray,
    beliefs: Float[np.ndarray, "n x s"],
) -> Float[np.ndarray, "n a o next_x s"]:
    """The probability of each own observation, with the others' next nodes and the next state."""
    (count, nodes, n_states), own = beliefs.shape, tables.n_observations[player]
    widths = [stage.moves[0].shape[1] for stage in stages]
    shape = count, len(joint), own, math.prod(widths), n_states
    require_size(
        max(math.prod(shape), beliefs.size * tables.O.shape[-1]),
        f"A best response from {count:,} beliefs over {nodes:,} nodes of the others",
        "Shorten the horizon.",
    )
    mass, players = np.zeros(shape), tables.n_players
    before = [len(stage.actions) for stage in stages]
    theirs = [i for i in range(players) if i != player]
    # From [belief, *nodes, *observations, s] to each other player's (node, observation) first.
    order = [axis for at, i in enumerate(theirs) for axis in (1 + at, players + i)]
    order += [0, players + player, 2 * players]
    for column, actions in enumerate(np.ndindex(*(len(stage.moves) for stage in stages))):
        moves = [stage.moves[action] for stage, action in zip(stages, actions, strict=True)]
        if not all(move.nnz for move in moves):
            continue
        for action, taken in enumerate(joint[:, column]):
            spread = tables.forward(taken, beliefs.reshape(-1, n_states))
            spread = spread.reshape(count, *before, *tables.n_observations, -1).transpose(order)
            for move in moves:
                spread = spread.reshape(move.shape[0], -1).T @ move
            mass[:, action] += spread.reshape(count, own, n_states, -1).swapaxes(2, 3)
    return mass


def _stage(actions: np.ndarray, successors: np.ndarray, n_actions: int) -> Stage:
    """A stage from some rows of the tables of a `PolicyGraph`."""
    psi = np.eye(n_actions)[actions] if actions.ndim == 1 else actions.astype(float)
    psi /= psi.sum(1, keepdims=True)
    if successors.ndim == 4:
        eta = psi[..., None, None] * (successors / successors.sum(-1, keepdims=True, dtype=float))
        by_action = eta.swapaxes(0, 1).reshape(n_actions, -1, eta.shape[-1])
        return Stage(psi, list(map(csr_array, by_action)))
    moves, shape = [], (successors.size, successors.max() + 1)
    for probs in psi.T.repeat(successors.shape[1], 1):
        rows = np.flatnonzero(probs)
        moves.append(csr_array((probs[rows], (rows, successors.ravel()[rows])), shape))
    return Stage(psi, moves)
