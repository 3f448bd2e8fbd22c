"""The search's nodes as what a user gets: alpha vectors over all states, or a plan."""

import numpy as np

from ..._numerics.ties import first_best, least_tied
from .._rounding import rounded
from .rounds import Bounds
from .rows import Indices, Numbers, row_numbers, spread
from .tables import SearchTables

# Dominated vectors are dropped while comparing all pairs takes at most this many steps.
_MOST_COMPARISONS = 10**8


def alpha_vectors(
    tables: SearchTables, known: Bounds, dtype: np.dtype
) -> tuple[Numbers, Indices, Indices]:
    """Vectors whose policy earns `known.lower`, their actions, and their nodes in `controller`.

    With a horizon, they are those of the first step.
    """
    n_states = len(tables.O[0])
    blind, actions = known.blind[:, :n_states], np.arange(tables.n_actions)
    if known.root is None or known.groups is None:
        vectors, actions, nodes = _undominated(rounded(blind, dtype, -1), actions)
        return vectors, actions, 1 + nodes
    _, action, successors, pool = known.root
    nodes, _ = pool.reachable(successors)
    # Outside its group a vector holds what any policy earns.
    floor = tables.down(min(min(tables.R.min(), 0) * tables.span, nodes.values.min()))

    first, later = pool.take(successors), np.zeros(tables.n_states)
    states = known.groups.members[first.groups]
    seen = tables.O[action, tables.untimed[states.indices], row_numbers(states)]
    later += np.bincount(states.indices, seen * first.values, tables.n_states)
    # The chance of leaving the groups is added up: as a difference it would keep some of the floor.
    outside = known.groups.of[:, None] != first.groups[None]
    later += floor * (tables.O[action, tables.untimed] * outside).sum(1)
    moves = tables.T[action * tables.n_states :][:n_states]
    rewards = tables.R[:n_states, action]
    root = tables.down(rewards + tables.gamma * (moves @ later), first.values, rewards)
    vectors, actions = rounded(np.vstack([root, blind]), dtype, -1), np.append(action, actions)
    if tables.horizon is not None:
        return _undominated(vectors, actions)

    states = known.groups.members[nodes.groups]
    whole = np.full((len(vectors) + len(nodes.groups), n_states), rounded(floor, dtype, -1))
    whole[: len(vectors)] = vectors
    rows = spread(len(vectors) + np.arange(len(nodes.groups)), states)
    whole[rows, states.indices] = rounded(nodes.values, dtype, -1)
    return _undominated(whole, np.append(actions, nodes.actions))


def controller(tables: SearchTables, known: Bounds) -> tuple[Indices, Indices]:
    """The actions and successors of a graph that earns `known.lower`, within any horizon.

    Node 0 is the root. Then come nodes that each repeat an action, and then the search's.
    """
    actions = np.arange(tables.n_actions)
    repeating = (1 + actions)[:, None].repeat(tables.n_observations, 1)
    if known.root is None or known.groups is None:
        best = first_best(tables.start @ known.blind.T)[0]
        return np.append(best, actions), np.vstack([repeating[best], repeating])
    _, action, first, pool = known.root
    (nodes, places), offset = pool.reachable(first), 1 + len(actions)
    successors = np.vstack([offset + places[first], repeating, offset + nodes.successors])
    return np.concatenate([[action], actions, nodes.actions]), successors


def plan(tables: SearchTables, known: Bounds) -> tuple[Indices, Indices]:
    """The actions and successors of a conditional plan that earns `known.lower`."""
    assert tables.horizon is not None
    if known.root is None or known.groups is None:
        action = first_best(tables.start @ known.blind.T)[0]
        following = np.append(np.arange(1, tables.horizon), -1)
        return np.full(tables.horizon, action), following[:, None].repeat(tables.n_observations, 1)
    _, action, first, pool = known.root
    nodes, places = pool.reachable(first)
    members = known.groups.members
    steps = np.pad(members.indices[members.indptr[nodes.groups]] // len(tables.O[0]), (1, 0))
    successors = 1 + np.vstack([places[first], nodes.successors])
    order = np.argsort(steps, kind="stable")
    # A successor that is not of the next step follows an impossible observation: any will do.
    anyone = np.append(np.searchsorted(steps[order], np.arange(1, tables.horizon)), -1)[steps]
    proper = steps[successors] == steps[:, None] + 1
    successors = np.where(proper, np.argsort(order)[successors], anyone[:, None])
    return np.append([action], nodes.actions)[order], successors[order]


def _undominated(vectors: Numbers, actions: Indices) -> tuple[Numbers, Indices, Indices]:
    """The vectors that no other matches or beats in every state, their actions and their rows.

    One that ties with it stays if its action is lower, since the policy then takes that.
    """
    if len(vectors) * vectors.size > _MOST_COMPARISONS:
        return vectors, actions, np.arange(len(actions))
    kept = np.ones(len(vectors), bool)
    for row in np.lexsort((actions, -vectors.sum(1, float))):
        if kept[row]:
            beaten = np.flatnonzero(kept & (vectors <= vectors[row]).all(1))
            tied = (vectors[beaten] >= least_tied(vectors[row])).all(1)
            kept[beaten] = (beaten == row) | tied & (actions[beaten] < actions[row])
    return vectors[kept], actions[kept], np.flatnonzero(kept)
