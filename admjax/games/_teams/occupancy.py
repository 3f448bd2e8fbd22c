"""Where a team stands after some steps: a distribution over each player's type and the state.

A type is a set of one player's histories that give the same belief about the state and the others'
types. Treating them alike loses nothing (Oliehoek, Whiteson and Spaan, 2009).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._plans.host_game import HostGame
from .._plans.plan_sets import Layer, Plans
from .bayesian_game import Rule

Mass = Float[np.ndarray, "*types s"]

# When types must merge at a loss, beliefs about the others count for less than those of the state.
_OTHERS_WEIGHT = 0.1


class Past(NamedTuple):
    """The layers of a joint plan so far, as a linked list that searches share."""

    layers: tuple[Layer, ...]
    before: "Past | None"


class Occupancy(NamedTuple):
    """The result of following `past` for `time` steps.

    Attributes:
        earned: The discounted reward so far.
        merge_error: The probability that merging types moved, as equality allows for rounding.
    """

    mass: Mass
    time: int
    earned: float
    merge_error: float
    past: Past | None


def at_start(tables: HostGame) -> Occupancy:
    """Every player has one type."""
    return Occupancy(tables.start.reshape(*[1] * tables.n_players, -1), 0, 0.0, 0.0, None)


def earned_after(tables: HostGame, now: Occupancy, rules: Sequence[Rule]) -> float:
    """The reward so far, with that of one more step."""
    rewards = tables.R[0].T[_joint_actions(tables, rules)]
    return now.earned + tables.gamma**now.time * float(np.vdot(now.mass, rewards))


def advance(
    tables: HostGame, now: Occupancy, rules: Sequence[Rule], most_types: int | None = None
) -> Occupancy:
    """Take one step. With `most_types`, similar types merge, at some loss."""
    players, actions = tables.n_players, _joint_actions(tables, rules)
    spread = np.empty((*actions.shape, tables.O.shape[-1], tables.n_states))
    for action in set(actions.ravel().tolist()):
        taken = actions == action
        spread[taken] = tables.forward(action, now.mass[taken])
    order = [player + offset for player in range(players) for offset in (0, players)]
    mass = spread.reshape(*actions.shape, *tables.n_observations, -1).transpose(*order, -1)
    mass = mass.reshape(*np.multiply(actions.shape, tables.n_observations), -1)

    mass, places, moved = _clustered(mass, tables, most_types)
    layers = (
        Layer(rule, own.reshape(len(rule), -1)) for rule, own in zip(rules, places, strict=True)
    )
    earned, past = earned_after(tables, now, rules), Past(tuple(layers), now.past)
    return Occupancy(mass, now.time + 1, earned, now.merge_error + moved, past)


def plans_of(tables: HostGame, now: Occupancy, rules: Sequence[Rule]) -> list[Plans]:
    """Each player's plan: the past, and then a last step by `rules`."""
    last = zip(rules, tables.n_observations, strict=True)
    steps = [tuple(Layer(rule, np.zeros((len(rule), count), int)) for rule, count in last)]
    past = now.past
    while past is not None:
        steps.append(past.layers)
        past = past.before
    return [list(layers) for layers in zip(*reversed(steps), strict=True)]


def _joint_actions(tables: HostGame, rules: Sequence[Rule]) -> Int[np.ndarray, "*types"]:
    return np.ravel_multi_index(np.ix_(*rules), tables.n_actions)


def _clustered(
    mass: Mass, tables: HostGame, most_types: int | None
) -> tuple[Mass, list[Int[np.ndarray, " history"]], float]:
    """The mass by types, each player's type for each history, and the probability moved."""
    rows = mass.reshape(-1, tables.n_states)
    belief = rows.sum(0)
    # Histories that together say nothing of the state are shared dice, which no team needs.
    moved = float(abs(rows - np.outer(rows.sum(1), belief / belief.sum())).sum())
    if moved <= _sameness(tables):
        places = [np.zeros(count, int) for count in mass.shape[:-1]]
        return belief.reshape(*[1] * tables.n_players, -1), places, moved
    places, moved = [], 0.0
    for player in range(tables.n_players):
        own_first = mass.swapaxes(0, player)
        rows, types, shift = _merged(own_first.reshape(len(own_first), -1), tables, most_types)
        mass, moved = rows.reshape(-1, *own_first.shape[1:]).swapaxes(0, player), moved + shift
        places.append(types)
    return mass, places, moved


def _sameness(tables: HostGame) -> float:
    """Distributions this close in total differ only by rounding, even beside a huge reward."""
    return max(1e-13, 8 * tables.precision * tables.evenness)


def _merged(
    rows: Float[np.ndarray, "history k"], tables: HostGame, most_types: int | None
) -> tuple[Float[np.ndarray, "type k"], Int[np.ndarray, " history"], float]:
    """Sum the proportional rows. Returns the sums, each row's place, and the probability moved."""
    chances = rows.sum(1)
    live = np.flatnonzero(chances)
    beliefs = rows[live] / chances[live, None]
    order = np.argsort(beliefs @ _direction(rows.shape[1], tables.n_states), kind="stable")
    live, beliefs = live[order], beliefs[order]
    differs = np.ones(len(live), bool)
    differs[1:] = abs(beliefs[1:] - beliefs[:-1]).sum(1) > _sameness(tables)
    heads, groups = np.flatnonzero(differs), differs.cumsum() - 1
    moved = float(chances[live] @ abs(beliefs - beliefs[heads[groups]]).sum(1))
    sums = np.add.reduceat(rows[live], heads)
    if most_types is not None and len(heads) > most_types:
        nearest = _coarsened(beliefs[heads], sums.sum(1), tables.n_states, most_types)
        sums, groups = (np.arange(most_types)[:, None] == nearest) @ sums, nearest[groups]
    places = np.zeros(len(rows), int)
    places[live] = groups
    return sums, places, moved


def _coarsened(
    beliefs: Float[np.ndarray, "type k"],
    chances: Float[np.ndarray, " type"],
    n_states: int,
    count: int,
) -> Int[np.ndarray, " type"]:
    """Group types around `count` centres, each the one that those before it served worst."""
    states = beliefs.reshape(len(beliefs), -1, n_states).sum(1)
    features = np.hstack([states, _OTHERS_WEIGHT * beliefs])
    distances, nearest = np.full(len(beliefs), 4.0), np.zeros(len(beliefs), int)
    for group in range(count):
        new = abs(features - features[np.argmax(chances * distances)]).sum(1)
        nearest[new < distances], distances = group, np.minimum(new, distances)
    return nearest


@functools.lru_cache(256)
def _direction(width: int, n_states: int) -> Float[np.ndarray, " width"]:
    """Sorting along this brings equal beliefs together.

    It mostly weighs the state, so that the order seldom depends on how the others' types are
    numbered, and equal occupancies come out as equal arrays.
    """
    rng = np.random.default_rng(0)
    return np.resize(rng.random(n_states), width) + rng.random(width) / 100
