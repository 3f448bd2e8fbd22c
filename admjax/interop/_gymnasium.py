"""A problem as a Gymnasium environment, or as a vector of them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..core import Discrete, Problem
from ..core._interfaces import Space
from ..models._labels import sketch
from ._episodes import Episodes

_METADATA = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}
Info = dict[str, Any]


def gymnasium_space(space: Space) -> gymnasium.Space[Any]:
    """The same set, in Gymnasium's types."""
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.n)
    low, high = np.array(space.low), np.array(space.high)
    # Trainers expect a Box to have an axis.
    return gymnasium.spaces.Box(np.atleast_1d(low), np.atleast_1d(high), dtype=low.dtype.type)


def outward(space: gymnasium.Space[Any], members: Any) -> np.ndarray:
    """A copy of a batch of observations, in the shape and type of Gymnasium's space."""
    return np.array(members, space.dtype).reshape(-1, *(space.shape or ()))


def inward(space: Space, actions: Any) -> np.ndarray:
    """A batch of actions, without the axis that `gymnasium_space` gives to one number."""
    actions = np.asarray(actions)
    return actions[:, 0] if space.shape == () and actions.shape[1:] == (1,) else actions


def picture(episodes: Episodes, episode: int, mode: str | None) -> Any:
    """One episode's state, as text or as pixels."""
    if mode == "rgb_array":
        from ..plot._frames import pixels

        return pixels(episodes.problem, episodes.state(episode))
    return mode and "\n".join(sketch(episodes.problem, episodes.state(episode))) + "\n"


def _checked_mode(mode: str | None) -> str | None:
    if mode not in (None, *_METADATA["render_modes"]):
        raise ValueError(f"render_mode must be 'ansi', 'rgb_array' or None, not {mode!r}.")
    return mode


def _info(episodes: Episodes, mean: Any = None) -> dict[str, np.ndarray]:
    masks = episodes.now.available
    info = {} if masks is None else {"action_mask": np.array(masks, np.int8)}
    return info if mean is None else info | {"mean": np.array(mean, float)}


class Environment(gymnasium.Env[Any, Any]):
    """What `to_gymnasium` returns."""

    metadata = _METADATA

    def __init__(self, episodes: Episodes, render_mode: str | None) -> None:
        self._episodes, self.render_mode = episodes, _checked_mode(render_mode)
        self.problem: Problem = episodes.problem
        self.action_space = gymnasium_space(self.problem.action_space)
        self.observation_space = gymnasium_space(self.problem.observation_space)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self._episodes.reset(self.np_random)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        episodes = self._episodes
        paid = episodes.step(self.np_random, inward(self.problem.action_space, [action]))
        flags = bool(episodes.now.terminated[0]), bool(episodes.truncated[0])
        return self._observation(), float(paid.reward[0]), *flags, self._info(paid.mean)

    def action_masks(self) -> np.ndarray:
        """Which actions are available, as maskable trainers ask for it."""
        if not isinstance(self.problem.action_space, Discrete):
            raise TypeError("Only Discrete actions have masks, and this problem's are a Box.")
        return self._info()["action_mask"].astype(bool)

    def render(self) -> Any:
        return picture(self._episodes, 0, self.render_mode)

    def _observation(self) -> Any:
        observation = outward(self.observation_space, self._episodes.now.observation)[0]
        return observation if observation.ndim else int(observation)

    def _info(self, mean: Any = None) -> Info:
        return {name: batch[0] for name, batch in _info(self._episodes, mean).items()}


class Environments(VectorEnv[Any, Any, Any]):
    """What `to_gymnasium` returns with `num_envs`. An ended episode restarts on the next step."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, episodes: Episodes, render_mode: str | None) -> None:
        self._episodes, self.render_mode = episodes, _checked_mode(render_mode)
        self.problem: Problem = episodes.problem
        self.num_envs, self._ended = episodes.count, np.zeros(episodes.count, bool)
        self.single_action_space = gymnasium_space(self.problem.action_space)
        self.single_observation_space = gymnasium_space(self.problem.observation_space)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask")
        self._episodes.reset(self.np_random, chosen)
        self._ended &= False if chosen is None else ~np.asarray(chosen, bool)
        return self._observations(), self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        episodes = self._episodes
        actions = inward(self.problem.action_space, actions)
        paid = episodes.step(self.np_random, actions, self._ended)
        terminated, truncated = episodes.now.terminated & ~self._ended, episodes.truncated
        self._ended = np.array(terminated | truncated)
        rewards = np.array(paid.reward, float)
        return self._observations(), rewards, terminated, truncated, self._info(paid.mean)

    def render(self) -> Any:
        frames = (picture(self._episodes, at, self.render_mode) for at in range(self.num_envs))
        return self.render_mode and tuple(frames)

    def _observations(self) -> np.ndarray:
        return outward(self.single_observation_space, self._episodes.now.observation)

    def _info(self, mean: Any = None) -> Info:
        info = _info(self._episodes, mean)
        return info | {f"_{name}": np.ones(self.num_envs, bool) for name in info}
