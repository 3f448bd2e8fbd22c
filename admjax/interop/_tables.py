"""A model from the transition table of a Gymnasium environment."""

import numbers
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from ..core._extras import require_extra
from ..models import SparseMDP
from ..models._entries import Entries, from_entries

# Gymnasium's wrappers that only watch or limit an episode. Any other may change what a step gives.
_WATCHERS = (
    "Autoreset HumanRendering OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo "
    "RenderCollection TimeLimit"
)


def from_gymnasium(env: Any, *, gamma: ArrayLike, start: Any = None) -> SparseMDP:
    """The MDP in an environment's own table, `env.unwrapped.P`, with the same indices.

    The table ends an episode on a transition, and a model ends it in a state. So an ending that
    leads to a state with more to earn or pay goes to an added last state, `"end"`. A time limit is
    left out: pass it as `horizon=` or `steps=` where you need it.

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

    bare = _unwrapped(gymnasium.make(env) if isinstance(env, str) else env)
    n_states, n_actions = int(bare.observation_space.n), int(bare.action_space.n)
    states, actions, probs, reached, rewards, ends = _columns(bare.P, n_states, n_actions)

    earning = (rewards != 0) | ~(ends | (reached == states))
    terminal = np.bincount(states[earning], minlength=n_states) == 0
    terminal &= np.isin(np.arange(n_states), reached[ends])
    rerouted = ends & ~terminal[reached]
    added = int(rerouted.any())
    mask = np.zeros((n_states + added, n_actions), bool)
    mask[states, actions] = mask[n_states:] = True

    if start is None:
        start = getattr(bare, "initial_state_distrib", np.full(n_states, 1 / n_states))
    return from_entries(
        Entries(states, actions, np.where(rerouted, n_states, reached), probs, rewards),
        (n_states + added, n_actions),
        gamma,
        start=np.pad(start, (0, added)) if np.shape(start) == (n_states,) else start,
        terminal=np.pad(terminal, (0, added), constant_values=True),
        mask=None if mask.all() else mask,
        states=[*range(n_states), "end"] if added else None,
    )


def _unwrapped(env: Any) -> Any:
    """The environment under its wrappers, if its table describes what they show."""
    import gymnasium

    harmless = [gymnasium.Wrapper, *(getattr(gymnasium.wrappers, it) for it in _WATCHERS.split())]
    while isinstance(env, gymnasium.Wrapper):
        if not any(type(env).step is it.step and type(env).reset is it.reset for it in harmless):
            raise ValueError(
                f"The table does not show what {type(env).__name__} may change. Pass env.unwrapped."
            )
        env = env.env
    if not hasattr(env, "P"):
        raise TypeError(f"{type(env).__name__} has no transition table P, so it gives no model.")
    for space in env.observation_space, env.action_space:
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(f"A table needs Discrete spaces that start at 0, not {space}.")
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's table leaves out fickle_passenger, so its values would be wrong.")
    return env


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
