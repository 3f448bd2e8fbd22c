"""A grid's values and policy, drawn in characters."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int
from rich.cells import cell_len
from rich.text import Text

from ..core import FiniteProblem
from ..mdps import AverageSolution, Solution
from ..models import Grid
from ..models._labels import FLOOR, TERMINAL, WALL
from ._output import Page, aligned

_MOST_LINES, _MOST_COLUMNS = 60, 200
_INDIFFERENT = FLOOR
_MEANINGS = {TERMINAL: "terminal", _INDIFFERENT: "any action"}


def draw(
    page: Page,
    problem: FiniteProblem,
    grid: Grid,
    solution: Solution,
    policy: Int[np.ndarray, " s"],
) -> Iterator[Text]:
    """Each cell's value over its arrow, or the arrows alone where there is no room for both."""
    state_at = {cell: state for state, cell in enumerate(grid.cells) if cell is not None}
    rows, columns = (range(min(axis), max(axis) + 1) for axis in zip(*state_at, strict=True))
    too_large = page.text(f"The {len(rows)} x {len(columns)} grid is too large to draw.", "dim")
    if len(rows) > _MOST_LINES:
        yield too_large
        return
    values, Q = np.asarray(solution.U), np.asarray(solution.Q)
    marks = np.array(grid.arrows, object)[policy]
    # With no discount, an action that goes round for ever can tie with one that gets there.
    if float(problem.gamma) < 1 and not isinstance(solution, AverageSolution):
        marks[Q.min(1) == Q.max(1)] = _INDIFFERENT
    marks[np.asarray(getattr(problem, "terminal", False))] = TERMINAL
    symbols = {
        mark: page.text(page.picture(mark)).plain for mark in (*grid.arrows, *_MEANINGS, WALL)
    }
    arrows, numbers = [symbols[mark] for mark in marks], aligned(values, digits=3)

    for layers, gap in (([numbers, arrows], 2), ([numbers, arrows], 1), ([arrows], 1)):
        spaced = len(layers) > 1  # a blank line then shows which value an arrow belongs to
        width = max(cell_len(text) for layer in layers for text in set(layer))
        # Half a cell must be a whole number of characters.
        step = width + gap + (grid.hexagonal and (width + gap) % 2)
        across = step * (len(columns) - 1 + grid.hexagonal / 2) + width
        down = len(rows) * (len(layers) + spaced)
        if across <= min(page.console.width, _MOST_COLUMNS) and down <= _MOST_LINES:
            break
    else:
        yield too_large
        return

    def cell(layer: list[str], state: int | None) -> Text:
        if state is None:
            return Text(symbols[WALL] * width, "dim")
        colour = "green" if values[state] > 0 else "red" if values[state] < 0 else ""
        return Text(f"{layer[state]:^{width}}", colour)

    for row in rows:
        indent = Text(" " * (step // 2) * (grid.hexagonal and row % 2))
        states = [state_at.get((row, column)) for column in columns]
        for layer in layers:
            yield indent + Text(" " * (step - width)).join(cell(layer, state) for state in states)
        if spaced:
            yield Text()
    drawn = {marks[state] for state in state_at.values()}
    legend = (f"{symbols[mark]} {meaning}" for mark, meaning in _MEANINGS.items() if mark in drawn)
    yield Text("  ".join(legend), "dim")
