"""The finite MDP in which many actions share a distribution of the next state."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module, float_dtype, take, to_device
from ..._numerics.random import sampling
from ...core._errors import is_distribution
from ...core._interfaces import Outcomes
from .._checks import validation
from .._checks.validation import Start, Table
from .._labels.labels import Grid
from .convert import to_dense
from .samplers import RowSampler
from .tabular import TabularMDP


class PostDecisionMDP(TabularMDP):
    """A finite MDP in which action `a` leads from `s` to `post[s, a]`, and chance then moves on.

    That *post-decision state* `p` is what the choice has settled, such as the stock after an order
    or the savings after spending. The next state is `successors[p, k]` with probability
    `probs[p, k]`. Solvers take each such expectation once, however many actions share it:

        W[p] = sum_k probs[p, k] U[successors[p, k]]
        Q[s, a] = rewards[s, a] + gamma W[post[s, a]]

    The checks and keywords are those of `DiscreteMDP`.

    Args:
        post: The index of a post-decision state, by `[s, a]`. It may be anything where the action
            is not available.
        successors: The states that each can reach. Pad short rows with probability 0 and any state.
        probs: Their probabilities.
        rewards: By `[s, a]`.
        gamma: The discount, from 0 to 1.

    Example:
        >>> import admjax as adm
        >>> # A unit in stock sells with chance 0.5, for 4. An empty shelf may be refilled, for 1.
        >>> post, rewards = [[0, 1], [1, 1]], [[0, 2 - 1], [2, 2]]
        >>> successors, probs = [[0, 0], [0, 1]], [[0.5, 0.5], [0.5, 0.5]]
        >>> shop = adm.models.PostDecisionMDP(post, successors, probs, rewards, 0.5)
        >>> [round(float(u), 2) for u in adm.solve(shop).U]
        [2.5, 3.5]
    """

    post: Int[Array, "s a"]
    successors: Int[Array, "p k"]
    probs: Float[Array, "p k"]

    def __init__(
        self,
        post: Table,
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
    ) -> None:
        dtype = float_dtype(probs, rewards)
        given = {"post": post, "successors": successors, "probs": probs, "rewards": rewards}
        rows, reached, weights, paid = (validation.as_array(*each) for each in given.items())
        _check_shapes(rows, reached, weights, paid)
        at_end, unavailable = self._init_shared(
            rows.shape, dtype, gamma, start, terminal, mask, states, actions, horizon, grid
        )
        self._final = self._checked_final(final_reward)
        unused = at_end | unavailable
        xp, unknown = array_module(rows, unused), (rows < 0) | (rows >= len(weights))
        rows = xp.where(unknown & unused, 0, rows)
        self.post = _indices("post", rows, len(weights), self._pair)
        self.successors = _indices("successors", reached, self.n_states, _place)
        self.probs = to_device(validation.checked_rows("probs", weights, dtype, _place), dtype)
        self.rewards = to_device(validation.checked_rewards(paid, unused, dtype, self._pair), dtype)

    @property
    def T(self) -> Float[Array, "s a s"]:
        """The dense table, built on request."""
        return to_dense(self).T

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        row, ended = self.post[state, action], self.terminal[state]
        probs = jnp.where((row >= 0) & (row < len(self.probs)), self.probs[row], jnp.nan)
        reward = jnp.where(ended, 0, self.rewards[state, action])
        reached = jnp.where(ended, jnp.int32(state), self.successors[row])
        return probs, reached, jnp.broadcast_to(reward, probs.shape)

    def _expected_rewards(self) -> Float[Array, "s a"]:
        return self.rewards

    def _row_sampler(self) -> RowSampler:
        reached = jnp.clip(self.successors, 0, self.n_states - 1)
        valid = is_distribution(self.probs) & (reached == self.successors).all(-1)
        post = jnp.clip(self.post, 0, len(valid) - 1)
        paid, post = self._paid(valid[post] & (post == self.post)).ravel(), post.ravel()

        def sample(row: Array, u: Array) -> tuple[Array, Array]:
            state, own = row // self.n_actions, take(post, row)
            drawn = take(reached, own)[sampling.pick(take(self.probs, own), u)]
            return jnp.where(take(self.terminal, state), state, drawn), take(paid, row)

        return sample

    def _stays(self) -> Bool[np.ndarray, "s a"]:
        return np.zeros(self.post.shape, bool)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        tables = {"post": self.post, "successors": self.successors, "probs": self.probs}
        return tables | super()._arguments(changes)


def _place(row: Any, slot: Any = None) -> str:
    return f"post-decision state {row}" + ("" if slot is None else f", outcome {slot}")


def _indices(name: str, table: Any, count: int, place: validation.Namer) -> Array:
    validation.refuse(
        (table < 0) | (table >= count),
        lambda *at: f"{name} has {table[at]} at {place(*at)}, outside 0 to {count - 1}.",
    )
    return to_device(table, jnp.int32)


def _check_shapes(post: Any, successors: Any, probs: Any, rewards: Any) -> None:
    for names, axes, indices, numbers in (
        (("post", "rewards"), "state, action", post, rewards),
        (("successors", "probs"), "post-decision state, outcome", successors, probs),
    ):
        if numbers.ndim != 2 or indices.shape != numbers.shape or not numbers.size:
            raise ValueError(
                f"{' and '.join(names)} must share a shape [{axes}], not {indices.shape} and "
                f"{numbers.shape}."
            )
        if indices.dtype.kind not in "iu":
            raise ValueError(f"{names[0]} must hold integers, not {indices.dtype}.")
