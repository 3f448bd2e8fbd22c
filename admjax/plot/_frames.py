"""The states of a problem, still and moving."""

import functools
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import UInt8

from .._numerics.xla.programs import filter_jit
from ..core import Problem, Rollouts
from ..core._errors import as_count, as_real
from ..core._interfaces import given_start, settled_outcomes
from ..models._labels import position, sketch
from ..problems._control import CartPole, MountainCar
from ..problems._episodic import is_taxi
from ..problems._game_2048 import Game2048
from . import _checks as checks
from . import _style as style
from . import _taxi as taxi
from ._board import Board, grid_of, terminal_states
from ._style import Axes

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation

# Moves what has been drawn to a state.
Show = Callable[[Any], None]
# A shut cell cannot be stood on. An end is terminal, for no special reward.
_FLOOR, _SHUT, _END, _PAYS, _COSTS = range(5)
_MOST_INSPECTED, _MOST_SIGNS, _MOST_FRAMES = 10_000, 100, 100


def state(problem: Problem, state: Any, *, ax: Axes | None = None) -> Axes:
    """One state: on the map, as a drawing (cart-pole, mountain car, taxi, 2048), or by name."""
    checks.require_one(problem)
    if hasattr(problem, "n_states") and hasattr(problem, "states"):
        state = np.int32(position("state", problem.states, state))  # pyright: ignore
    ax = style.axes(ax, _scene_size(problem))
    _scene(ax, problem)(state)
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
    ax = style.axes(ax, np.add(_scene_size(problem), (0, 0.3)).tolist())
    from ._artists import Animation

    show = _scene(ax, problem)

    def frame(step: int) -> Any:
        show(jax.tree.map(lambda leaf: leaf[step], states))
        total = ", ".join(f"{part:z.4g}" for part in np.ravel(totals[step]))
        return [ax.set_title(f"Step {step}, total reward {total}", size="medium")]

    figure: Any = ax.figure
    frame(0)
    if own:
        from matplotlib import pyplot

        # Laying out each frame afresh would be slow, and would make the picture jitter.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        if "inline" in pyplot.get_backend():
            pyplot.close(figure)  # or a notebook would show a still frame beside the player
    return Animation(figure, frame, steps, interval=1000 / float(rate))


def pixels(problem: Any, state: Any) -> UInt8[np.ndarray, "height width 3"]:
    """A state as an image of 480 by 320 pixels."""
    ax = style.axes(style.detached(dpi=80, facecolor="white"), (6, 4))
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    ax.set_position((0.03, 0.03, 0.94, 0.94))
    _scene(ax, problem)(state)
    ax.xaxis.set_visible(False)
    ax.yaxis.set_visible(False)
    ax.spines[:].set_visible(False)
    canvas = FigureCanvasAgg(ax.figure)  # pyright: ignore[reportArgumentType]
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()


def _scene_size(problem: Any) -> tuple[float, float]:
    """The inches that suit a figure of the problem."""
    if grid := grid_of(problem):
        width, height = Board(grid).figure_size()
        return max(width - 1, 3.5), height
    return (6.4, 2.0) if isinstance(problem, CartPole) else (6.0, 3.5)


def _scene(ax: Axes, problem: Any) -> Show:
    """Draw what never moves."""
    if grid := grid_of(problem):
        return _map(ax, getattr(problem, "mdp", problem), Board(grid))
    if is_taxi(problem):
        return taxi.scene(ax, problem)
    for kind, draw in ((CartPole, _cart_pole), (MountainCar, _mountain_car), (Game2048, _tiles)):
        if isinstance(problem, kind):
            return functools.partial(_checked, draw(ax, problem), problem.observation_space.shape)
    return _words(ax, problem)


def _checked(show: Show, shape: tuple[int, ...], state: Any) -> None:
    if np.shape(state) != shape:
        raise ValueError(f"A state of this problem has shape {shape}, not {np.shape(state)}.")
    checks.finite("The state", state, len(shape))
    show(state)


def _map(ax: Axes, problem: Any, board: Board) -> Show:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Circle

    from ._artists import ScaledText

    kinds = _kinds(problem)[board.states]
    pays, costs = style.tint(style.GREEN, 0.6), style.tint(style.RED, 0.7)
    shades = [style.PALE, style.GREY, "#333333", pays, costs]
    board.paint(ax, kinds, cmap=ListedColormap(shades), clim=(-0.5, 4.5))
    for kind, sign in ((_END, "■"), (_PAYS, "+"), (_COSTS, "\N{MINUS SIGN}")):
        for at in board.centres[kinds == kind][:_MOST_SIGNS]:
            ScaledText(ax, at, sign, 0.5, weight="bold", color="white" if kind == _END else "black")
    player = Circle((0, 0), max(0.3, board.extent.max() / 100), color=style.BLUE, zorder=3)
    ax.add_patch(player)
    box = {"facecolor": "white", "edgecolor": style.GREY, "boxstyle": "round"}
    note = _centred(ax, bbox=box)

    def show(state: Any) -> None:
        here = board.centres[board.states == int(state)]
        player.set_visible(len(here) > 0)
        note.set(visible=not len(here), text=style.wrapped(problem.states[int(state)]))
        if len(here):
            player.set_center(here[0])

    return show


def _kinds(problem: Any) -> np.ndarray:
    """What each state is to a player, as far as the outcomes tell."""
    ends = terminal_states(problem)
    if problem.n_states > _MOST_INSPECTED:
        return np.where(ends, _END, _FLOOR)
    probs, reached, rewards = map(np.asarray, _outcomes(problem))
    moves = probs * (reached != np.arange(len(ends))[:, None, None])
    arrivals, paid = (
        np.bincount(reached.ravel(), w.ravel(), len(ends)) for w in (moves, moves * rewards)
    )
    # A cell stands out by what every action there pays, or else by what arriving pays.
    by_action = (probs * rewards).sum(2)
    usual, on_arrival = np.median(by_action[~ends]), paid / np.where(arrivals > 0, arrivals, 1)
    least = 0.2 * abs(by_action - usual).max() + 1e-30
    alike = (np.ptp(by_action, axis=1) < 1e-3 * least) & ~ends
    extra = np.where(alike, by_action[:, 0] - usual, 0)
    if not (abs(extra) > least).any():
        extra = np.where(ends & (arrivals > 0), on_arrival - usual, 0)
    unreached = (arrivals == 0) & (np.asarray(given_start(problem)) == 0)
    cases = extra > least, extra < -least, ends, unreached
    return np.select(cases, (_PAYS, _COSTS, _END, _SHUT), _FLOOR)


@filter_jit
def _outcomes(problem: Any) -> Any:
    pairs: Any = np.indices((problem.n_states, problem.n_actions), np.int32)
    return jax.vmap(jax.vmap(functools.partial(settled_outcomes, problem)))(*pairs)


def _cart_pole(ax: Axes, problem: Any) -> Show:
    from matplotlib.patches import Rectangle

    limit, length = float(problem.x_limit), float(problem.pole_length)
    ax.plot([-limit, limit], [-0.15 * length] * 2, color=style.GREY, marker="|", markersize=12)
    cart = Rectangle((0, -0.15 * length), 0.6 * length, 0.3 * length, color=style.BLUE)
    ax.add_patch(cart)
    (pole,) = ax.plot([], [], color=style.ORANGE, lw=4, solid_capstyle="round")
    reach = limit + length / 2
    ax.set(xlim=(-reach, reach), ylim=(-0.5 * length, 1.6 * length), aspect="equal")
    style.name_axes(ax, "Position", "Height")

    def show(state: Any) -> None:
        x, _, angle, _ = np.asarray(state)
        cart.set_x(x - 0.3 * length)
        pole.set_data([x, x + length * np.sin(angle)], [0, length * np.cos(angle)])

    return show


def _mountain_car(ax: Axes, problem: Any) -> Show:
    from matplotlib.patches import Polygon

    def height(x: Any) -> Any:
        return (1 + np.sin(3 * x)) / 3

    space = problem.observation_space
    left, goal = float(np.asarray(space.low)[0]), float(np.asarray(space.high)[0])
    road, top = np.linspace(left - 0.1, goal + 0.1, 100), height(goal)
    ax.fill_between(road, -0.1, height(road), facecolor=style.PALE)
    ax.plot(road, height(road), color=style.GREY)
    ax.plot([goal, goal], [top, top + 0.2], color=style.INK)
    ax.fill([goal, goal + 0.09, goal], top + np.array([0.2, 0.16, 0.12]), color=style.ORANGE)
    outline = np.array([-8 + 2j, 8 + 2j, 8 + 6j, 4 + 7j, 2 + 10j, -5 + 10j, -8 + 6j]) / 100
    car = Polygon([(0, 0)], color=style.BLUE, zorder=3)
    ax.add_patch(car)
    (wheels,) = ax.plot([], [], "o", color=style.INK, markersize=8, zorder=4)
    ax.set(xlim=road[[0, -1]], ylim=(-0.1, 0.95), aspect="equal")
    style.name_axes(ax, "Position", "Height")

    def show(state: Any) -> None:
        x = float(np.asarray(state)[0])
        here, turn = x + 1j * height(x), np.exp(1j * np.arctan(np.cos(3 * x)))
        body, axles = here + turn * outline, here + turn * (np.array([-0.045, 0.045]) + 0.02j)
        car.set_xy(np.stack([body.real, body.imag], 1))
        wheels.set_data(axles.real, axles.imag)

    return show


def _tiles(ax: Axes, problem: Any) -> Show:
    tiles = ax.pcolormesh(np.zeros((4, 4)), cmap="Blues", vmin=-1, vmax=13, edgecolors="white")
    centred: Any = {"ha": "center", "va": "center", "size": 15, "weight": "bold"}
    texts = [ax.text(column + 0.5, row + 0.5, "", **centred) for row, column in np.ndindex(4, 4)]
    ax.set(ylim=(4, 0), aspect="equal")
    ax.set_axis_off()

    def show(state: Any) -> None:
        tiles.set_array(np.asarray(state))
        for text, power in zip(texts, np.ravel(state).tolist(), strict=True):
            text.set(text=str(2**power) if power else "", color="white" if power > 7 else style.INK)

    return show


def _words(ax: Axes, problem: Any) -> Show:
    ax.set_axis_off()
    note = _centred(ax, size=14)

    def show(state: Any) -> None:
        lines = [part for line in sketch(problem, state) for part in textwrap.wrap(line, 50)]
        note.set_text("\n".join(lines[:12] + ["..."] * (len(lines) > 12)))

    return show


def _centred(ax: Axes, **look: Any) -> Any:
    look |= {"ha": "center", "va": "center", **style.LITERAL}
    return ax.text(0.5, 0.5, "", transform=ax.transAxes, **look)
