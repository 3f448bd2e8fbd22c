"""A park whose rewards are linear in its terrain, for imitation and inverse learning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._numerics.arrays import to_device
from ..core._pytrees import stored_as
from ..models import DiscreteMDP, to_dense
from ..models._checks import Table, as_array
from ._build import Number, as_numbers, slips, tabulate, uniform
from ._maps import NESW, labels, read_layout, rectangle, walk, with_end

_TERRAINS = "PGMX"
_LAYOUTS = {
    "A": """
        GGGGPPPX
        GMMGPGGG
        GMMGPGMG
        PPPPPGMG
        PGGGGGMG
        PGMMMGGG
        PGMMMGPP
        PPPPPPPG
    """,
    "B": """
        PPPGGGGX
        GGPGMMGP
        GMPGMMGP
        GMPPPPPP
        GMMGGGMG
        GGGGMGMG
        PPPPMGGG
        PGGGMMMG
    """,
}


@stored_as("problems.Park")
class Park(DiscreteMDP):
    """A `DiscreteMDP` that also holds `beta[s, a, f]`, the features of each state and action."""

    beta: Float[Array, "s a f"]

    def __init__(
        self, T: Table, rewards: Table, gamma: Table, *, beta: Table, **keywords: Any
    ) -> None:
        super().__init__(T, rewards, gamma, **keywords)
        features = as_array("beta", beta)
        if features.shape[:-1] != self.T.shape[:2]:
            raise ValueError(f"beta must have shape [state, action, feature]: {features.shape}.")
        self.beta = to_device(features, self.T.dtype)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return super()._arguments(changes) | {"beta": self.beta}


def park(
    layout: str | Sequence[str] = "A",
    weights: Float[ArrayLike, "4"] | Sequence[Number] = (-1.0, -2.0, -6.0, 10.0),
    p_intended: Number = 0.8,
    gamma: Number = 0.95,
) -> Park:
    """Walk over path, grass and mud to a gate, with rewards linear in the terrain.

    The states are the cells, then `"end"`, to which every action at a gate leads. The start is
    uniform over the left edge; `adm.replace(mdp, start=...)` gives another. The result's
    `beta[s, a]` is the one-hot terrain of the current cell, and `R = beta @ weights`.

    Args:
        layout: `"A"`, `"B"`, or rows of the letters P (path), G (grass), M (mud) and X (gate).
        weights: The reward for acting on each of those terrains.
        p_intended: The chance of the chosen direction. The three others share the rest.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.park(["PMX"]).beta[1, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    prices, p_intended, gamma = as_numbers(
        {"weights": (len(_TERRAINS),)}, weights=weights, p_intended=p_intended, gamma=gamma
    )
    rows = _LAYOUTS.get(layout, layout) if isinstance(layout, str) else layout
    letters = read_layout(rows, _TERRAINS)
    cells, gates = rectangle(*letters.shape), np.flatnonzero(letters == "X")
    successors, terminal = with_end(walk(cells, NESW, "left", "right", "back"), gates)
    beta = np.append(letters, "")[:, None, None].repeat(len(NESW), axis=1) == list(_TERRAINS)
    probs, rewards = slips(p_intended, 3), (prices[None, None] * beta).sum(-1)
    start, names = uniform(np.append(cells[:, 1] == 0, False)), labels(cells, NESW, end=True)
    model = tabulate(successors, probs, rewards, gamma, start=start, terminal=terminal, **names)
    return Park(**to_dense(model)._arguments({}), beta=beta)
