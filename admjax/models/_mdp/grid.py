"""A finite MDP from a map drawn in text."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np
from jaxtyping import ArrayLike, Int, Shaped

from ..._numerics.arrays import array_module
from .._checks import validation
from .._labels.labels import Grid, Labels
from .sparse import SparseMDP

_ACTIONS, _ARROWS = ("north", "east", "south", "west"), "↑→↓←"
_OFFSETS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
# Where each action may lead: straight on, or a slip to either side.
_DIRECTIONS = (np.arange(4)[:, None] + np.array([0, -1, 1])) % 4


def from_grid(
    text: str | Iterable[str],
    gamma: ArrayLike,
    *,
    rewards: Mapping[str, ArrayLike] = MappingProxyType({"G": 1.0}),
    step_reward: ArrayLike = 0.0,
    p_intended: ArrayLike = 1.0,
    walls: str = "#",
    floor: str = ".",
    start: str = "S",
    terminal: str = "G",
    horizon: int | None = None,
) -> SparseMDP:
    """A grid world with one character for each cell. Its numbers may be traced.

    States are the cells other than walls, row by row, labelled `(row, column)` from the top left.
    The actions are north, east, south and west. A move into a wall or off the map stays in place.

    Args:
        text: The map, as one string or as rows. Spaces and blank lines at either end are ignored,
            and so are spaces between cells.
        gamma: The discount, from 0 to 1.
        rewards: What a step pays, by the symbol of the cell where it ends.
        step_reward: What a step pays when that symbol is not in `rewards`.
        p_intended: The chance of moving as chosen. The two perpendicular moves share the rest.
        walls: The symbols of cells that cannot be entered.
        floor: The symbols of ordinary cells, besides those in `rewards`.
        start: The symbols of the cells where episodes start, uniformly. If the map has no "S",
            they start in any cell that is not terminal.
        terminal: The symbols of the cells that end the episode.
        horizon: The number of steps after which every episode ends.

    Example:
        >>> import admjax as adm
        >>> room = adm.models.from_grid(["S.G", ".#P"], 0.9, rewards={"G": 1, "P": -1},
        ...                             terminal="GP", p_intended=0.8)
        >>> room.row((0, 1), "east")
        next state  probability  reward
        (0, 1)      0.2          0
        (0, 2)      0.8          1
    """
    for symbol in rewards:
        if not isinstance(symbol, str) or len(symbol) != 1:
            raise ValueError(f"rewards must be keyed by single characters, not {symbol!r}.")
    enterable = {*floor, *start, *terminal, *rewards}
    if both := enterable.intersection(walls):
        raise ValueError(f"{min(both)!r} is a wall, so it cannot be another kind of cell too.")
    symbols = _parse(text, enterable.union(walls))
    is_open = ~np.isin(symbols, list(walls))
    cells, symbols = np.argwhere(is_open), symbols[is_open]
    at_end, at_start = np.isin(symbols, list(terminal)), np.isin(symbols, list(start))
    if start not in ("S", "") and not at_start.any():
        raise ValueError(f"start is {start!r}, but the map has no such cell.")
    at_start = at_start if at_start.any() else ~at_end
    if not at_start.any():
        raise ValueError("The map has no cell to start in: all are walls or terminal.")

    successors = move(cells, _OFFSETS[_DIRECTIONS][None])
    p = validation.checked_fraction("p_intended", p_intended)
    xp = array_module(p)
    probs = xp.broadcast_to(xp.stack([p, (1 - p) / 2, (1 - p) / 2]), successors.shape)
    kinds, kind_of_cell = np.unique(symbols, return_inverse=True)
    paid = validation.as_array("rewards", [rewards.get(kind, step_reward) for kind in kinds])
    labels = Labels(map(tuple, cells.tolist()))
    return SparseMDP(
        successors,
        probs,
        paid[kind_of_cell[successors]],
        gamma,
        start=at_start / at_start.sum(),
        terminal=at_end,
        states=labels,
        actions=_ACTIONS,
        horizon=horizon,
        grid=Grid(labels, _ARROWS),  # pyright: ignore[reportArgumentType]
    )


def move(
    cells: Int[np.ndarray, "s 2"], offsets: Int[np.ndarray, "#s a k 2"]
) -> Int[np.ndarray, "s a k"]:
    """The state one step away by each offset. A move to a missing cell stays in place."""
    # A margin of one cell keeps every step inside the table.
    height, width = cells.max(0) + 3
    places, own = np.dot(cells + 1, (width, 1)), np.arange(len(cells), dtype=np.int32)
    occupant = np.full(height * width, -1, np.int32)
    occupant[places] = own
    reached = occupant[places[:, None, None] + np.dot(offsets, (width, 1))]
    return np.where(reached < 0, own[:, None, None], reached)


def _parse(text: str | Iterable[str], known: set[str]) -> Shaped[np.ndarray, "row column"]:
    lines = text if isinstance(text, str) else "\n".join("".join(row).strip() for row in text)
    rows = ["".join(line.split()) for line in lines.strip().splitlines()]
    if not rows:
        raise ValueError("The map is empty.")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"The map is ragged at row {number}, column {min(len(row), len(rows[0]))}: that "
                f"row has {len(row)} cells and row 0 has {len(rows[0])}. Spaces are not cells."
            )
    symbols = np.array([list(row) for row in rows])
    validation.refuse(
        ~np.isin(symbols, list(known)),
        lambda row, column: (
            f"The map has the unknown symbol {rows[row][column]!r} at row {row}, column {column}. "
            f"Known symbols are {' '.join(sorted(known))}; add others with floor= or rewards=."
        ),
    )
    return symbols
