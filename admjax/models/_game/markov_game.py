"""The game whose state every player sees."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ..._numerics.random import sampling
from ...core import Discrete, Step, Uniform
from ...core._errors import is_distribution, name_of
from ...core._pytrees import default, overrides
from .._checks import validation
from .._checks.validation import Start, Table
from .._mdp.dense import DiscreteMDP
from .game import PerPlayerLabels, StateGame


class MarkovGame(StateGame):
    """A finite game in which joint actions move a state that all see (book, section 25.1).

    Concrete input is checked. A row that misses 1 by at most 0.001 is renormalised.

    Args:
        T: `T[s, a1, ..., an, s']`, the transition probabilities.
        R: `R[i, s, a1, ..., an]`, player `i`'s reward.
        gamma: The discount, from 0 to 1.
        start: The distribution of the first state, or one state's index or label. Uniform by
            default.
        states: A label for each state.
        players: A label for each player.
        actions: For each player, a label for each action.
        horizon: The number of steps after which every episode ends.

    Example:
        >>> import admjax as adm
        >>> lake = adm.problems.lake()
        >>> adm.MarkovGame(lake.T, lake.R, 0.5, start=2)
        MarkovGame(3 states, 2 x 2 actions, gamma=0.5)
    """

    T: Float[Array, " s *actions s"]
    R: Float[Array, " player s *actions"]
    start: Float[Array, " s"]
    states: Sequence[Hashable] = eqx.field(static=True)

    noise = default(lambda self: Uniform())

    def __init__(
        self,
        T: Table,
        R: Table,
        gamma: Table,
        *,
        start: Start = None,
        states: Iterable[Hashable] | None = None,
        players: Iterable[Hashable] | None = None,
        actions: PerPlayerLabels | None = None,
        horizon: int | None = None,
    ) -> None:
        dtype = float_dtype(T, R)
        probs, paid = validation.as_array("T", T), validation.as_array("R", R)
        if probs.ndim < 3 or probs.shape[0] != probs.shape[-1] or not len(probs):
            raise ValueError(
                "T must have shape [state, one axis of actions per player, next state], "
                f"not {probs.shape}."
            )
        if paid.shape != (shape := (probs.ndim - 2, *probs.shape[:-1])):
            raise ValueError(
                f"R must have shape {shape}, by player, state and actions, not {paid.shape}."
            )
        self._init_game(shape[2:], dtype, gamma, players, actions, horizon)
        moves = _joint_moves(
            to_device(probs, dtype) if is_traced(probs) else probs,
            dtype,
            start=start,
            states=states,
            actions=itertools.product(*self.actions),
        )
        self.states, self.start = moves.states, to_device(moves.start, dtype)
        flat = moves.T if is_traced(moves.T) else np.asarray(moves.T)
        self.T = to_device(flat.reshape(probs.shape), dtype)
        self.R = self._checked_payoffs(
            paid,
            dtype,
            lambda s, *joint: f"{name_of('state', self.states, s)}, {self._joint_name(*joint)}",
        )

    @property
    def observation_space(self) -> tuple[Discrete, ...]:
        return (Discrete(self.n_states),) * self.n_players

    def transition(self, state: Any, action: Any, noise: Float[Array, ""]) -> Step:
        """Move by `noise`. Traced input that is not valid gives rewards of NaN."""
        valid, joint = self._in_range(state, action), tuple(map(jnp.asarray, action))
        probs = self.T[state, *joint]
        valid &= is_distribution(probs)
        rewards = jnp.where(valid, self.R[:, state, *joint], jnp.nan)
        return Step(sampling.pick(probs, noise), rewards, jnp.bool_(False))

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        if overrides(self, MarkovGame, "transition"):
            return self.transition
        sample = _joint_moves(self.T, self.T.dtype)._row_sampler()
        rewards = self.R.reshape(self.n_players, -1).T
        rewards = jnp.where(is_distribution(self.start), rewards, jnp.nan)

        def transition(state: Array, action: tuple[Array, ...], noise: Array) -> Step:
            # The loop reports an action out of range; this only keeps the read in bounds.
            row = jnp.ravel_multi_index((state, *action), self.T.shape[:-1], mode="clip")
            reached, zero_if_valid = sample(row, noise)
            return Step(reached, rewards[row] + zero_if_valid, jnp.bool_(False))

        return transition


def _joint_moves(T: Any, dtype: Any, **keywords: Any) -> DiscreteMDP:
    """The moves alone, as an MDP over joint actions, which checks and samples them."""
    flat = T.reshape(len(T), -1, len(T))
    return DiscreteMDP(flat, np.zeros(flat.shape[:2], dtype), 1.0, **keywords)
