"""The small hexagonal maps on which predators chase prey."""

from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Int

from .._numerics.arrays import array_module
from ..core._errors import suggestion
from ..models._mdp import move
from ._build import slips
from ._hex import _ACTIONS, _OFFSETS

DIRECTIONS = _ACTIONS
_RING = ((1, 0), (1, 1), (2, 0), (2, 2), (3, 0), (3, 1))
_WING = ((1, 2), (2, 4), (2, 5), (3, 2), (3, 3), (3, 4))
# The `(row, column)` of each tile.
MAPS = MappingProxyType(
    {"standard": tuple(sorted(_RING + _WING)), "ring": _RING, "triangle": ((0, 1), (1, 0), (1, 1))}
)


def neighbours(layout: str) -> Int[np.ndarray, "tile 6"]:
    """The tile that each direction leads to. A step off the map stays put."""
    if layout not in MAPS:
        raise ValueError(f"There is no layout {layout!r}. {suggestion(str(layout), MAPS)}")
    cells = np.array(MAPS[layout])
    return move(cells, _OFFSETS[cells[:, 0] % 2, :, None])[..., 0]


def movement(layout: str, p_intended: Any) -> Any:
    """`M[tile, direction, next tile]`, with slips to the two directions beside the chosen one."""
    reached = neighbours(layout)[:, (np.arange(6)[:, None] + (0, 1, -1)) % 6]
    probs = slips(p_intended, 2)
    arrives = reached[..., None] == np.arange(len(reached))
    return array_module(probs).sum(arrives * probs[None, None, :, None], 2)
