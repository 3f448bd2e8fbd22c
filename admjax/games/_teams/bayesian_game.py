"""One step of a team: each player maps its own type to an action, and all share the payoff.

A table has the axes `[type 1, action 1, type 2, action 2, ...]`, weighted by the probability of the
joint type. Any batch axis comes last, so that NumPy's inner loops are long.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from ..._numerics.ties import first_best

Table = Float[np.ndarray, "..."]
Rule = Int[np.ndarray, " type"]

_MOST_SWEEPS = 20


def interleaved(table: Table, players: int) -> Table:
    """From the axes `[*batch, *types, *actions]` to those of a table."""
    first = table.ndim - 2 * players
    order = [first + player + offset for player in range(players) for offset in (0, players)]
    return np.ascontiguousarray(table.transpose(*order, *range(first)))


def relaxed_value(table: Table, players: int) -> Table:
    """An upper bound on the best payoff: each player also knows the types of those after it."""
    for _ in range(players):
        table = table.max(1).sum(0)
    return table


def enumeration_size(types: Sequence[int], actions: Sequence[int]) -> int:
    """How many numbers `response_payoffs` holds for each table."""
    return math.prod(map(pow, actions[:-1], types[:-1])) * types[-1] * actions[-1]


def response_payoffs(table: Table, players: int) -> Float[np.ndarray, "type action ..."]:
    """The last player's payoffs against every rule of each of the others, for a batch of tables.

    The rules, in row-major order, make one axis for each player, before the batch axis.
    """
    for _ in range(players - 1):
        totals, rest = table[0], table.shape[2:]
        for payoffs in table[1:]:
            totals = (totals[:, None] + payoffs).reshape(-1, *rest)
        table = np.moveaxis(totals, 0, -2)
    return table


def optimum(table: Table, players: int) -> Float[np.ndarray, " batch"]:
    """The best payoff of each table of a batch."""
    return relaxed_value(response_payoffs(table, players), 1).reshape(-1, table.shape[-1]).max(0)


def alternating_maximization(table: Table, players: int) -> list[Rule]:
    """Rules that no player can improve alone: the best found from a start for each player."""
    found = []
    for first in range(players):
        own_first = np.moveaxis(table, (2 * first, 2 * first + 1), (-2, -1))
        rules = [np.zeros(0, int)] * players
        # The first player is an optimist, and each of the others knows the rules fixed so far.
        for player in (first, *reversed([i for i in range(players) if i != first])):
            rules[player] = first_best(relaxed_value(own_first, own_first.ndim // 2 - 1))
            own_first = own_first[..., np.arange(len(rules[player])), rules[player]].sum(-1)
        value = float(own_first)
        for _ in range(_MOST_SWEEPS):
            before = value
            for player in range(players):
                payoffs = _facing(table, rules, player)
                rules[player], value = first_best(payoffs), float(payoffs.max(1).sum())
            if value <= before:
                break
        found.append((value, rules))
    return max(found, key=lambda each: each[0])[1]


def _facing(table: Table, rules: Sequence[Rule], player: int) -> Float[np.ndarray, "type action"]:
    """One player's payoffs when the others follow their rules."""
    table = np.moveaxis(table, (2 * player, 2 * player + 1), (-2, -1))
    for rule in (*rules[:player], *rules[player + 1 :]):
        table = table[np.arange(len(rule)), rule].sum(0)
    return table
