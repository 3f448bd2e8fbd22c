"""The finite MDP that lists each action's successors."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module, float_dtype, is_traced, to_device
from ...core._interfaces import Outcomes
from .._checks import validation
from .._checks.validation import Start, Table
from .._labels.labels import Grid
from .overflow import Overflow
from .samplers import RowSampler, sparse_sampler
from .tabular import TabularMDP, refuse_huge_dense

_NEEDS_PAIR_REWARDS = "This model has overflow rows, so give its rewards by [state, action]."


class SparseMDP(TabularMDP):
    """A finite MDP in which action `a` leads from `s` to `successors[s, a, k]`.

    Pad short rows with probability 0 and any state. A successor may appear twice in a row. The
    checks and keywords are those of `DiscreteMDP`.

    Args:
        successors: The states that each action can reach.
        probs: Their probabilities.
        rewards: By `[s, a]`, or by outcome `[s, a, k]`. `.R` is the expected `[s, a]` table.
        gamma: The discount, from 0 to 1.
        overflow: Further outcomes of a few wide rows. Only the builders set it; where they do,
            `outcomes` and `T` give whole rows.

    Example:
        >>> import admjax as adm
        >>> swap = adm.SparseMDP([[[1]], [[0]]], [[[1.0]], [[1.0]]], [[2], [2]], 0.9)
        >>> [round(float(u), 2) for u in adm.solve(swap).U]
        [20.0, 20.0]
    """

    successors: Int[Array, "s a k"]
    probs: Float[Array, "s a k"]
    overflow: Overflow | None

    def __init__(
        self,
        successors: Table,
        probs: Table,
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
        overflow: Overflow | None = None,
    ) -> None:
        dtype = float_dtype(probs, rewards)
        reached = validation.as_array("successors", successors)
        weights, paid = validation.as_array("probs", probs), validation.as_array("rewards", rewards)
        _check_shapes(reached, weights, paid, overflow)
        pairs, width = weights.shape[:2], weights.shape[2]
        at_end, unavailable = self._init_shared(
            pairs, dtype, gamma, start, terminal, mask, states, actions, horizon, grid
        )
        self._final = self._checked_final(final_reward)
        if overflow is not None and not is_traced(overflow):
            overflow = jax.tree.map(np.asarray, overflow)

        spilled = 0 if overflow is None else overflow.total(overflow.probs, pairs)
        idle = validation.rows_to_replace(weights, at_end, unavailable, spilled)
        if is_traced(idle) or idle.any():
            own, first = np.arange(pairs[0])[:, None, None], np.arange(width) == 0
            reached = array_module(reached, idle).where(idle[..., None], own, reached)
            weights = array_module(weights, idle).where(idle[..., None], first, weights)
            spilled = array_module(spilled, idle).where(idle, 0, spilled)
        self.successors = self._checked_successors(reached, self._entry)
        weights = validation.checked_probabilities("probs", weights, self._entry)
        sums = validation.row_sums(weights) + spilled
        scales = validation.row_scales("probs", sums, dtype, self._pair)
        self.probs = to_device(weights / scales[..., None], dtype)
        if overflow is None:
            validation.remember_as_checked(self.successors)
            validation.remember_as_checked(self.probs)

        unused = at_end | unavailable
        unpaid, place = (unused, self._pair) if paid.ndim == 2 else (unused[..., None], self._entry)
        self.rewards = to_device(validation.checked_rewards(paid, unpaid, dtype, place), dtype)
        self.overflow = overflow and self._checked_overflow(overflow, idle, unused, scales, dtype)

    @property
    def T(self) -> Float[Array, "s a s"]:
        """The dense table, built on request."""
        if self._is_stack:
            return jax.vmap(lambda model: model.T)(self)
        return self._scattered(self.probs, self.overflow and self.overflow.probs)

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        probs, reached = self.probs[state, action], self.successors[state, action]
        rewards = self.rewards[state, action]
        if (more := self.overflow) is not None:
            row = state * self.n_actions + action
            window = jnp.searchsorted(more.rows, row) + jnp.arange(more.width)
            inside = more.rows.at[window].get(mode="fill", fill_value=-1) == row
            probs = jnp.concatenate([probs, jnp.where(inside, more.probs[window], 0)])
            reached = jnp.concatenate([reached, more.successors[window]])
            if self._pays_by_outcome:
                assert more.rewards is not None
                rewards = jnp.concatenate([rewards, more.rewards[window]])
        rewards = jnp.where(self.terminal[state], 0, rewards)
        return probs, reached, jnp.broadcast_to(rewards, probs.shape)

    @property
    def _is_stack(self) -> bool:
        """Whether this holds several models, as `vmap` returns them."""
        return self.terminal.ndim > 1

    def _scattered(self, values: Array, spilled: Array | None) -> Float[Array, "s a s"]:
        """Add up a number for each outcome in a dense table."""
        refuse_huge_dense(self.n_states, self.n_actions)
        n_rows = self.n_states * self.n_actions
        xp, more = array_module(values, spilled, self.successors), self.overflow
        rows = np.arange(n_rows).repeat(values.shape[-1])
        columns, values = xp.asarray(self.successors).ravel(), xp.asarray(values).ravel()
        if more is not None:
            rows, columns = xp.append(rows, more.rows), xp.append(columns, more.successors)
            values = xp.append(values, spilled)
        table = xp.zeros((n_rows, self.n_states), values.dtype)
        if xp is np:
            np.add.at(table, (rows, columns), values)
        else:
            table = table.at[rows, columns].add(values)
        return to_device(table.reshape(self.n_states, self.n_actions, -1), values.dtype)

    def _expected_rewards(self) -> Float[Array, "s a"]:
        if self._is_stack:
            return jax.vmap(SparseMDP._expected_rewards)(self)
        expected, more = (self.probs * self.rewards).sum(-1), self.overflow
        if more is None or more.rewards is None:
            return expected
        return expected + more.total(more.probs * more.rewards, expected.shape)

    def _row_sampler(self) -> RowSampler:
        return sparse_sampler(self.successors, self.probs, self.overflow, self._paid)

    def _stays(self) -> Bool[np.ndarray, "s a"]:
        own = np.asarray(self.successors)[..., 0] == np.arange(self.n_states)[:, None]
        return own & (np.asarray(self.probs)[..., 0] == 1)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if "T" in changes:
            raise ValueError("A SparseMDP has no argument 'T'. Convert it with to_dense first.")
        by_outcome = getattr(changes.get("rewards"), "ndim", 0) == 3
        if self.overflow is not None and by_outcome and "overflow" not in changes:
            raise ValueError(_NEEDS_PAIR_REWARDS)
        tables = {"successors": self.successors, "probs": self.probs, "overflow": self.overflow}
        return tables | super()._arguments(changes)

    def _checked_successors(self, reached: Any, place: validation.Namer) -> Array:
        validation.refuse(
            (reached < 0) | (reached >= self.n_states),
            lambda *at: (
                f"The successor at {place(*at)} is {reached[at]}, outside 0 to {self.n_states - 1}."
            ),
        )
        return to_device(reached, jnp.int32)

    def _checked_overflow(
        self, more: Overflow, idle: Any, unused: Any, scales: Any, dtype: Any
    ) -> Overflow:
        def place(entry: int) -> str:
            return self._pair(*divmod(int(more.rows[entry]), self.n_actions))

        xp = array_module(more, idle, scales)
        idle, unused, scales = (xp.asarray(x).ravel()[more.rows] for x in (idle, unused, scales))
        probs = validation.checked_probabilities("probs", xp.where(idle, 0, more.probs), place)
        rewards = None
        if self._pays_by_outcome:
            paid = validation.checked_rewards(more.rewards, unused, dtype, place)
            rewards = to_device(paid, dtype)
        return Overflow(
            to_device(more.rows, jnp.int32),
            self._checked_successors(more.successors, place),
            to_device(probs / scales, dtype),
            rewards,
            more.width,
        )

    @property
    def _entry(self) -> validation.Namer:
        pair = self._pair
        return lambda state, action, slot: f"{pair(state, action)}, outcome {slot}"


def _check_shapes(successors: Any, probs: Any, rewards: Any, overflow: Overflow | None) -> None:
    if probs.ndim != 3 or successors.shape != probs.shape or probs.shape[2] == 0:
        raise ValueError(
            "successors and probs must share a shape [state, action, outcome], "
            f"not {successors.shape} and {probs.shape}."
        )
    if successors.dtype.kind not in "iu":
        raise ValueError(f"successors must hold integers, not {successors.dtype}.")
    if rewards.shape not in (probs.shape[:2], probs.shape):
        raise ValueError(
            f"rewards must have shape {probs.shape[:2]} or {probs.shape}, not {rewards.shape}."
        )
    if probs.size >= 2**31:
        raise ValueError(f"The model has {probs.size} outcomes, past the limit of 2**31 - 1.")
    if overflow is not None and rewards.ndim == 3 and overflow.rewards is None:
        raise ValueError(_NEEDS_PAIR_REWARDS)
