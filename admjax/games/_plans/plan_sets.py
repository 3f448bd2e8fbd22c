"""Sets of conditional plans that share their subplans, and their joint values, on the host."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from ...core._pytrees import stored_as
from ...pomdps import ConditionalPlan, Controller
from ...pomdps._policies import END
from .host_game import HostGame, count_text, distinct, require_size

Values = Float[np.ndarray, "*plans payee s"]
Nodes = Int[np.ndarray, " n"] | Sequence[int]


@stored_as("games.Layer")
class Layer(NamedTuple):
    """One player's nodes at one step. `successors` point into the layer of the next step."""

    actions: Int[np.ndarray, " node"]
    successors: Int[np.ndarray, "node o"]


# A layer for each step, from the first. Each node of the first layer is one plan.
Plans = list[Layer]


def candidates(n_actions: int, n_observations: int, subplans: int) -> Layer:
    """Every action with every choice of a subplan for each observation, in row-major order."""
    rest, digits = np.arange(n_actions * subplans**n_observations), []
    for _ in range(n_observations):
        rest, digit = np.divmod(rest, subplans)
        digits.append(digit)
    return Layer(rest, np.stack(digits[::-1], 1))


def chosen(layer: Layer, nodes: Nodes) -> Layer:
    return Layer(layer.actions[np.asarray(nodes)], layer.successors[np.asarray(nodes)])


def selected(plans: Plans, roots: Nodes) -> Plans:
    """The plans at `roots`, without the nodes that they never reach."""
    layers = []
    for layer in plans:
        actions, successors = chosen(layer, roots)
        roots, places = np.unique(successors, return_inverse=True)
        layers.append(Layer(actions, places.reshape(successors.shape)))
    return layers


def joined(first: Plans, second: Plans) -> Plans:
    """The plans of `first` and then those of `second`, with equal subplans shared."""
    layers, places, offset = [], np.zeros(1, int), 0
    for one, other in zip(reversed(first), reversed(second), strict=True):
        successors = places[np.concatenate([one.successors, other.successors + offset])]
        rows = np.column_stack([np.concatenate([one.actions, other.actions]), successors])
        places, firsts = distinct(row.tobytes() for row in rows)
        rows, offset = rows[firsts], len(one.actions)
        layers.append(Layer(rows[:, 0], rows[:, 1:]))
    return layers[::-1]


def no_steps(tables: HostGame) -> Values:
    """The values when no step is left."""
    return np.zeros((*[1] * tables.n_players, len(tables.R), tables.n_states))


def backup(
    tables: HostGame,
    layers: Sequence[Layer],
    later: Values,
    belief: Float[np.ndarray, " s"] | None = None,
) -> Values:
    """The values of every joint node of `layers`. With `belief`, that is the only state."""
    counts = [len(layer.actions) for layer in layers]
    shape = *counts, len(tables.R), tables.n_states if belief is None else 1
    require_joint_plans(counts, shape[-2] * shape[-1])
    values = np.empty(shape)
    for joint, action in enumerate(np.ndindex(*tables.n_actions)):
        nodes = [
            np.flatnonzero(layer.actions == a) for layer, a in zip(layers, action, strict=True)
        ]
        if not all(map(len, nodes)):
            continue
        branches = [layer.successors[own].T for layer, own in zip(layers, nodes, strict=True)]
        subplans = itertools.starmap(np.ix_, itertools.product(*branches))
        rewards = tables.R[..., joint]
        if belief is None:
            parts = (later[at] * o for at, o in zip(subplans, tables.O[joint].T, strict=True))
            seen = np.asarray(sum(parts))
            future = (seen.reshape(-1, tables.n_states) @ tables.T[joint].T).reshape(seen.shape)
        else:
            rewards, spread = rewards @ belief[:, None], tables.forward(joint, belief[None])[0]
            future = sum((later @ o[:, None])[at] for at, o in zip(subplans, spread, strict=True))
        values[np.ix_(*nodes)] = rewards + tables.gamma * future
    return values


def payoffs(tables: HostGame, plans: Sequence[Plans]) -> Float[np.ndarray, "payee ..."]:
    """The value of every joint plan at the start."""
    first, *rest = zip(*plans, strict=True)
    later = no_steps(tables)
    for layers in reversed(rest):
        later = backup(tables, layers, later)
    return np.moveaxis(backup(tables, first, later, tables.start)[..., 0], -1, 0)


def require_joint_plans(counts: Sequence[int], numbers_each: int) -> None:
    """Refuse a table of joint plans that would not fit."""
    require_size(
        math.prod(counts) * numbers_each,
        f"Valuing {' x '.join(map(count_text, counts))} joint plans",
        "Shorten the horizon, or use solve, which lists no plans.",
    )


def as_plan(plans: Plans, root: int = 0) -> ConditionalPlan:
    """One of the plans, as an agent."""
    return ConditionalPlan(*_graph(selected(plans, [root])))


def as_agent(plans: Plans, weights: ArrayLike, n_actions: int) -> ConditionalPlan | Controller:
    """An agent that draws one of the plans by `weights`, and follows it."""
    weights = np.asarray(weights)
    support = np.flatnonzero(weights > 0)
    if len(support) == 1:
        return as_plan(plans, support[0])
    actions, successors = _graph(selected(plans, support))
    count, n_observations = len(actions) + 1, successors.shape[1]
    require_size(count**2 * n_actions * n_observations, "This mixture of plans", "Shorten them.")
    psi = np.eye(n_actions)[np.append(0, actions)]
    eta = np.eye(count)[np.vstack([successors[:1], successors]) + 1][:, None].repeat(n_actions, 1)
    # A new first node draws the action, and then a subplan among the plans that begin with it.
    # The end of a plan leads back to that node.
    roots = slice(1, len(support) + 1)
    mass = weights[support, None] / weights[support].sum(dtype=float) * psi[roots]
    psi[0] = mass.sum(0)
    used = psi[0] > 0
    eta[0, used] = np.einsum("pa,pox->aox", mass[:, used] / psi[0, used], eta[roots, 0])
    return Controller(psi, eta)


def _graph(plans: Plans) -> Layer:
    """All the layers as one."""
    ends = np.cumsum([len(layer.actions) for layer in plans])
    successors = [layer.successors + end for layer, end in zip(plans[:-1], ends, strict=False)]
    successors.append(np.full(plans[-1].successors.shape, END))
    return Layer(np.concatenate([layer.actions for layer in plans]), np.concatenate(successors))
