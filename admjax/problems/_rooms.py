"""Rooms joined by doors, with a goal that pays and sends the agent back to the start."""

import dataclasses
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Int

from ..core._errors import as_count
from ..models._checks import as_flags
from ..models._mdp import Overflow
from ._build import Number, Tabular, as_numbers, require_range, tabulate, uniform, vector, where
from ._maps import UP_DOWN_LEFT_RIGHT, Cell, labels, locate, rectangle, walk


def two_room(
    rows: int = 9,
    cols: int = 11,
    slip: Number = 0.1,
    start: Cell | Literal["uniform"] = (1, 1),
    goal: Cell | None = None,
    goal_reward: Number = 0.99,
    keep_walls: bool = False,
    gamma: Number = 1.0,
) -> Tabular:
    """Find the door between two rooms and the goal beyond it, again and again.

    The actions are up, down, left and right. `states[s]` is the cell of a state, and
    `states.index(cell)` the state of a cell. It never ends, so solve it with `average=True`, a
    `horizon` or a lower `gamma`.

    Args:
        rows: The height, with the border wall. The middle row is a wall with a door in its middle.
        cols: The width, with the border wall.
        slip: The chance of each perpendicular direction, and of staying; at most 1/3.
        start: A cell, or `"uniform"` for every open cell but the goal.
        goal: The bottom right open cell by default. Acting there draws a new start.
        goal_reward: What acting at the goal pays. All else pays 0.
        keep_walls: Whether walls are states, which cannot be reached, so that a cell's state is
            `row * cols + col`.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.two_room().states.index((4, 5))
        27
    """
    is_open = _divided(as_count("rows", rows, least=5), as_count("cols", cols, least=3))
    is_open[len(is_open) // 2, is_open.shape[1] // 2] = True
    return _rooms(is_open, slip, start, goal, goal_reward, keep_walls, gamma)


def four_room(
    rows: int = 7,
    cols: int = 7,
    slip: Number = 0.1,
    start: Cell | Literal["uniform"] = (1, 1),
    goal: Cell | None = None,
    goal_reward: Number = 0.99,
    keep_walls: bool = False,
    gamma: Number = 1.0,
) -> Tabular:
    """Cross four rooms to the goal in the far corner, again and again.

    The middle row and the middle column are walls, with a door in each of their halves. The
    arguments and the rules are those of `two_room`.

    Example:
        >>> import admjax as adm
        >>> adm.problems.four_room().n_states, adm.problems.four_room(keep_walls=True).n_states
        (20, 49)
    """
    is_open = _divided(as_count("rows", rows, least=5), as_count("cols", cols, least=5))
    row, col = len(is_open) // 2, is_open.shape[1] // 2
    is_open[:, col] = False
    is_open[row, [col // 2, 3 * col // 2]] = is_open[[row // 2, 3 * row // 2], col] = True
    return _rooms(is_open, slip, start, goal, goal_reward, keep_walls, gamma)


def _divided(rows: int, cols: int) -> Bool[np.ndarray, "rows cols"]:
    """The open cells inside a border, with a wall along the middle row."""
    is_open = np.pad(np.ones((rows - 2, cols - 2), bool), 1)
    is_open[rows // 2] = False
    return is_open


def _rooms(
    is_open: Bool[np.ndarray, "rows cols"],
    slip: Any,
    start: Cell | str,
    goal: Cell | None,
    goal_reward: Any,
    keep_walls: bool,
    gamma: Any,
) -> Tabular:
    slip, goal_reward, gamma = as_numbers(slip=slip, goal_reward=goal_reward, gamma=gamma)
    require_range("slip", slip, 1 / 3)
    floor, actions = np.argwhere(is_open), UP_DOWN_LEFT_RIGHT
    kept = is_open.ravel() | as_flags("keep_walls", keep_walls, ())
    cells, on_floor = rectangle(*is_open.shape)[kept], is_open.ravel()[kept]
    states, floor_states = np.arange(len(cells)), np.flatnonzero(on_floor)

    def only(name: str, cell: Any) -> Bool[np.ndarray, " s"]:
        return states == floor_states[locate(name, [cell], floor)]

    is_goal = only("goal", floor[-1] if goal is None else goal)
    if isinstance(start, str) and start != "uniform":
        raise ValueError(f"start must be 'uniform' or a cell, not {start!r}.")
    is_start = on_floor & ~is_goal if isinstance(start, str) else only("start", start)
    starts = np.flatnonzero(is_start)

    successors = np.tile(states[:, None, None], (1, len(actions), 4))
    successors[on_floor] = floor_states[walk(floor, actions, "left", "right", "stay")]
    successors[is_goal] = starts[0]
    moving, restarting = vector(1 - 3 * slip, slip, slip, slip), np.eye(1, 4) / len(starts)
    probs = where(is_goal[:, None, None], restarting[None], moving[None, None])
    rewards = where(is_goal[:, None], goal_reward, 0)
    names = labels(cells, actions)
    drawn = [cell if shown else None for cell, shown in zip(names["states"], on_floor, strict=True)]
    names["grid"] = dataclasses.replace(names["grid"], cells=drawn)
    initial, overflow = uniform(is_start), _other_starts(int(is_goal.argmax()), starts)
    return tabulate(successors, probs, rewards, gamma, start=initial, overflow=overflow, **names)


def _other_starts(goal: int, starts: Int[np.ndarray, " n"]) -> Overflow | None:
    """The goal's outcomes after the first, kept apart so that they do not widen every row."""
    if len(starts) == 1:
        return None
    n_actions = len(UP_DOWN_LEFT_RIGHT)
    rows, reached = np.meshgrid(goal * n_actions + np.arange(n_actions), starts[1:], indexing="ij")
    tables: Any = rows.ravel(), reached.ravel(), np.full(rows.size, 1 / len(starts))
    return Overflow(*tables, rewards=None, width=len(starts) - 1)
