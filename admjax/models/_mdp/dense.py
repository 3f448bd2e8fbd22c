"""The finite MDP with a full transition table."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module, float_dtype, is_traced, to_device
from ...core._interfaces import Outcomes
from .._checks import validation
from .._checks.validation import Start, Table
from .._labels.labels import Grid, place
from .samplers import RowSampler, dense_sampler
from .tabular import TabularMDP


class DiscreteMDP(TabularMDP):
    """A finite MDP given by `T[s, a, s']` (book, section 7.1).

    Concrete input is checked. A row that misses 1 by at most 0.001 is renormalised. Rows of
    terminal states become free self-loops whatever they held, and the rows of unavailable
    actions may be empty.

    Args:
        T: Transition probabilities.
        rewards: By `[s, a]`, or by outcome `[s, a, s']`. `.R` is the expected `[s, a]` table.
        gamma: The discount, from 0 to 1.
        start: The distribution of the first state, or one state's index or label. Uniform by
            default.
        terminal: Which states end the episode.
        mask: Which actions each state offers, by `[s, a]`. All by default.
        states: A label for each state.
        actions: A label for each action.
        horizon: The number of steps after which every episode ends.
        final_reward: What each state is worth if the horizon ends the episode there. It is
            discounted as a reward one step after the last, and not paid at terminal states.
        grid: Where the states lie on a map, for drawing.

    Example:
        >>> import admjax as adm
        >>> mdp = adm.DiscreteMDP([[[0.6, 0.4]], [[0.4, 0.6]]], [[1], [3]], 0.99)
        >>> [round(float(u), 1) for u in adm.solve(mdp).U]
        [198.8, 201.2]
    """

    T: Float[Array, "s a s"]

    def __init__(
        self,
        T: Table,
        rewards: Table,
        gamma: Table,
        *,
        start: Start = None,
        terminal: Table | None = None,
        mask: Table | None = None,
        states: Iterable[Hashable] | None = None,
        actions: Iterable[Hashable] | None = None,
        horizon: int | None = None,
        final_reward: Table | None = None,
        grid: Grid | None = None,
    ) -> None:
        dtype = float_dtype(T, rewards)
        probs, paid = validation.as_array("T", T), validation.as_array("rewards", rewards)
        if probs.ndim != 3 or probs.shape[0] != probs.shape[2]:
            swapped = probs.ndim == 3 and probs.shape[1] == probs.shape[2]
            raise ValueError(
                f"T must have shape [state, action, next state], not {probs.shape}."
                + (" For [action, state, next state], use from_mdptoolbox." if swapped else "")
            )
        if paid.shape not in (probs.shape[:2], probs.shape):
            raise ValueError(
                f"rewards must have shape {probs.shape[:2]} or {probs.shape}, not {paid.shape}."
            )
        at_end, unavailable = self._init_shared(
            probs.shape[:2], dtype, gamma, start, terminal, mask, states, actions, horizon, grid
        )
        self._final = self._checked_final(final_reward)

        given = probs
        idle = validation.rows_to_replace(probs, at_end, unavailable)
        if is_traced(idle) or idle.any():
            xp = array_module(probs, idle)
            stay = xp.eye(len(probs), dtype=bool)[:, None, :]
            probs = xp.where(idle[..., None], stay, probs)
        probs = validation.checked_rows("T", probs, dtype, self._place)
        # An array that needed no repair is kept, not copied.
        self.T = to_device(T if probs is given else probs, dtype)
        validation.remember_as_checked(self.T)

        unused = at_end | unavailable
        unused = unused if paid.ndim == 2 else unused[..., None]
        paid = validation.checked_rewards(paid, unused, dtype, self._place)
        self.rewards = to_device(paid, dtype)

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        rewards = jnp.where(self.terminal[state], 0, self.rewards[state, action])
        reached = jnp.arange(self.n_states, dtype=jnp.int32)
        return self.T[state, action], reached, jnp.broadcast_to(rewards, reached.shape)

    def _expected_rewards(self) -> Float[Array, "s a"]:
        return (self.T * self.rewards).sum(-1)

    def _row_sampler(self) -> RowSampler:
        return dense_sampler(self.T, self._paid)

    def _stays(self) -> Bool[np.ndarray, "s a"]:
        return np.einsum("sas->sa", np.asarray(self.T)) == 1

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {"T": self.T, **super()._arguments(changes)}

    @property
    def _place(self) -> validation.Namer:
        axes = [("state", self.states), ("action", self.actions), ("next state", self.states)]
        return lambda *at: place(axes, *at)
