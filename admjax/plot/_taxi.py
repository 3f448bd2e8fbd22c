"""The town of `problems.taxi`, whose states are more than a place on its map."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core._interfaces import given_start
from ..models import Grid
from ..problems._episodic import ABOARD, TAXI_STOPS, TAXI_WALLS
from . import _style as style
from ._board import Board
from ._style import Axes

_SIDE, _ARROWS = 5, (*"↓↑→←", "pick", "drop")
# The column at which the second leg of a fare is drawn.
_SECOND = _SIDE + 1


def fare_of(taxi: Any) -> tuple[int, int]:
    """The stops of the likeliest start: where the passenger waits, and where they are going."""
    *_, passenger, destination = taxi.states[int(np.argmax(given_start(taxi)))]
    waits = passenger not in (ABOARD, destination)
    return passenger if waits else (destination + 1) % len(TAXI_STOPS), destination


def legs(taxi: Any) -> Grid:
    """Two towns side by side: before the passenger of one fare is picked up, and after."""
    source, destination = fare_of(taxi)
    shifts = {(source, destination): 0, (ABOARD, destination): _SECOND}
    cells = [(s[0], s[1] + shifts[s[2:]]) if s[2:] in shifts else None for s in taxi.states]
    return Grid(cells, _ARROWS)


def mark_legs(ax: Axes, taxi: Any) -> Axes:
    """Add the walls, the stop that each leg makes for, and the names, to a map of `legs`."""
    from ._artists import ScaledText

    titles = "Fetching from {}", "Delivering to {}"
    for shift, stop, title in zip((0, _SECOND), fare_of(taxi), titles, strict=True):
        _walls(ax, shift)
        _frame(ax, TAXI_STOPS[stop], shift)
        ScaledText(ax, (shift + _SIDE // 2, -0.8), title.format(TAXI_STOPS[stop]), 0.3)
    columns = [*range(_SIDE), *range(_SECOND, _SECOND + _SIDE)]
    ax.set_xticks(columns, [str(column % _SECOND) for column in columns])
    ax.set(facecolor="white", ylim=(_SIDE - 0.5, -1.1))
    return ax


def scene(ax: Axes, taxi: Any) -> Callable[[Any], None]:
    """Draw the town, and return what moves the taxi, the passenger and the destination."""
    from matplotlib.patches import Circle

    town = Board(Grid(list(np.ndindex(_SIDE, _SIDE)), _ARROWS))
    town.paint(ax, np.zeros(_SIDE**2), cmap="Greys", clim=(-1, 5))
    _walls(ax, 0)
    car = Circle((0, 0), 0.36, color=style.BLUE, zorder=3)
    rider = Circle((0, 0), 0.16, color=style.ORANGE, zorder=4)
    ax.add_patch(car)
    ax.add_patch(rider)
    goal = _frame(ax, (0, 0), 0)
    style.legend(ax, [(car, "Taxi"), (rider, "Passenger"), (goal, "Destination")], beside=True)

    def show(state: Any) -> None:
        row, column, passenger, destination = taxi.states[int(state)]
        car.set_center((column, row))
        rider.set_center((column, row) if passenger == ABOARD else TAXI_STOPS[passenger][::-1])
        goal.set_xy(np.subtract(TAXI_STOPS[destination][::-1], 0.5))

    return show


def _walls(ax: Axes, shift: int) -> None:
    rows, columns = np.transpose(TAXI_WALLS)
    ax.vlines(columns + shift + 0.5, rows - 0.5, rows + 0.5, color="black", lw=4)


def _frame(ax: Axes, cell: tuple[int, int], shift: int) -> Any:
    from matplotlib.patches import Rectangle

    corner = cell[1] + shift - 0.5, cell[0] - 0.5
    return ax.add_patch(Rectangle(corner, 1, 1, ec=style.RED, lw=3, fill=False, clip_on=False))
