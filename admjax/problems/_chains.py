"""Chains with a small reward at the start and a large one far away: tests of exploration."""

from typing import Any

import numpy as np

from ..core._errors import as_count
from ..models._checks import refuse
from ._build import Number, Tabular, as_numbers, require_range, tabulate, vector, where


def mountain_trail(
    n: int = 6,
    p_up: Number = 0.35,
    p_slip: Number = 0.05,
    rest_reward: Number = 0.05,
    summit_reward: Number = 1.0,
    gamma: Number = 0.95,
) -> Tabular:
    """Rest at the foot of a trail for a little, or climb slowly to the summit for much more.

    Action 0 goes back one state and action 1 climbs: the reverse of `river_swim`'s order.

    Args:
        n: The number of states. The start is state 0, and moves past an end stay.
        p_up: The chance that a climb gains a state.
        p_slip: The chance that it loses one.
        rest_reward: What going back pays in state 0.
        summit_reward: What climbing pays in the last state.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.mountain_trail(3, p_up=0.5, p_slip=0.125).T[1, 1].tolist()
        [0.125, 0.375, 0.5]
    """
    p_up, p_slip, rest_reward, summit_reward, gamma = as_numbers(
        p_up=p_up, p_slip=p_slip, rest_reward=rest_reward, summit_reward=summit_reward, gamma=gamma
    )
    climb = _up_down_stay(p_up=p_up, p_slip=p_slip)
    return _chain(n, gamma, back=((0, 1, 0), 0, rest_reward), climb=(climb, -1, summit_reward))


def river_swim(
    n: int = 6,
    p_right: Number = 0.6,
    p_back: Number = 0.05,
    left_reward: Number = 0.1,
    right_reward: Number = 0.99,
    gamma: Number = 1.0,
) -> Tabular:
    """Swim against the current to a large reward, or drift back to a small one.

    Action 0 swims right and action 1 goes left one state. It never ends, so solve it with
    `average=True`, a `horizon` or a lower `gamma`.

    Args:
        n: The number of states. The start is state 0, and moves past an end stay.
        p_right: The chance that swimming right gains a state.
        p_back: The chance that it loses one.
        left_reward: What going left pays in state 0.
        right_reward: What swimming right pays in the last state.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.river_swim(gamma=0.95)
        DiscreteMDP(6 states, 2 actions, gamma=0.95)
    """
    return ergodic_river_swim(n, p_right, p_back, left_reward, right_reward, 0.0, gamma)


def ergodic_river_swim(
    n: int = 6,
    p_right: Number = 0.6,
    p_back: Number = 0.05,
    left_reward: Number = 0.1,
    right_reward: Number = 1.0,
    leak: Number = 0.001,
    gamma: Number = 1.0,
) -> Tabular:
    """A river swim in which going left can fail, so that every policy visits every state.

    Going left gains a state with probability `leak / 2`, and stays with as much. The other
    arguments are those of `river_swim`, whose default `right_reward` differs.

    Example:
        >>> import admjax as adm
        >>> adm.problems.ergodic_river_swim(3, leak=0.5).T[1, 1].tolist()
        [0.5, 0.25, 0.25]
    """
    p_right, p_back, left_reward, right_reward, leak, gamma = as_numbers(
        p_right=p_right,
        p_back=p_back,
        left_reward=left_reward,
        right_reward=right_reward,
        leak=leak,
        gamma=gamma,
    )
    require_range("leak", leak)
    right, left = _up_down_stay(p_right=p_right, p_back=p_back), (leak / 2, 1 - leak, leak / 2)
    return _chain(n, gamma, right=(right, -1, right_reward), left=(left, 0, left_reward))


def _up_down_stay(**chances: Any) -> tuple[Any, Any, Any]:
    up, down = chances.values()
    stay = 1 - up - down
    refuse(
        stay < -np.finfo(stay.dtype).eps,
        lambda: f"{' + '.join(chances)} must be at most 1, not {up + down:g}.",
    )
    return up, down, stay


def _chain(n: int, gamma: Any, **actions: tuple[tuple[Any, Any, Any], int, Any]) -> Tabular:
    """Each action gives its chances of up, down and stay, the state where it pays, and how much."""
    states = np.arange(as_count("n", n, least=2))
    probs, paying_states, prizes = zip(*actions.values(), strict=True)
    reached = np.clip(states[:, None, None] + (1, -1, 0), 0, states[-1])
    successors, probs = reached.repeat(len(actions), axis=1), vector(*probs)
    rewards = where(states[:, None] == states[list(paying_states)], vector(*prizes)[None], 0)
    return tabulate(successors, probs, rewards, gamma, start=0, actions=tuple(actions))
