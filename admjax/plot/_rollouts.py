"""States, still and moving."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..core import Problem, Rollouts
from ..core._errors import as_count, as_real
from ..models._labels import position
from . import _checks as checks
from . import _style as style
from ._frames import scene, scene_size
from ._style import Axes

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation

_MOST_FRAMES = 100


def state(problem: Problem, state: Any, *, ax: Axes | None = None) -> Axes:
    """One state: on the map, as a drawing (cart-pole, mountain car and 2048), or by its name."""
    checks.require_one(problem)
    if hasattr(problem, "n_states") and hasattr(problem, "states"):
        state = np.int32(position("state", problem.states, state))  # pyright: ignore
    ax = style.axes(ax, scene_size(problem))
    scene(ax, problem)(state)
    return ax


def animate(
    problem: Problem,
    runs: Rollouts,
    *,
    episode: int = 0,
    every: int | None = None,
    fps: float | None = None,
    ax: Axes | None = None,
) -> "FuncAnimation":
    """One episode as an animation, which a notebook plays and `.save("episode.gif")` writes.

    Args:
        problem: The problem that was run.
        runs: What `rollout` returned with `record=True`.
        episode: Which one to show.
        every: The steps per frame; by default enough to keep to about 100 frames.
        fps: Frames per second; by default 4 for a short episode, rising to 20.
    """
    checks.require_one(problem)
    if not isinstance(runs, Rollouts) or runs.states is None:
        raise ValueError("animate needs what rollout returns with record=True.")
    lengths = checks.numbers("lengths", runs.lengths, 1)
    if as_count("episode", episode, least=0) >= len(lengths):
        raise ValueError(f"episode must be from 0 to {len(lengths) - 1}, not {episode}.")
    length = int(lengths[episode])
    every = max(-(-length // _MOST_FRAMES), 1) if every is None else as_count("every", every)
    steps = [*range(0, length, every), length]
    rate = np.clip(len(steps) / 5, 4, 20) if fps is None else as_real("fps", fps, above=0)
    states = jax.tree.map(lambda leaf: np.asarray(leaf)[episode], runs.states)
    rewards = np.asarray(runs.rewards, float)[episode]
    totals = np.cumsum(np.insert(rewards, 0, 0, axis=0), axis=0)

    own = ax is None
    ax = style.axes(ax, np.add(scene_size(problem), (0, 0.3)).tolist())
    from ._artists import Animation

    show = scene(ax, problem)

    def frame(step: int) -> Any:
        show(jax.tree.map(lambda leaf: leaf[step], states))
        total = ", ".join(f"{part:z.4g}" for part in np.ravel(totals[step]))
        return [ax.set_title(f"Step {step}, total reward {total}", size="medium")]

    figure: Any = ax.figure
    frame(0)
    if own:
        # Laying out each frame afresh would be slow, and would make the picture jitter.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        _keep_from_notebook(figure)
    return Animation(figure, frame, steps, interval=1000 / float(rate))


def _keep_from_notebook(figure: Any) -> None:
    """Or a notebook would show a still frame beside the player."""
    from matplotlib import get_backend, pyplot

    if "inline" in get_backend():
        pyplot.close(figure)
