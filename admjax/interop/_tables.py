"""A model from the transition table of a Gymnasium environment."""

import numbers
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from ..core._errors import require_extra
from ..models import SparseMDP
from ..models._mdp import Entries, from_entries, with_endings

# Gymnasium's wrappers that only watch or limit an episode. Any other may change what a step gives.
_WATCHERS = (
    "Autoreset HumanRendering OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo "
    "RenderCollection TimeLimit"
)


def from_gymnasium(env: Any, *, gamma: ArrayLike, start: Any = None) -> SparseMDP:
    """The MDP in an environment's own table, `env.unwrapped.P`, with the same indices.

    The table ends an episode on a transition, and a model ends it in a state. So an ending that
    leads to a state with more to earn or pay goes to an added last state, `"end"`. A time limit
    becomes the model's horizon. For the model without one, pass `env.unwrapped`.

    Args:
        env: An environment, or its id.
        gamma: The discount.
        start: As for `SparseMDP`. By default the environment's `initial_state_distrib` or, if it
            has none, uniform over its states.

    Example:
        >>> import admjax as adm
        >>> cliff = adm.interop.from_gymnasium("CliffWalking-v1", gamma=1.0)
        >>> round(float(adm.solve(cliff).value))
        -13
    """
    require_extra("gymnasium", "gymnasium")
    import gymnasium

    bare, horizon = _unwrapped(gymnasium.make(env) if isinstance(env, str) else env)
    n_states, n_actions = int(bare.observation_space.n), int(bare.action_space.n)
    states, actions, probs, reached, rewards, ends = _columns(bare.P, n_states, n_actions)

    entries = Entries(states, actions, reached, probs, rewards)
    entries, terminal = with_endings(entries, ends, np.zeros(n_states, bool))
    added = len(terminal) - n_states
    mask = np.zeros((n_states + added, n_actions), bool)
    mask[states, actions] = mask[n_states:] = True

    if start is None:
        start = getattr(bare, "initial_state_distrib", np.full(n_states, 1 / n_states))
    return from_entries(
        entries,
        (n_states + added, n_actions),
        gamma,
        start=np.pad(start, (0, added)) if np.shape(start) == (n_states,) else start,
        terminal=terminal,
        mask=None if mask.all() else mask,
        states=[*range(n_states), "end"] if added else None,
        horizon=horizon,
    )


def _unwrapped(env: Any) -> tuple[Any, int | None]:
    """The environment, if its table describes what its wrappers show, and their time limit."""
    import gymnasium

    harmless = [gymnasium.Wrapper, *(getattr(gymnasium.wrappers, it) for it in _WATCHERS.split())]
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if not any(type(env).step is it.step and type(env).reset is it.reset for it in harmless):
            raise ValueError(
                f"The table does not show what {type(env).__name__} may change. Pass env.unwrapped."
            )
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    if not hasattr(env, "P"):
        raise TypeError(f"{type(env).__name__} has no transition table P, so it gives no model.")
    for space in env.observation_space, env.action_space:
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(f"A table needs Discrete spaces that start at 0, not {space}.")
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's table leaves out fickle_passenger, so its values would be wrong.")
    return env, min(limits, default=None)


def _columns(table: Any, n_states: int, n_actions: int) -> list[np.ndarray]:
    """The state, action, probability, next state, reward and ending of each possible outcome."""
    rows = []
    for state, by_action in _items(table):
        for action, outcomes in _items(by_action):
            for outcome in outcomes:
                if not (
                    hasattr(outcome, "__len__")
                    and len(outcome) == 4
                    and _is_index(state, n_states)
                    and _is_index(action, n_actions)
                    and _is_index(outcome[1], n_states)
                ):
                    raise ValueError(
                        f"P[{state}][{action}] has {outcome!r}. An outcome is (probability, next "
                        f"state, reward, terminated), with {n_states} states and {n_actions} "
                        "actions."
                    )
                if outcome[0] != 0:
                    rows.append((state, action, *outcome))
    kinds = int, int, float, int, float, bool
    columns = np.array(rows, float).reshape(-1, len(kinds)).T
    return [column.astype(kind) for column, kind in zip(columns, kinds, strict=True)]


def _is_index(value: Any, count: int) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < count and value % 1 == 0


def _items(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)
