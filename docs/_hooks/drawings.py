"""Pictures of a model's own tables, for problems that have no map."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, RegularPolygon
from matplotlib.path import Path

from admjax.plot._style import BLUE, GREEN, GREY, PALE, RED, name_axes, tint
from admjax.problems._hex import MAPS

CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}
ARROW: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 9, "color": BLUE}


def numbers(values: Any) -> str:
    text = ", ".join(f"{value:z.4g}" for value in np.ravel(values).tolist())
    return text.replace("-", "\N{MINUS SIGN}")


def chains(ax: Axes, T: Any, R: Any, states: Sequence[Any], actions: Sequence[Any]) -> None:
    """A row of states for each action, with what it pays there and where it leads."""
    T, R = np.asarray(T), np.asarray(R)
    for s, a in np.ndindex(T.shape[:2]):
        pay = R[s, a].sum()
        fill = tint(GREEN, 0.3) if pay > 0 else tint(RED, 0.3) if pay < 0 else PALE
        box = {"boxstyle": "round,pad=0.35", "facecolor": fill, "edgecolor": GREY}
        ax.text(s, a, numbers(R[s, a]), bbox=box, size=9, **CENTRED)
    clear = 0.08 + 0.01 * len(states) if R.ndim == 2 else 0.23
    for s, a, then in np.argwhere(T * (1 - np.eye(len(T)))[:, None]).tolist():
        # Moves to the right pass above the row, and moves to the left below it.
        p, rise = T[s, a, then], 0.19 * (s - then)
        margin = clear * np.sign(then - s)
        corners = (
            (s + margin, a + rise / 2),
            ((s + then) / 2, a + 1.5 * rise),
            (then - margin, a + rise / 2),
        )
        arc = Path(corners, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        ax.add_patch(FancyArrowPatch(path=arc, lw=0.5 + 1.5 * p, **ARROW))
        box = {"boxstyle": "square,pad=0.1", "color": "white"}
        ax.text((s + then) / 2, a + rise, numbers(p), size=8, color=BLUE, bbox=box, **CENTRED)
    ax.set(xlim=(-0.35, len(states) - 0.65), ylim=(len(actions) - 0.5, -0.5))
    named(ax, states, actions, "State", "")


def named(ax: Axes, columns: Sequence[Any], rows: Sequence[Any], across: str, down: str) -> None:
    ax.set_xticks(range(len(columns)), [str(label) for label in columns])
    ax.set_yticks(range(len(rows)), [str(label) for label in rows])
    ax.tick_params(length=0)
    name_axes(ax, across, down).spines[:].set_visible(False)


def transitions(ax: Axes, mdp: Any) -> None:
    chains(ax, mdp.T, mdp.R, mdp.states, mdp.actions)


def joint_transitions(ax: Axes, game: Any) -> None:
    actions, n = [", ".join(each) for each in itertools.product(*game.actions)], len(game.states)
    R = np.moveaxis(np.reshape(game.R, (-1, n, len(actions))), 0, -1)
    chains(ax, np.reshape(game.T, (n, -1, n)), R, game.states, actions)


def heat(ax: Axes, table: Any, across: str, down: str, label: str, **look: Any) -> None:
    bar = ax.figure.colorbar(ax.imshow(table, **look), ax=ax, label=label)
    bar.ax.locator_params(axis="y", integer=True, steps=[1, 2, 5, 10], min_n_ticks=3)
    ax.locator_params(integer=True, steps=[1, 2, 5, 10])
    name_axes(ax, across, down)


def matrix(ax: Axes, mdp: Any) -> None:
    heat(ax, mdp.T[:, 0], "Next state", "State", "Probability", cmap="Blues")


def payoffs(ax: Axes, game: Any) -> None:
    R = np.asarray(game.R)
    reach = 2 * abs(R).max()
    ax.imshow(R[0], cmap="RdBu", vmin=-reach, vmax=reach, aspect=0.65)
    for row, column in np.ndindex(R[0].shape):
        ax.text(column, row, numbers(R[:, row, column]), size=13, **CENTRED)
    named(ax, game.actions[1], game.actions[0], "Second player", "First player")


def arms(ax: Axes, bandit: Any) -> None:
    chances = np.asarray(bandit.R[0])
    ax.bar_label(ax.bar([str(a) for a in bandit.actions], chances, 0.6, color=BLUE), fmt="%.2f")
    name_axes(ax, "Arm", "Chance of paying").set_ylim(0, 1)


def hunt(ax: Axes, predators: Sequence[int], prey: int) -> None:
    rows, columns = np.array(MAPS["standard"]).T
    centres = np.stack([columns + rows % 2 / 2, -rows * 3**0.5 / 2], 1)
    for tile, centre in enumerate(centres):
        ax.add_patch(
            RegularPolygon(centre, 6, radius=3**-0.5, facecolor=PALE, edgecolor="white", lw=2)
        )
        ax.text(centre[0], centre[1] - 0.33, str(tile), color=GREY, size=8, **CENTRED)
    ax.plot(*centres[list(predators)].T, "^", color=RED, ms=14, label="Predator")
    ax.plot(*centres[prey], "o", color=BLUE, ms=13, label="Prey")
    ax.legend(loc="upper right", frameon=False, markerscale=0.7)
    ax.set_aspect("equal")
    ax.set_axis_off()
