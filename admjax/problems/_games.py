"""Simple games and Markov games."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._numerics.arrays import array_module
from ..core._errors import as_count
from ..models import MarkovGame, SimpleGame
from ..models._checks import Table, checked_probabilities, row_scales, row_sums
from ..models._mdp import MOST_DENSE_ENTRIES
from ._build import Number, as_numbers, vector, where
from ._hex import DIRECTIONS, MAPS, movement


def prisoners_dilemma(
    reward: Number = -1.0,
    sucker: Number = -4.0,
    temptation: Number = 0.0,
    punishment: Number = -3.0,
    gamma: Number = 0.9,
) -> SimpleGame:
    """Two prisoners each cooperate or defect (book, appendix F).

    Args:
        reward: What each gets if both cooperate.
        sucker: What one gets for cooperating alone.
        temptation: What one gets for defecting alone.
        punishment: What each gets if both defect.
        gamma: The discount when the game is repeated.
    """
    *payoffs, gamma = as_numbers(
        reward=reward, sucker=sucker, temptation=temptation, punishment=punishment, gamma=gamma
    )
    return _symmetric(vector(*payoffs).reshape(2, 2), ("cooperate", "defect"), gamma)


def rock_paper_scissors(gamma: Number = 0.9) -> SimpleGame:
    """Rock beats scissors, scissors beat paper, and paper beats rock (book, appendix F)."""
    (gamma,) = as_numbers(gamma=gamma)
    payoffs = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])
    return _symmetric(payoffs, ("rock", "paper", "scissors"), gamma)


def travelers_dilemma(
    low: int = 2, high: int = 100, bonus: Number = 2.0, penalty: Number = 2.0, gamma: Number = 0.9
) -> SimpleGame:
    """Two travelers claim for lost luggage, and both get the lower claim (book, appendix F).

    Action `k` claims `low + k`, which is also its label.

    Args:
        low: The least claim.
        high: The greatest claim.
        bonus: What the traveler with the strictly lower claim gains.
        penalty: What the other one loses.
        gamma: The discount when the game is repeated.
    """
    low = as_count("low", low, least=0)
    labels = range(low, as_count("high", high, least=low) + 1)
    if (entries := 2 * len(labels) ** 2) > MOST_DENSE_ENTRIES:
        raise ValueError(
            f"{len(labels)} claims make {entries:.3g} payoffs, "
            f"past the limit of {MOST_DENSE_ENTRIES:.0e}."
        )
    bonus, penalty, gamma = as_numbers(bonus=bonus, penalty=penalty, gamma=gamma)
    own, other = np.meshgrid(labels, labels, indexing="ij")
    payoffs = np.minimum(own, other) + bonus * (own < other) - penalty * (own > other)
    return _symmetric(payoffs, labels, gamma)


def intersection(
    crash: Number = -10.0,
    go: Number = 3.0,
    give_way: Number = 0.0,
    both_stop: Number = -1.0,
    gamma: Number = 0.9,
) -> SimpleGame:
    """Two drivers reach a crossing together, and each goes or stops.

    Args:
        crash: What each gets if both go.
        go: What one gets for going alone.
        give_way: What one gets for stopping alone.
        both_stop: What each gets if both stop.
        gamma: The discount when the game is repeated.
    """
    *payoffs, gamma = as_numbers(
        crash=crash, go=go, give_way=give_way, both_stop=both_stop, gamma=gamma
    )
    return _symmetric(vector(*payoffs).reshape(2, 2), ("go", "stop"), gamma)


def lake(
    catch: Table = ((1.0, 2.0), (2.0, 3.5), (3.0, 5.0)),
    drift: Table = ((0.0, 0.3, 0.7), (0.3, 0.5, 0.2), (0.7, 0.3, 0.0)),
    gamma: Number = 0.9,
) -> MarkovGame:
    """Two boats fish one lake lightly or heavily, and its stock responds.

    The stock is low, medium or high, and starts high.

    Args:
        catch: What a boat earns, by the stock and its own action.
        drift: By the number of boats that fish heavily, the chances that the stock falls, stays
            and rises.
        gamma: The discount.
    """
    earned, chances, gamma = as_numbers(
        {"catch": (3, 2), "drift": (3, 3)}, catch=catch, drift=drift, gamma=gamma
    )
    checked_probabilities("drift", chances, lambda row, column: f"row {row}, column {column}")
    row_scales("drift", row_sums(chances), chances.dtype, lambda row: f"row {row}")
    actions, levels = np.indices((2, 2)), np.arange(3)
    arrives = np.clip(levels[:, None] + (-1, 0, 1), 0, 2)[..., None] == levels
    T = (chances[actions.sum(0)][None, ..., None] * arrives[:, None, None]).sum(3)
    R, stocks = earned[:, actions].swapaxes(0, 1), ("low", "medium", "high")
    return MarkovGame(T, R, gamma, start=2, states=stocks, actions=[("light", "heavy")] * 2)


def predator_prey(
    p_intended: Number = 0.7,
    move_cost: Number = 1.0,
    r_catch: Number = 1.0,
    r_eaten: Number = -100.0,
    prey_move_cost: Number = 0.0,
    predator_rests: bool = False,
    gamma: Number = 0.9,
) -> MarkovGame:
    """A predator chases its prey over 12 slippery hexagonal tiles (book, appendix F).

    State `12 * x + y` has the predator on tile `x` and the prey on tile `y`. It is a capture if
    they are equal, and the prey then reappears on a uniformly drawn tile.

    Args:
        p_intended: The chance of the chosen direction. The two beside it share the rest.
        move_cost: What every step costs the predator.
        r_catch: What a capture pays the predator.
        r_eaten: What a capture pays the prey.
        prey_move_cost: What every step costs the prey.
        predator_rests: Whether the predator stays put after a capture.
        gamma: The discount.
    """
    p_intended, move_cost, r_catch, r_eaten, prey_move_cost, gamma = as_numbers(
        p_intended=p_intended,
        move_cost=move_cost,
        r_catch=r_catch,
        r_eaten=r_eaten,
        prey_move_cost=prey_move_cost,
        gamma=gamma,
    )
    tiles, M = MAPS["standard"], movement("standard", p_intended)
    n, same = len(tiles), np.eye(len(tiles), dtype=bool)
    # Both are by the predator's tile, the prey's tile, the mover's action and its next tile.
    predator = where(same[..., None, None] & bool(predator_rests), same[:, None, None], M[:, None])
    prey = where(same[..., None, None], 1 / n, M[None])
    T = predator[:, :, :, None, :, None] * prey[:, :, None, :, None, :]
    caught = np.broadcast_to(same.reshape(-1, 1, 1), (n * n, 6, 6))
    return MarkovGame(
        T.reshape(n * n, 6, 6, n * n).astype(M.dtype),
        vector(r_catch * caught - move_cost, r_eaten * caught - prey_move_cost),
        gamma,
        start=n * tiles.index((1, 2)) + tiles.index((3, 2)),
        states=itertools.product(tiles, tiles),
        players=("predator", "prey"),
        actions=[DIRECTIONS] * 2,
    )


def _symmetric(payoffs: Any, actions: Sequence[Hashable], gamma: Any) -> SimpleGame:
    """The game in which each player gets `payoffs[own action, other's action]`."""
    R = array_module(payoffs).stack([payoffs, payoffs.T]).astype(gamma.dtype)
    return SimpleGame(R, gamma, actions=[actions] * 2)
