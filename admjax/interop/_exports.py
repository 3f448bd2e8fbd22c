"""Handing problems to other libraries, which are imported only here, on use."""

import inspect
from typing import Any

from ..core import Problem
from ..core._errors import as_count, require_extra
from ..core._interfaces import require_problem
from ..models._game import FiniteGame
from ..problems._catalogue import NAMES, constructor_of
from ._episodes import Episodes


def to_gymnasium(
    problem: Problem,
    *,
    max_episode_steps: int | None = None,
    num_envs: int | None = None,
    render_mode: str | None = None,
    unavailable_reward: float | None = None,
) -> Any:
    """A `gymnasium.Env` or, with `num_envs`, a `VectorEnv` that steps them all in one call.

    `info["action_mask"]` gives the available actions. For a finite problem, `info["mean"]` is the
    step's expected reward. The problem's own horizon is a termination. A `Box` of one number gets
    an axis of length 1.

    Args:
        problem: Any problem with one player.
        max_episode_steps: The step at which an episode is truncated.
        num_envs: How many episodes to run side by side.
        render_mode: `"ansi"` or `"rgb_array"`.
        unavailable_reward: For trainers that ignore masks: an unavailable action pays this, and
            leaves the state as it is. By default it is an error.

    Example:
        >>> import admjax as adm
        >>> env = adm.interop.to_gymnasium(adm.problems.cliff_walking())
        >>> env.reset(seed=0)[0], env.step(0)[:4]
        (36, (24, -1.0, False, False))
    """
    require_extra("gymnasium", "gymnasium")
    from ._gymnasium import Environment, Environments

    require_problem(problem)
    if isinstance(problem.action_space, tuple):
        raise TypeError(f"{type(problem).__name__} has several players. Use to_pettingzoo.")
    count = 1 if num_envs is None else as_count("num_envs", num_envs)
    episodes = Episodes(problem, count, max_episode_steps, unavailable_reward)
    return (Environment if num_envs is None else Environments)(episodes, render_mode)


def to_pettingzoo(
    game: Problem, *, max_episode_steps: int | None = None, render_mode: str | None = None
) -> Any:
    """A `pettingzoo.ParallelEnv` whose agents are `player_0`, `player_1` and so on.

    The arguments are those of `to_gymnasium`. It renders only as `"ansi"`.
    """
    require_extra("pettingzoo", "pettingzoo")
    from ._pettingzoo import Game

    require_problem(game)
    if not isinstance(game.action_space, tuple):
        raise TypeError(f"{type(game).__name__} has one player. Use to_gymnasium.")
    return Game(Episodes(game, 1, max_episode_steps, None), render_mode)


def register_gymnasium() -> None:
    """Give each catalogue problem of one player an id, such as `admjax/hex_world-v0`.

    `gymnasium.make` and `make_vec` then take the constructor's arguments, with `seed` in place of
    a key, and those of `to_gymnasium`.
    """
    require_extra("gymnasium", "gymnasium")
    import gymnasium

    # Gymnasium can write a spec as JSON, and make it in another process, only from a path.
    make = f"{__package__}._registry:from_catalogue"
    for name in NAMES:
        if _has_one_player(name) and (id := f"admjax/{name}-v0") not in gymnasium.registry:
            gymnasium.register(id, make, vector_entry_point=make, kwargs={"catalogue_name": name})


def _has_one_player(name: str) -> bool:
    kind = inspect.signature(constructor_of(name), eval_str=True).return_annotation
    kinds = getattr(kind, "__args__", (kind,))
    return all(issubclass(kind, Problem) and not issubclass(kind, FiniteGame) for kind in kinds)
