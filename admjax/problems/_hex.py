"""Hex worlds, and moves on hexagonal maps."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Int

from .._numerics.arrays import array_module
from ..core._errors import as_count, suggestion
from ..models._mdp import move
from ._build import Number, Tabular, as_numbers, slips, tabulate, uniform, vector
from ._maps import Cell, as_cells, labels, locate, with_end

_COLUMNS = (range(10), (0, 1, 2, 4, 7, 8), (0, 1, 2, 3, 5, 6, 7, 9))
_TILES = tuple((row, column) for row, columns in enumerate(_COLUMNS) for column in columns)
_REWARDS = MappingProxyType({(1, 0): 5.0, (2, 2): -10.0, (2, 9): 10.0})

DIRECTIONS = ("east", "northeast", "northwest", "west", "southwest", "southeast")
# By the parity of the row, then by direction.
_OFFSETS = np.array(
    [[(0, 1), (-1, odd), (-1, odd - 1), (0, -1), (1, odd - 1), (1, odd)] for odd in (0, 1)]
)
# The chosen direction, then the two beside it.
_SLIPS = (np.arange(6)[:, None] + (0, 1, -1)) % 6

_RING = ((1, 0), (1, 1), (2, 0), (2, 2), (3, 0), (3, 1))
_WING = ((1, 2), (2, 4), (2, 5), (3, 2), (3, 3), (3, 4))
# The small maps on which predators chase prey, as the `(row, column)` of each tile.
MAPS = MappingProxyType(
    {"standard": tuple(sorted(_RING + _WING)), "ring": _RING, "triangle": ((0, 1), (1, 0), (1, 1))}
)


def hex_world(
    tiles: Sequence[Cell] = _TILES,
    rewards: Mapping[tuple[int, int], Number] = _REWARDS,
    p_intended: Number = 0.7,
    bump_cost: Number = 1.0,
    gamma: Number = 0.9,
) -> Tabular:
    """Cross slippery hexagonal tiles to the best of a few rewards (book, appendix F).

    The states are the tiles in the order given, then `"end"`. Odd rows sit half a tile to the
    right. The six actions turn anticlockwise from east. The start is uniform over the tiles with
    no reward, and a step pays the expected reward `R[s, a]`.

    Args:
        tiles: The `(row, column)` of each tile.
        rewards: What acting on a tile pays. Every action there ends the episode.
        p_intended: The chance of the chosen direction. The two beside it share the rest.
        bump_cost: The cost of a move to a missing tile, which stays in place.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> mdp = adm.problems.hex_world()
        >>> mdp.states[10], mdp.R[10, 0].item()
        ((1, 0), 5.0)
    """
    if not isinstance(rewards, Mapping):
        raise ValueError(f"rewards must map tiles to numbers, as {{(0, 1): 5}} does: {rewards!r}.")
    cells = as_cells("tiles", tiles)
    if len(cells) <= len(rewards):
        raise ValueError("tiles must include one that is not in rewards, to start on.")
    exits = locate("rewards", list(rewards), cells)
    p_intended, bump_cost, gamma, *prizes = as_numbers(
        p_intended=p_intended,
        bump_cost=bump_cost,
        gamma=gamma,
        **{f"rewards[{tile}]": reward for tile, reward in rewards.items()},
    )

    successors, terminal = with_end(move(cells, _OFFSETS[:, _SLIPS][cells[:, 0] % 2]), exits)
    probs = slips(p_intended, 2)
    bumped = successors == np.arange(len(successors))[:, None, None]
    prize = np.zeros(len(successors), int)
    prize[exits] = 1 + np.arange(len(exits))
    R = vector(0, *prizes)[prize, None] - bump_cost * (probs[None, None] * bumped).sum(-1)
    start = uniform((prize == 0) & ~terminal)
    names = labels(cells, DIRECTIONS, end=True, hexagonal=True)
    return tabulate(successors, probs, R, gamma, start=start, terminal=terminal, **names)


def straight_line_hex_world(
    n: int = 7,
    reward: Number = 10.0,
    p_intended: Number = 0.7,
    bump_cost: Number = 1.0,
    gamma: Number = 0.9,
) -> Tabular:
    """Walk one row of hexagonal tiles to the reward at its east end (book, appendix F).

    This is `hex_world` on the tiles `(0, 0)` to `(0, n - 1)`.

    Example:
        >>> import admjax as adm
        >>> adm.problems.straight_line_hex_world(3).states
        ((0, 0), (0, 1), (0, 2), 'end')
    """
    tiles = [(0, column) for column in range(as_count("n", n, least=2))]
    return hex_world(tiles, {tiles[-1]: reward}, p_intended, bump_cost, gamma)


def neighbours(layout: str) -> Int[np.ndarray, "tile 6"]:
    """The tile that each direction leads to. A step off the map stays put."""
    if layout not in MAPS:
        raise ValueError(f"There is no layout {layout!r}. {suggestion(str(layout), MAPS)}")
    cells = np.array(MAPS[layout])
    return move(cells, _OFFSETS[cells[:, 0] % 2, :, None])[..., 0]


def movement(layout: str, p_intended: Any) -> Any:
    """`M[tile, direction, next tile]`, with slips to the two directions beside the chosen one."""
    reached = neighbours(layout)[:, _SLIPS]
    probs = slips(p_intended, 2)
    arrives = reached[..., None] == np.arange(len(reached))
    return array_module(probs).sum(arrives * probs[None, None, :, None], 2)
