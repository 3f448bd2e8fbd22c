"""Problems small enough to solve by hand."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..models import SparseMDP
from ..models._checks import Table, as_array
from ._build import (
    Number,
    Tabular,
    as_numbers,
    binary,
    require_range,
    slips,
    tabulate,
    uniform,
    vector,
)
from ._maps import NESW, UP_DOWN_LEFT_RIGHT, Cell, labels, locate, rectangle, walk, with_end


def bernoulli_bandit(theta: Table, gamma: Number = 1.0) -> SparseMDP:
    """Arms that each pay 1 with their own probability, and otherwise 0 (book, section 15.1).

    There is one state, and no end. The result's `R[0]` is `theta`.

    Args:
        theta: Each arm's chance of paying.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.bernoulli_bandit([0.25, 0.5]).R.tolist()
        [[0.25, 0.5]]
    """
    shape = as_array("theta", theta).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"theta must hold one probability for each arm, not shape {shape}.")
    chances, gamma = as_numbers({"theta": shape}, theta=theta, gamma=gamma)
    require_range("theta", chances, each="arm")
    probs = binary(chances)[None]
    rewards = np.broadcast_to(np.arange(2, dtype=chances.dtype), probs.shape)
    return SparseMDP(np.zeros(probs.shape, np.int32), probs, rewards, gamma)


def headline_bandit(gamma: Number = 1.0) -> SparseMDP:
    """Choose among three headlines, which readers click 35%, 50% and 55% of the time."""
    (discount,) = as_numbers(gamma=gamma)
    return bernoulli_bandit(np.array([0.35, 0.5, 0.55], discount.dtype), discount)


def delivery_drone(gamma: Number = 0.9) -> Tabular:
    """Deliver parcels or recharge, on a battery that is high or low.

    Delivering on a high battery pays 10 and drains it with probability 0.4; on a low one it costs
    6. Charging is free and lifts a low battery with probability 0.8. The battery starts high.

    Example:
        >>> import admjax as adm
        >>> adm.problems.delivery_drone().R.tolist()
        [[10.0, 0.0], [-6.0, 0.0]]
    """
    T, R = [[(0.6, 0.4), (1, 0)], [(0, 1), (0.8, 0.2)]], [(10, 0), (-6, 0)]
    return _two_states(T, R, gamma, states=("high", "low"), actions=("deliver", "charge"))


def factory_machine(gamma: Number = 0.9) -> Tabular:
    """Run or repair a machine that is working or broken.

    Running a working machine pays 5 and breaks it with probability 0.1. Servicing it costs 1.
    Repairing a broken one costs 4 and succeeds with probability 0.7. The machine starts working.

    Example:
        >>> import admjax as adm
        >>> adm.problems.factory_machine().R.tolist()
        [[5.0, -1.0], [0.0, -4.0]]
    """
    T, R = [[(0.9, 0.1), (1, 0)], [(0, 1), (0.7, 0.3)]], [(5, -1), (0, -4)]
    return _two_states(T, R, gamma, states=("working", "broken"), actions=("run", "repair"))


def lake_single_owner(gamma: Number = 0.9) -> Tabular:
    """Fish a lake with two boats, lightly or heavily, without emptying it.

    The stock is low, medium or high, and starts high. Action `2 * a1 + a2` has each boat fish
    lightly (0) or heavily (1). The reward is both catches, and each heavy boat makes the stock
    likelier to fall.

    Example:
        >>> import admjax as adm
        >>> lake = adm.problems.lake_single_owner()
        >>> lake.actions[1], lake.R[2, 1].item()
        ('light-heavy', 8.0)
    """
    heavy_boats = np.array([0, 1, 1, 2])
    light, heavy = np.array([1, 2, 3]), np.array([2, 3.5, 5])
    down_same_up = np.array([(0, 0.3, 0.7), (0.3, 0.5, 0.2), (0.7, 0.3, 0)])
    stock, _, change = np.indices((3, 4, 3))
    return tabulate(
        np.clip(stock + change - 1, 0, 2),
        down_same_up[heavy_boats],
        np.outer(light, 2 - heavy_boats) + np.outer(heavy, heavy_boats),
        *as_numbers(gamma=gamma),
        start=2,
        states=("low", "medium", "high"),
        actions=("light-light", "light-heavy", "heavy-light", "heavy-heavy"),
    )


def rover_grid(slip: Number = 0.3, gamma: Number = 0.9) -> Tabular:
    """Drive a slipping rover to a large prize beside a hazard, or to a small safe one.

    The grid is 4 by 5, with walls at `(1, 1)` and `(2, 1)`. Acting on `(0, 4)` pays 10, on
    `(1, 4)` pays -10 and on `(3, 0)` pays 3, and each ends the episode. The start is uniform over
    the other cells, and moves are free.

    Args:
        slip: The chance of going another way, shared by the three other directions.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.rover_grid()
        DiscreteMDP(19 states, 4 actions, gamma=0.9)
    """
    slip, gamma = as_numbers(slip=slip, gamma=gamma)
    require_range("slip", slip)
    cells = _without(rectangle(4, 5), [(1, 1), (2, 1)])
    exits = locate("exits", [(0, 4), (1, 4), (3, 0)], cells)
    successors, terminal = with_end(walk(cells, NESW, "left", "right", "back"), exits)
    prizes = np.zeros(len(successors))
    prizes[exits] = 10, -10, 3
    probs, rewards, start = slips(1 - slip, 3), prizes[:, None], uniform((prizes == 0) & ~terminal)
    names = labels(cells, NESW, end=True)
    return tabulate(successors, probs, rewards, gamma, start=start, terminal=terminal, **names)


def slip_grid(
    walls: Iterable[Cell] = ((0, 1), (1, 1)),
    p_intended: Number = 0.8,
    step_reward: Number = -0.04,
    gamma: Number = 0.95,
) -> Tabular:
    """Seek a goal and avoid a pit on a 3 by 3 grid, whose default walls shut the goal off.

    The start is `(0, 0)`. Reaching the goal `(0, 2)` pays 1 and the pit `(2, 2)` pays -1, and both
    are terminal. With the default walls the only route crosses the pit, as `adm.check` reports.

    Args:
        walls: The cells to leave out. `[(0, 1)]` gives a grid that can be won.
        p_intended: The chance of the chosen direction. The two perpendicular ones share the rest.
        step_reward: What any other step pays.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.slip_grid().states
        ((0, 0), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1), (2, 2))
    """
    p_intended, step_reward, gamma = as_numbers(
        p_intended=p_intended, step_reward=step_reward, gamma=gamma
    )
    cells = _without(rectangle(3, 3), walls)
    is_start, is_goal, is_pit = ((cells == cell).all(1) for cell in [(0, 0), (0, 2), (2, 2)])
    if not (is_start.any() and is_goal.any() and is_pit.any()):
        raise ValueError("walls may not cover the start (0, 0), the goal (0, 2) or the pit (2, 2).")
    successors = walk(cells, UP_DOWN_LEFT_RIGHT, "left", "right")
    rewards = vector(step_reward, 1, -1)[(is_goal + 2 * is_pit)[successors]]
    probs, start, terminal = slips(p_intended, 2), uniform(is_start), is_goal | is_pit
    names = labels(cells, UP_DOWN_LEFT_RIGHT)
    return tabulate(successors, probs, rewards, gamma, start=start, terminal=terminal, **names)


def _two_states(T: Table, R: Table, gamma: Number, **names: Any) -> Tabular:
    return tabulate(np.indices((2, 2, 2))[2], T, R, *as_numbers(gamma=gamma), start=0, **names)


def _without(cells: np.ndarray, walls: Iterable[Cell]) -> np.ndarray:
    return np.delete(cells, locate("walls", walls, cells), axis=0)
