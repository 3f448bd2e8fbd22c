"""Cells, and the moves between them. A cell is `(row, column)`, with row 0 on top."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from ..models import Grid
from ..models._mdp import move

Cell = Sequence[int]
Cells = Int[np.ndarray, "s 2"]

NESW = ("north", "east", "south", "west")
UP_DOWN_LEFT_RIGHT = ("up", "down", "left", "right")

# A heading is `row + column * 1j`, so that a turn is a product.
_HEADINGS = {"↑": -1, "→": 1j, "↓": 1, "←": -1j}
_TURNS = {"left": 1j, "right": -1j, "back": -1, "stay": 0}

_ARROWS = {
    **dict(zip(NESW, "↑→↓←", strict=True)),
    **dict(zip(UP_DOWN_LEFT_RIGHT, "↑↓←→", strict=True)),
    **{"northeast": "↗", "northwest": "↖", "southwest": "↙", "southeast": "↘"},
}


def as_cells(name: str, cells: Iterable[Cell]) -> Cells:
    """Distinct cells, in the order given."""
    try:
        pairs = [(row, column) for row, column in cells]
    except (TypeError, ValueError):
        raise ValueError(f"{name} takes cells (row, column), not {cells!r}.") from None
    for cell, count in Counter(pairs).items():
        if not all(isinstance(index, int | np.integer) and index >= 0 for index in cell):
            raise ValueError(f"{name} has the cell {cell}, but cells are whole numbers from 0.")
        if count > 1:
            raise ValueError(f"{name} has the cell {cell} twice.")
    return np.array(pairs, int).reshape(-1, 2)


def locate(name: str, wanted: Iterable[Cell], cells: Cells) -> Int[np.ndarray, " n"]:
    """The position in `cells` of each wanted cell."""
    positions = {tuple(cell): position for position, cell in enumerate(cells.tolist())}
    try:
        return np.array([positions[tuple(cell)] for cell in as_cells(name, wanted).tolist()], int)
    except KeyError as missing:
        raise ValueError(f"{name} has the cell {missing}, which is not open on the map.") from None


def read_layout(layout: str | Sequence[str], letters: str) -> Shaped[np.ndarray, "rows columns"]:
    """A rectangle of letters, from its rows or from one string with white space between them."""
    rows = layout.split() if isinstance(layout, str) else layout
    if not (isinstance(rows, Sequence) and all(isinstance(row, str) for row in rows) and any(rows)):
        raise ValueError(f"layout must be rows of the letters {letters}, not {layout!r}.")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"Row {number} of layout has {len(row)} letters, but row 0 has {len(rows[0])}."
            )
        if unknown := [letter for letter in row if letter not in letters]:
            raise ValueError(f"Row {number} of layout has {unknown[0]!r}, not one of {letters}.")
    return np.array([list(row) for row in rows])


def rectangle(rows: int, columns: int) -> Cells:
    """Every cell, in row-major order."""
    return np.indices((rows, columns)).reshape(2, -1).T


def walk(cells: Cells, actions: Sequence[str], *slips: str) -> Int[np.ndarray, "s a k"]:
    """`move` on a square grid, with an outcome for the action's heading and one for each slip."""
    turns: list[complex] = [1, *(_TURNS[slip] for slip in slips)]
    steps = np.outer([_HEADINGS[_ARROWS[action]] for action in actions], turns)
    return move(cells, np.stack([steps.real, steps.imag], -1).astype(int)[None])


def with_end(
    successors: Int[np.ndarray, "s a k"], exits: Int[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, "s+1 a k"], Bool[np.ndarray, " s+1"]]:
    """Add a terminal state, to which every action at an exit leads. Also returns its flags."""
    end = len(successors)
    successors = np.concatenate([successors, successors[:1]])
    successors[[*exits, end]] = end
    return successors, np.arange(end + 1) == end


def labels(
    cells: Cells, actions: Sequence[str], *, end: bool = False, hexagonal: bool = False
) -> dict[str, Any]:
    """A model's `states`, `actions` and `grid`."""
    states = [(row, column) for row, column in cells.tolist()]
    grid = Grid(states + [None] * end, [_ARROWS[action] for action in actions], hexagonal)
    return {"states": states + ["end"] * end, "actions": actions, "grid": grid}
