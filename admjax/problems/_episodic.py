"""The episodic grid tasks of reinforcement learning. Step limits belong to the loop."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..core._errors import as_count
from ..models import Records
from ..models._checks import as_flags
from ._build import Number, Tabular, as_numbers, slips, tabulate, uniform, where
from ._maps import NESW, labels, locate, read_layout, rectangle, walk

TAXI_STOPS = ((0, 0), (0, 4), (4, 0), (4, 3))
# Each of these cells has a wall on its east side.
TAXI_WALLS = ((0, 1), (1, 1), (3, 0), (4, 0), (3, 2), (4, 2))
_TAXI_MOVES = ("south", "north", "east", "west")
_TAXI_ACTIONS = (*_TAXI_MOVES, "pick up", "drop off")
ABOARD = len(TAXI_STOPS)
TAXI_STATES = Records(row=range(5), column=range(5), passenger=range(5), destination=range(4))


def grid_world(
    width: int = 5,
    height: int = 5,
    step_reward: Number = -1.0,
    goal_reward: Number = 10.0,
    gamma: Number = 0.99,
) -> Tabular:
    """Cross an empty grid from the bottom left to the top right, with no slipping.

    State `y * width + x` counts `y` upwards, so its label is the cell `(height - 1 - y, x)`. The
    actions are up, right, down and left. Every step pays `step_reward`, and the one that reaches
    the goal pays `goal_reward` as well.

    Example:
        >>> import admjax as adm
        >>> adm.problems.grid_world(2, 2).states
        ((1, 0), (1, 1), (0, 0), (0, 1))
    """
    width, height = as_count("width", width), as_count("height", height)
    if width * height == 1:
        raise ValueError("width or height must be at least 2, so that the start is not the goal.")
    step_reward, goal_reward, gamma = as_numbers(
        step_reward=step_reward, goal_reward=goal_reward, gamma=gamma
    )
    cells = rectangle(height, width).reshape(height, width, 2)[::-1].reshape(-1, 2)
    actions = ("up", "right", "down", "left")
    successors, is_goal = walk(cells, actions), np.arange(len(cells)) == len(cells) - 1
    rewards = step_reward + goal_reward * is_goal[successors[..., 0]]
    names = labels(cells, actions)
    return tabulate(successors, 1, rewards, gamma, start=0, terminal=is_goal, **names)


def frozen_lake(
    layout: str | Sequence[str] = ("SFFF", "FHFH", "FFFH", "HFFG"),
    p_intended: Number = 1 / 3,
    gamma: Number = 0.99,
) -> Tabular:
    """Cross slippery ice to a goal without falling in a hole, as in Gymnasium.

    The actions are left, down, right and up. Entering a goal pays 1, and all else 0.

    Args:
        layout: Rows of the letters S (start), F (frozen), H (hole) and G (goal). Holes and goals
            are terminal. Several starts are equally likely.
        p_intended: The chance of the chosen direction. The two perpendicular ones share the rest.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.frozen_lake(["SF", "HG"]).terminal.tolist()
        [False, False, True, True]
    """
    p_intended, gamma = as_numbers(p_intended=p_intended, gamma=gamma)
    letters = read_layout(layout, "SFHG")
    is_start, is_hole, is_goal = (letters.ravel() == letter for letter in "SHG")
    if not is_start.any():
        raise ValueError("layout has no start: mark one cell S.")
    cells, actions = rectangle(*letters.shape), ("left", "down", "right", "up")
    successors = walk(cells, actions, "left", "right")
    probs, rewards, names = slips(p_intended, 2), is_goal[successors], labels(cells, actions)
    start, terminal = uniform(is_start), is_hole | is_goal
    return tabulate(successors, probs, rewards, gamma, start=start, terminal=terminal, **names)


def cliff_walking(
    rows: int = 4,
    cols: int = 12,
    step_reward: Number = -1.0,
    fall_reward: Number = -100.0,
    gamma: Number = 1.0,
) -> Tabular:
    """Walk along a cliff from the bottom left to the bottom right, as in Gymnasium.

    The cliff is the bottom row between those corners. A move onto it pays `fall_reward` alone and
    returns to the start, and the episode goes on. Any other move pays `step_reward`. The cliff's
    cells remain as states that cannot be reached.

    Example:
        >>> import admjax as adm
        >>> adm.problems.cliff_walking().R[36].tolist()
        [-1.0, -100.0, -1.0, -1.0]
    """
    rows, cols = as_count("rows", rows, least=2), as_count("cols", cols, least=2)
    step_reward, fall_reward, gamma = as_numbers(
        step_reward=step_reward, fall_reward=fall_reward, gamma=gamma
    )
    cells, start, goal = rectangle(rows, cols), (rows - 1) * cols, rows * cols - 1
    reached = walk(cells, NESW)
    fell = (start < reached) & (reached < goal)
    successors = np.where(fell, start, reached)
    rewards = where(fell[..., 0], fall_reward, step_reward)
    is_goal, names = np.arange(len(cells)) == goal, labels(cells, NESW)
    return tabulate(successors, 1, rewards, gamma, start=start, terminal=is_goal, **names)


def towpath(
    step_reward: Number = -1.0, fall_reward: Number = -100.0, gamma: Number = 1.0
) -> Tabular:
    """Walk beside a canal without falling in: a cliff walk of 4 by 8 cells.

    Example:
        >>> import admjax as adm
        >>> adm.problems.towpath()
        DiscreteMDP(32 states, 4 actions, gamma=1)
    """
    return cliff_walking(4, 8, step_reward, fall_reward, gamma)


def taxi(
    strict_dropoff: bool = False, start: Literal["uniform"] | int = "uniform", gamma: Number = 0.99
) -> Tabular:
    """Fetch a passenger from one of four stops and drive them to another, as in Gymnasium.

    State `((row * 5 + col) * 5 + passenger) * 4 + destination` has those four numbers as its
    label, and `passenger=4` means aboard. A step pays -1, a delivery pays 20 and ends the episode,
    and an illegal pick-up or drop-off pays -10 and changes nothing.

    Args:
        strict_dropoff: Whether a drop-off at the wrong stop is illegal. Otherwise the passenger
            waits there.
        start: A state, or `"uniform"` for all those in which the passenger is waiting.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.taxi().states[241]
        (2, 2, 0, 1)
    """
    town, shape = rectangle(5, 5), (25, ABOARD + 1, len(TAXI_STOPS))
    driven, walled = walk(town, _TAXI_MOVES)[..., 0], locate("walls", TAXI_WALLS, town)
    driven[walled, _TAXI_MOVES.index("east")] = walled
    driven[walled + 1, _TAXI_MOVES.index("west")] = walled + 1

    cell, passenger, destination = np.indices(shape).reshape(3, -1)
    stop_at = np.full(len(town), -1)
    stop_at[locate("stops", TAXI_STOPS, town)] = np.arange(len(TAXI_STOPS))
    stop, aboard, terminal = stop_at[cell], passenger == ABOARD, passenger == destination
    picks_up, delivers = passenger == stop, aboard & (stop == destination)
    strict = as_flags("strict_dropoff", strict_dropoff, ())
    drops_off = delivers if strict else aboard & (stop >= 0)

    fare = np.select([delivers, drops_off], [20, -1], -10)
    # Each action's next cell, next place of the passenger, and reward.
    effects = [
        *((reached, passenger, np.full(len(cell), -1)) for reached in driven[cell].T),
        (cell, np.where(picks_up, ABOARD, passenger), np.where(picks_up, -1, -10)),
        (cell, np.where(drops_off, stop, passenger), fare),
    ]
    next_cell, next_passenger, rewards = np.stack(effects, axis=-1)
    if isinstance(start, str) and start != "uniform":
        raise ValueError(f"start must be 'uniform' or a state, not {start!r}.")
    return tabulate(
        np.ravel_multi_index((next_cell, next_passenger, destination[:, None]), shape)[..., None],
        1,
        rewards,
        *as_numbers(gamma=gamma),
        start=uniform(~aboard & ~terminal) if isinstance(start, str) else start,
        terminal=terminal,
        states=np.ndindex(TAXI_STATES.shape),
        actions=_TAXI_ACTIONS,
    )


def is_taxi(problem: object) -> bool:
    """Whether a model has the labels of `taxi`, which outlast a change of numbers or storage."""
    actions, states = (getattr(problem, name, None) for name in ("actions", "states"))
    return actions == _TAXI_ACTIONS and states == TAXI_STATES
