"""A model that remembers how much data it rests on."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced, to_device
from ...core._errors import counted
from ...core._pytrees import outline
from .._checks import validation
from .._checks.validation import Table
from .._mdp.sparse import SparseMDP


class FittedMDP(SparseMDP):
    """The `SparseMDP` that `from_log` returns.

    Attributes:
        counts: The number of logged steps from each state and action. A prior adds nothing to it.
    """

    counts: Float[Array, "s a"]

    def __init__(
        self,
        successors: Table,
        probs: Table,
        rewards: Table,
        gamma: Table,
        *,
        counts: Table,
        **keywords: Any,
    ) -> None:
        super().__init__(successors, probs, rewards, gamma, **keywords)
        table = validation.as_array("counts", counts)
        if table.shape != (shape := (self.n_states, self.n_actions)):
            raise ValueError(f"counts must have shape {shape}, not {table.shape}.")
        self.counts = to_device(table, self.gamma.dtype)

    @property
    def untried(self) -> list[tuple[Hashable, Hashable]]:
        """The labels of each state and action with no logged step, but for terminal states."""
        return [(self.states[s], self.actions[a]) for s, a in np.argwhere(self._unseen).tolist()]

    def __repr__(self) -> str:
        sizes = [counted(self.n_states, "state"), counted(self.n_actions, "action")]
        if not is_traced(self) and np.ndim(self.counts) == 2:
            sizes.append(counted(int(self._unseen.sum()), "untried pair"))
        return outline(self, *sizes)

    @property
    def _unseen(self) -> np.ndarray:
        return (np.asarray(self.counts) == 0) & ~np.asarray(self.terminal)[:, None]

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {"counts": self.counts} | super()._arguments(changes)
