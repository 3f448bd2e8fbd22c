"""A state on its map, in characters."""

from typing import Any

import numpy as np

from ...core._errors import name_of

PLAYER, TERMINAL, FLOOR, WALL = "@", "■", "·", "░"
# How many rows and columns of a large map are drawn on each side of the player.
_SIGHT = 12


def sketch(problem: Any, state: Any) -> list[str]:
    """The lines of the map around a state, if there is one, and then the state's name."""
    if not (hasattr(problem, "states") and getattr(state, "shape", None) == ()):
        with np.printoptions(precision=4, suppress=True):
            return f"State {state}".splitlines()
    name, grid = name_of("State", problem.states, state), getattr(problem, "grid", None)
    if grid is None or (here := grid.cells[int(state)]) is None:
        return [name]
    state_at = {cell: at for at, cell in enumerate(grid.cells) if cell is not None}
    terminal = np.asarray(problem.terminal)
    rows, columns = (
        range(max(min(axis), middle - _SIGHT), min(max(axis), middle + _SIGHT) + 1)
        for axis, middle in zip(zip(*state_at, strict=True), here, strict=True)
    )

    def mark(cell: tuple[int, int]) -> str:
        if cell not in state_at:
            return WALL
        return PLAYER if cell == here else TERMINAL if terminal[state_at[cell]] else FLOOR

    lines = (
        " " * (grid.hexagonal and row % 2) + " ".join(mark((row, column)) for column in columns)
        for row in rows
    )
    return [*lines, name]
