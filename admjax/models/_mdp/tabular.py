"""What the dense and the sparse model share."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.arrays import array_module, is_traced, take, to_device
from ...core import FiniteProblem, Step
from ...core._errors import as_count, counted, name_of, name_of_pair
from ...core._interfaces import Outcomes
from ...core._pytrees import hook, outline, overrides, stored_as
from .._checks import validation
from .._labels.labels import Grid, as_labels, position
from .samplers import RowSampler

# Dense tables are refused past this many entries (8 GB in float64), before any is allocated.
MOST_DENSE_ENTRIES = 10**9


@stored_as("models.Outcome")
class Outcome(NamedTuple):
    """A next state's label, its probability, and the mean reward on reaching it."""

    next_state: Hashable
    probability: float
    reward: float


class Row(tuple[Outcome, ...]):
    """The outcomes of one action in one state, which print as a table."""

    def __repr__(self) -> str:
        lines = [("next state", "probability", "reward")]
        lines += [(str(label), f"{p:.6g}", f"{reward:.6g}") for label, p, reward in self]
        width = max(len(line[0]) for line in lines)
        return "\n".join(f"{label:{width}}  {p:11}  {reward}" for label, p, reward in lines)


class TabularMDP(FiniteProblem):
    """A finite MDP that stores its tables: the base of `DiscreteMDP` and `SparseMDP`."""

    rewards: Float[Array, "s a"] | Float[Array, "s a k"]
    gamma: Float[Array, ""]
    start: Float[Array, " s"]
    terminal: Bool[Array, " s"]
    # None when no mask was given, which lets loops skip it.
    _mask: Bool[Array, "s a"] | None
    # Likewise for the final reward.
    _final: Float[Array, " s"] | None
    states: Sequence[Hashable] = eqx.field(static=True)
    actions: Sequence[Hashable] = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)
    grid: Grid | None = eqx.field(static=True)

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_actions(self) -> int:
        return len(self.actions)

    @property
    def mask(self) -> Bool[Array, "s a"]:
        """Which actions each state offers."""
        if self._mask is None:
            return jnp.ones((*self.terminal.shape, self.n_actions), bool)
        return self._mask

    @property
    def R(self) -> Float[Array, "s a"]:
        """The expected reward of each action; 0 at terminal states."""
        expected = self._expected_rewards() if self._pays_by_outcome else self.rewards
        return jnp.where(self.terminal[..., None], 0, expected)

    def is_terminal(self, state: Int[Array, ""]) -> Bool[Array, ""]:
        return self.terminal[state]

    def available(self, state: Int[Array, ""]) -> Bool[Array, " a"]:
        return jnp.ones(self.n_actions, bool) if self._mask is None else self._mask[state]

    @hook
    def final_reward(self, state: Int[Array, ""]) -> Float[Array, ""]:
        """What `state` is worth when the horizon ends the episode there, unless it is terminal."""
        return jnp.zeros((), self.gamma.dtype) if self._final is None else self._final[state]

    def row(self, state: Any, action: Any) -> Row:
        """Each `(next_state, probability, reward)` of one action, by label. It runs on the host.

        Outcomes that reach the same state merge, and pay the weighted mean of their rewards.

        Args:
            state: A state's label, or its index if no label matches.
            action: Likewise for an action that the state offers.

        Example:
            >>> import admjax as adm
            >>> coin = adm.DiscreteMDP([[[0.5, 0.5]]] * 2, [[1], [0]], 0.9, states=["head", "tail"])
            >>> coin.row("head", 0)
            next state  probability  reward
            head        0.5          1
            tail        0.5          1
        """
        at = position("state", self.states, state), position("action", self.actions, action)
        if self._mask is not None and not self._mask[at]:
            raise ValueError(f"There is no row at {self._pair(*at)}: the action is not available.")
        return _merged_row(self.outcomes(*map(jnp.int32, at)), self.states)

    def __repr__(self) -> str:
        return outline(self, counted(self.n_states, "state"), counted(self.n_actions, "action"))

    @property
    def _pays_by_outcome(self) -> bool:
        return self.rewards.ndim == self.terminal.ndim + 2

    @abc.abstractmethod
    def _expected_rewards(self) -> Float[Array, "s a"]:
        """The mean of rewards that are stored by outcome."""

    @abc.abstractmethod
    def _row_sampler(self) -> RowSampler:
        """The fast way to draw from the tables in a loop."""

    @abc.abstractmethod
    def _stays(self) -> Bool[np.ndarray, "s a"]:
        """Which rows look as the constructor fills an empty one: a certain self-loop."""

    def _has_final_reward(self) -> bool:
        return self._final is not None or overrides(self, TabularMDP, "final_reward")

    def _paid(self, valid: Bool[Array, "s a"]) -> Array:
        """`rewards` as they are paid: 0 at terminal states, and NaN where a row is not valid."""
        outcomes = tuple(range(2, self.rewards.ndim))
        rewards = jnp.where(jnp.expand_dims(valid, outcomes), self.rewards, jnp.nan)
        return jnp.where(jnp.expand_dims(self.terminal, (1, *outcomes)), 0, rewards)

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        stored = next(kind for kind in type(self).__mro__ if "_row_sampler" in vars(kind))
        if overrides(self, stored, "transition", "outcomes", "is_terminal"):
            return super()._prepared_transition()
        sample = self._row_sampler()

        def transition(state: Array, action: Array, noise: Float[Array, ""]) -> Step:
            # The loop reports an action out of range; this only keeps the read in bounds.
            row = state * self.n_actions + jnp.clip(action, 0, self.n_actions - 1)
            reached, reward = sample(row, noise)
            return Step(reached, reward, take(self.terminal, reached))

        return transition

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, for `replace` to update with `changes`."""
        if "mask" in changes and not changes.keys() & {"T", "probs", "successors"}:
            self._refuse_unfilled(changes["mask"], changes.get("terminal"))
        final = dict.fromkeys(changes.keys() & {"final_reward"})
        return {"rewards": self.rewards, "gamma": self.gamma, **final, **self._keywords()}

    def _refuse_unfilled(self, mask: Any, terminal: Any) -> None:
        """Refuse a mask that would offer a row which only stands in for one that was not given."""
        if self._mask is None or is_traced(self, mask, terminal):
            return
        opened, ended = ~np.asarray(self._mask), np.asarray(self.terminal)
        if mask is not None:
            opened &= validation.as_flags("mask", mask, opened.shape)
        if np.shape(terminal) == ended.shape:
            ended = np.asarray(terminal, bool)
        unpaid = ~np.asarray(self.rewards).reshape(*opened.shape, -1).any(-1)
        validation.refuse(
            opened & ~ended[:, None] & unpaid & self._stays(),
            lambda *at: (
                f"The mask would offer {self._pair(*at)}, which seems to have no row: it stays put "
                "and pays nothing. Give its row, or to keep that one pass the model's own T= (or "
                "probs=, if it is sparse) as well."
            ),
        )

    def _keywords(self) -> dict[str, Any]:
        """The keyword arguments that both constructors take."""
        names = ("start", "terminal", "states", "actions", "horizon", "grid")
        # The constructor of a user's subclass need not take a final reward.
        final = {} if self._final is None else {"final_reward": self._final}
        return {"mask": self._mask} | {name: getattr(self, name) for name in names} | final

    def _init_shared(
        self,
        shape: tuple[int, int],
        dtype: Any,
        gamma: Any,
        start: Any,
        terminal: Any,
        mask: Any,
        states: Iterable[Hashable] | None,
        actions: Iterable[Hashable] | None,
        horizon: int | None,
        grid: Grid | None,
    ) -> tuple[Any, Any]:
        """Set all but the tables. Returns which `[s, a]` are terminal, and which unavailable."""
        n_states, n_actions = shape
        if n_states == 0 or n_actions == 0:
            raise ValueError(f"A model needs a state and an action, but its shape is {shape}.")
        self.states = as_labels("states", states, n_states)
        self.actions = as_labels("actions", actions, n_actions)
        self.horizon = None if horizon is None else as_count("horizon", horizon)
        if grid is not None and (len(grid.cells), len(grid.arrows)) != shape:
            raise ValueError(f"grid must have {n_states} cells and {n_actions} arrows.")
        self.grid = grid
        self.gamma = to_device(validation.checked_discount(gamma), dtype)
        self.start = to_device(validation.checked_start(start, self.states, dtype), dtype)

        terminal = np.zeros(n_states, bool) if terminal is None else terminal
        hint = f" For a list of indices, pass np.isin(np.arange({n_states}), indices)."
        terminal = validation.as_flags("terminal", terminal, (n_states,), hint)
        self.terminal = to_device(terminal, bool)
        at_end = array_module(terminal).broadcast_to(terminal[:, None], shape)
        if mask is None:
            self._mask = None
            return at_end, np.zeros(shape, bool)
        mask = validation.as_flags("mask", mask, shape)
        mask = mask | (terminal & ~mask.any(1))[:, None]
        validation.refuse(
            ~mask.any(1),
            lambda state: (
                f"There is no available action at {name_of('state', self.states, state)}, and it "
                "is not terminal."
            ),
        )
        self._mask = to_device(mask, bool)
        return at_end, ~mask

    def _checked_final(self, given: Any) -> Float[Array, " s"] | None:
        if given is not None and self.horizon is None:
            raise ValueError(
                "final_reward is paid at the horizon, but the model has none. Give it horizon=, "
                "or final_reward=None."
            )
        return None if given is None else self._final_table(given)

    def _final_table(self, given: Any) -> Float[Array, " s"]:
        """A final reward for each state, with 0 for one that is neither paid nor finite."""
        final, dtype = validation.as_array("final_reward", given), self.gamma.dtype
        if final.shape != (self.n_states,):
            raise ValueError(
                f"final_reward must hold a number for each of {self.n_states} states, but has "
                f"shape {final.shape}."
            )
        xp = array_module(final, self.terminal)
        faults, ended = ~(abs(final) <= jnp.finfo(dtype).max), xp.asarray(self.terminal)
        validation.refuse(
            faults & ~ended,
            lambda at: (
                f"The final reward of {name_of('state', self.states, at)} is {final[at]:g}, which "
                f"is not finite in {dtype}."
            ),
        )
        return to_device(xp.where(faults & ended, 0, final), dtype)

    @property
    def _pair(self) -> Callable[..., str]:
        """Names a state and an action. It holds no arrays, since a traced program may keep it."""
        return functools.partial(name_of_pair, self.states, self.actions)


def refuse_huge_dense(n_states: int, n_actions: int) -> None:
    """Refuse a dense table that could not reasonably fit."""
    entries = n_states * n_actions * n_states
    if entries > MOST_DENSE_ENTRIES:
        raise ValueError(
            f"A dense T for {n_states} states and {n_actions} actions has {entries:.3g} entries, "
            f"past the limit of {MOST_DENSE_ENTRIES:.0e}. Keep the model sparse."
        )


def _merged_row(outcomes: Outcomes, labels: Sequence[Hashable]) -> Row:
    """The possible outcomes in state order, with those that reach one state merged."""
    probs, reached, rewards = (np.asarray(part)[np.asarray(outcomes[0]) != 0] for part in outcomes)
    reached, first, group = np.unique(reached, return_index=True, return_inverse=True)
    totals = np.bincount(group, probs)
    # Averaging the differences returns equal rewards exactly.
    means = rewards[first] + np.bincount(group, probs * (rewards - rewards[first][group])) / totals
    return Row(map(Outcome, (labels[s] for s in reached), totals.tolist(), means.tolist()))
