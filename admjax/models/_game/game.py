"""What games with finitely many actions share, and the game of one simultaneous move."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ..._numerics.random import sampling
from ...core import Discrete, Problem, Step
from ...core._errors import as_count, counted, name_of
from ...core._interfaces import choice_noise
from ...core._pytrees import default, outline, overrides
from .._checks import validation
from .._checks.validation import Table
from .._labels.labels import as_labels

PerPlayerLabels = Iterable[Iterable[Hashable] | None]


class FiniteGame(Problem):
    """The base of games in which each player has a finite, labelled set of actions."""

    gamma: Float[Array, ""]
    players: Sequence[Hashable] = eqx.field(static=True)
    actions: tuple[Sequence[Hashable], ...] = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)

    @property
    def n_players(self) -> int:
        return len(self.actions)

    @property
    def n_actions(self) -> tuple[int, ...]:
        """The number of actions of each player."""
        return tuple(map(len, self.actions))

    @property
    def action_space(self) -> tuple[Discrete, ...]:
        return tuple(map(Discrete, self.n_actions))

    def __repr__(self) -> str:
        return outline(self, self._sizes())

    def _sizes(self) -> str:
        return f"{' x '.join(map(str, self.n_actions))} actions"

    def _init_game(
        self,
        n_actions: tuple[int, ...],
        dtype: Any,
        gamma: Any,
        players: Iterable[Hashable] | None,
        actions: PerPlayerLabels | None,
        horizon: int | None,
    ) -> None:
        if min(n_actions) == 0:
            raise ValueError(f"Every player needs an action, but their counts are {n_actions}.")
        self.players = as_labels("players", players, len(n_actions))
        self.actions = labels_by_player("actions", actions, n_actions)
        self.horizon = None if horizon is None else as_count("horizon", horizon)
        self.gamma = to_device(validation.checked_discount(gamma), dtype)

    def _joint(self, action: Any) -> tuple[tuple[Int[Array, ""], ...], Bool[Array, ""]]:
        """A joint action as indices, and whether all are in range. Concrete ones must be."""
        if len(action) != self.n_players:
            raise ValueError(f"A joint action has {self.n_players} entries, not {len(action)}.")
        for player, (own, count) in enumerate(zip(action, self.n_actions, strict=True)):
            if not is_traced(own) and not 0 <= np.asarray(own) < count:
                raise ValueError(f"Player {player}'s action {own} is outside 0 to {count - 1}.")
        joint = tuple(map(jnp.asarray, action))
        return joint, jnp.stack(list(map(Discrete.contains, self.action_space, joint))).all()

    def _joint_name(self, *joint: Any) -> str:
        """`actions (0, 1)`, by label."""
        labels = (own[int(index)] for own, index in zip(self.actions, joint, strict=True))
        return f"actions ({', '.join(map(repr, labels))})"

    def _checked_payoffs(self, R: Any, dtype: Any, place: validation.Namer) -> Array:
        """`R` on the device. `place` names an entry by its indices after the player's."""
        validation.refuse(
            ~(abs(R) <= jnp.finfo(dtype).max),
            lambda player, *at: (
                f"The reward of {name_of('player', self.players, player)} at {place(*at)} is "
                f"{R[player, *at]:g}, which is not finite in {np.dtype(dtype)}."
            ),
        )
        for own in () if is_traced(R) else R:
            validation.refuse_rounded_rewards(own, dtype)
        return to_device(R, dtype)


class StateGame(FiniteGame):
    """The base of games with a finite, labelled set of states."""

    start: eqx.AbstractVar[Float[Array, " s"]]
    states: eqx.AbstractVar[Sequence[Hashable]]

    reset_noise = default(lambda self: choice_noise(self.n_states))

    @property
    def n_states(self) -> int:
        return len(self.states)

    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        return sampling.pick(self.start, noise)

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        if overrides(self, StateGame, "initial"):
            return super()._prepared_initial()
        return sampling.sampler(self.start)

    def _sizes(self) -> str:
        return f"{counted(self.n_states, 'state')}, {super()._sizes()}"

    def _in_range(self, state: Any, action: Any) -> Bool[Array, ""]:
        """Whether traced indices are in range. Concrete ones that are not raise an error."""
        if not is_traced(state) and not 0 <= np.asarray(state) < self.n_states:
            raise ValueError(f"state {state} is outside 0 to {self.n_states - 1}.")
        return self._joint(action)[1] & Discrete(self.n_states).contains(state)


class SimpleGame(FiniteGame):
    """A game in normal form: every player moves once, at the same time (book, section 24.1).

    Solvers answer for one round. As a `Problem` it repeats, and each player always observes 0.

    Args:
        R: `R[i, a1, ..., an]` is player `i`'s reward. A pair of matrices `(A, B)` will do.
        gamma: The discount when the game is repeated.
        players: A label for each player.
        actions: For each player, a label for each action.
        horizon: The number of rounds in an episode.

    Example:
        >>> import jax, admjax as adm
        >>> pennies = adm.SimpleGame([[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]])
        >>> adm.rollout(pennies, (0, 1), key=jax.random.key(0), steps=1).value.tolist()
        [-1.0, 1.0]
    """

    R: Float[Array, " player *actions"]

    def __init__(
        self,
        R: Table,
        gamma: Table = 0.9,
        *,
        players: Iterable[Hashable] | None = None,
        actions: PerPlayerLabels | None = None,
        horizon: int | None = None,
    ) -> None:
        dtype = float_dtype(*R) if isinstance(R, tuple | list) else float_dtype(R)
        payoffs = validation.as_array("R", R)
        if payoffs.ndim < 2 or len(payoffs) != payoffs.ndim - 1:
            raise ValueError(
                "R must have the player as its first axis, then one axis of actions per player, "
                f"but its shape is {payoffs.shape}."
                + (" For a zero-sum game, pass (A, -A)." if payoffs.ndim == 2 else "")
            )
        self._init_game(payoffs.shape[1:], dtype, gamma, players, actions, horizon)
        self.R = self._checked_payoffs(payoffs, dtype, self._joint_name)

    @property
    def observation_space(self) -> tuple[Discrete, ...]:
        return (Discrete(1),) * self.n_players

    def initial(self, noise: PyTree) -> Int[Array, ""]:
        return jnp.int32(0)

    def transition(self, state: Any, action: Any, noise: PyTree) -> Step:
        """Pay the players. A traced action out of range gives rewards of NaN."""
        joint, valid = self._joint(action)
        return Step(state, jnp.where(valid, self.R[:, *joint], jnp.nan), jnp.bool_(False))


def labels_by_player(
    name: str, labels: PerPlayerLabels | None, counts: Sequence[int]
) -> tuple[Sequence[Hashable], ...]:
    """For each player, as many distinct labels as its count; the indices by default."""
    given = [None] * len(counts) if labels is None else list(labels)
    if len(given) != len(counts) or any(isinstance(own, str | int) for own in given):
        raise ValueError(f"{name} must hold one list of labels for each of {len(counts)} players.")
    return tuple(as_labels(name, own, count) for own, count in zip(given, counts, strict=True))
