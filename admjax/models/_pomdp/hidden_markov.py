"""The hidden Markov model: a finite POMDP with nothing to decide."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._numerics.arrays import float_dtype
from ...core._pytrees import default
from .._checks.validation import Table, as_array
from .bayes_rule import Index
from .pomdp import DiscretePOMDP


class HiddenMarkovModel(DiscretePOMDP):
    """A Markov chain `T[s, s']` whose every state, the first too, gives a reading by `O[s, o]`.

    `P(s_0, o_0, s_1, o_1, ...) = start[s_0] O[s_0, o_0] T[s_0, s_1] O[s_1, o_1] ...`

    It is a `DiscretePOMDP` with one action, so its tables are `.T[:, 0]` and `.O[0]`.

    Args:
        T: Transition probabilities.
        O: The probability of each observation in each state.
        start: The distribution of the first state, or one state's index or label. Uniform by
            default.
        states: A label for each state.
        observations: A label for each observation.
        R: What each state pays, for `solve` and `rollout`. Nothing by default.
        gamma: The discount of those rewards.

    Example:
        >>> import admjax as adm
        >>> coins = adm.models.HiddenMarkovModel([[0.9, 0.1], [0.1, 0.9]], [[0.5, 0.5], [0, 1]])
        >>> track = adm.filters.run(adm.filters.Discrete(coins), observations=[0, 1])
        >>> [round(chance, 3) for chance in track.belief.tolist()]
        [0.818, 0.182]
    """

    observes_start = default(lambda self: True)

    def __init__(
        self,
        T: Table,
        O: Table,
        *,
        start: Table | None = None,
        states: Iterable[Hashable] | None = None,
        observations: Iterable[Hashable] | None = None,
        R: Table | None = None,
        gamma: Table = 0.95,
    ) -> None:
        moves, sensor = _with_action("T", T, 1), _with_action("O", O, 0)
        paid = as_array("R", np.zeros(len(moves), float_dtype(T)) if R is None else R)
        if not len(moves) == moves.shape[2] == sensor.shape[1] == paid.size:
            raise ValueError(
                "T must have shape [state, next state], O [state, observation] and R [state], not "
                f"{moves.shape[::2]}, {sensor.shape[1:]} and {paid.shape}."
            )
        labels: dict[str, Any] = {"states": states, "observations": observations}
        super().__init__(moves, paid.reshape(-1, 1), sensor, gamma, start=start, **labels)

    def observe(
        self, key: PRNGKeyArray, state: Index, action: Index | None = None
    ) -> Int[Array, ""]:
        """Draw from `O[0, state]`."""
        return super().observe(key, state, jnp.int32(0))

    def observation_log_prob(
        self, state: Index, action: Index | None, observation: Index
    ) -> Float[Array, ""]:
        """`log O[0, state, observation]`."""
        return super().observation_log_prob(state, 0 if action is None else action, observation)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        names = "T", "O", "start", "states", "observations", "R", "gamma"
        return {name: getattr(self, name) for name in names}


def _with_action(name: str, given: Table, axis: int) -> Any:
    """A matrix with an axis for the one action, which it may have already."""
    table = as_array(name, given)
    if table.ndim == 3 and table.shape[axis] == 1:
        return table
    if table.ndim != 2:
        raise ValueError(f"{name} must be a matrix with a row for each state, not {table.shape}.")
    return table[:, None] if axis else table[None]
