"""The cells of a square or hexagonal map."""

from typing import Any

import jax
import numpy as np

from .._numerics.xla.programs import jit
from ..models import Grid
from . import _style as style
from ._style import Axes

_ROW_HEIGHT = 3**0.5 / 2
_TURNS = np.pi / 6 + np.arange(6) * np.pi / 3
_HEXAGON = np.stack([np.cos(_TURNS), np.sin(_TURNS)], 1) / 3**0.5
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
# A square map of more cells is one image, with no lines between them.
_MOST_TILES = 2500


def grid_of(problem: Any) -> Grid | None:
    """The map of a problem or of a POMDP's hidden states, unless it has no cells."""
    grid = getattr(getattr(problem, "mdp", problem), "grid", None)
    return grid if grid and any(grid.cells) else None


def terminal_states(problem: Any) -> np.ndarray:
    """Whether each state of a finite problem ends the episode."""
    if (flags := getattr(problem, "terminal", None)) is None:
        states = np.arange(problem.n_states, dtype=np.int32)
        flags = jit(jax.vmap(lambda state: problem.is_terminal(state)))(states)
    return np.asarray(flags, bool)


class Board:
    """Where the states lie in the plane. Neighbours are 1 apart, and y grows downwards.

    Attributes:
        states: Those that are on the map.
        centres: The `(x, y)` of each of them.
        extent: The width and height of the map.
    """

    def __init__(self, grid: Grid) -> None:
        self.hexagonal = grid.hexagonal
        self.states = np.flatnonzero([cell is not None for cell in grid.cells])
        self.cells = np.array([cell for cell in grid.cells if cell is not None]).reshape(-1, 2)
        rows, columns = self.cells.T
        self.row_height = _ROW_HEIGHT if grid.hexagonal else 1.0
        shifts = grid.hexagonal * (rows % 2) / 2
        self.centres = np.stack([columns + shifts, rows * self.row_height], 1)
        self.extent = np.ptp(self.centres, axis=0) + 1.2

    def figure_size(self) -> tuple[float, float]:
        """Inches for the map, its axes and a colour bar."""
        width, height = self.extent * min(0.75, 7.5 / self.extent[0], 5.5 / self.extent[1])
        return width + 2, max(height + 0.8, 1.8)

    def paint(self, ax: Axes, values: np.ndarray, **scale: Any) -> Any:
        """Colour each cell by its number, over a grey that shows where there is none."""
        from matplotlib.collections import PolyCollection

        low, high = self.cells.min(0), self.cells.max(0)
        outline = _HEXAGON if self.hexagonal else _SQUARE
        if tiled := self.hexagonal or len(self.cells) <= _MOST_TILES:
            width = min(1.0, 20 / self.extent.max())
            corners: Any = self.centres[:, None] + outline
            artist = PolyCollection(corners, array=values, edgecolors="white", lw=width, **scale)
            ax.add_collection(artist)
        else:
            image = np.full(high - low + 1, np.nan)
            image[*(self.cells - low).T] = values
            edges = low[1] - 0.5, high[1] + 0.5, high[0] + 0.5, low[0] - 0.5
            artist = ax.imshow(image, extent=edges, **scale)
        (left, top), (right, bottom) = self.centres.min(0), self.centres.max(0)
        across, down = outline.max(0)
        ax.set(xlim=(left - across, right + across), ylim=(bottom + down, top - down))
        ax.set(aspect="equal", facecolor="white" if self.hexagonal else "#B0B0B0")
        style.whole_ticks(ax.xaxis)
        rows = range(low[0], high[0] + 1, 1 + (high[0] - low[0]) // 12)
        if tiled:
            ax.set_yticks([row * self.row_height for row in rows], map(str, rows))
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
        style.name_axes(ax, "Column", "Row")
        return artist
