"""Games and teams whose players each see only their own observations."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import array_module, dot, float_dtype, take, to_device
from ..._numerics.random import sampling
from ...core import Discrete, Step, Uniform
from ...core._errors import is_distribution
from ...core._interfaces import from_key
from ...core._pytrees import default, overrides
from .._checks import validation
from .._checks.validation import Start, Table
from .._labels.labels import Axes, as_labels, place
from .._mdp.tabular import MOST_DENSE_ENTRIES
from .game import PerPlayerLabels, StateGame, labels_by_player

Joint = Sequence[Any]


class POMG(StateGame):
    """A partially observable Markov game, for any number of players (book, chapter 26).

    The rewards belong to the state before the move, and the observations to the state after it.
    There is no reading before the first action. Concrete input is checked as in `DiscreteMDP`.

    Args:
        T: Transition probabilities, by `[s, a1, a2, ..., s']`. If the state's variables move
            independently, a mapping from each one's name to its table `[s, a1, a2, ..., value]`,
            in which the axis of a player who has no say may have length 1. The last variable
            changes fastest in `s`. Such a model stays factored.
        R: Each player's reward, by `[player, s, a1, a2, ...]`.
        O: The probability of each joint observation, by `[a1, a2, ..., s', o1, o2, ...]`.
        gamma: The discount, from 0 to 1.
        start: The distribution of the first state, or one state's index. Uniform by default.
        states: A label for each state.
        players: A label for each player.
        actions: For each player, a label for each action.
        observations: For each player, a label for each observation.
        horizon: The number of steps after which every episode ends.

    Example:
        >>> import numpy as np, admjax as adm
        >>> T, O = np.full((2, 3, 2, 2), 1 / 2), np.full((3, 2, 2, 1, 4), 1 / 4)
        >>> adm.POMG(T, np.zeros((2, 2, 3, 2)), O, 0.9)
        POMG(2 states, 3 x 2 actions, 1 x 4 observations, gamma=0.9)
    """

    _factors: tuple[Float[Array, "s *actions value"], ...]
    _rewards: Float[Array, "payee s *actions"]
    O: Float[Array, "..."]
    start: Float[Array, " s"]
    states: Sequence[Hashable] = eqx.field(static=True)
    observations: tuple[Sequence[Hashable], ...] = eqx.field(static=True)
    # The names of the factors; None for a single table.
    _variables: tuple[Hashable, ...] | None = eqx.field(static=True)

    observes_start = default(lambda self: False)
    noise = default(lambda self: Uniform(len(self._factors)))

    def __init__(
        self,
        T: Table | Mapping[Any, Table],
        R: Table,
        O: Table,
        gamma: Table,
        *,
        start: Start = None,
        states: Iterable[Hashable] | None = None,
        players: Iterable[Hashable] | None = None,
        actions: PerPlayerLabels | None = None,
        observations: PerPlayerLabels | None = None,
        horizon: int | None = None,
    ) -> None:
        self._variables = tuple(T) if isinstance(T, Mapping) else None
        given = (
            {f"T[{k!r}]": table for k, table in T.items()} if isinstance(T, Mapping) else {"T": T}
        )
        dtype = float_dtype(*given.values(), R, O)
        factors = {name: validation.as_array(name, table) for name, table in given.items()}
        sensor = validation.as_array("O", O)
        n_states, n_actions, n_observations = _counts(factors, sensor)
        self.states = as_labels("states", states, n_states)
        self._init_game(n_actions, dtype, gamma, players, actions, horizon)
        self.observations = labels_by_player("observations", observations, n_observations)
        self.start = to_device(validation.checked_start(start, self.states, dtype), dtype)

        state, reached = [("state", self.states)], [("next state", self.states)]
        moves = player_axes("action", self.actions)
        seen = player_axes("observation", self.observations)
        value: Axes = reached if self._variables is None else [("value", range(0))]
        self._factors = tuple(
            _distributions(name, table, state + moves, value, dtype)
            for name, table in factors.items()
        )
        self.O = _distributions("O", sensor, moves + reached, seen, dtype)
        rewards = self._stored_rewards(validation.as_array("R", R), state + moves, dtype)
        self._rewards = to_device(rewards, dtype)

    @property
    def n_observations(self) -> tuple[int, ...]:
        return tuple(map(len, self.observations))

    @property
    def observation_space(self) -> tuple[Discrete, ...]:
        return tuple(map(Discrete, self.n_observations))

    @property
    def T(self) -> Float[Array, "s *actions s"]:
        """The dense table. A factored model builds it on request."""
        if self._variables is None:
            return self._factors[0]
        shape = (self.n_states, *self.n_actions, self.n_states)
        if math.prod(shape) > MOST_DENSE_ENTRIES:
            raise ValueError(
                f"A dense T has {math.prod(shape):.3g} entries, past the limit of "
                f"{MOST_DENSE_ENTRIES:.0e}. Keep the model factored."
            )
        xp = array_module(self._factors)
        table, *others = map(xp.asarray, self._factors)
        for factor in others:
            table = table[..., None] * factor[..., None, :]
            table = table.reshape(*table.shape[:-2], -1)
        return to_device(xp.broadcast_to(table, shape), self.gamma.dtype)

    @property
    def R(self) -> Float[Array, "player s *actions"]:
        """Each player's reward."""
        xp, axis = array_module(self._rewards), -2 - self.n_players
        copies = self.n_players // self._rewards.shape[axis]
        if copies == 1:
            return self._rewards
        return to_device(xp.repeat(xp.asarray(self._rewards), copies, axis), self._rewards.dtype)

    def transition(self, state: Any, action: Joint, noise: Float[Array, " factor"]) -> Step:
        """Pick the next state by `noise`. Traced input that is not valid gives rewards of NaN."""
        valid, reached = self._in_range(state, action), jnp.int32(0)
        for factor, u in zip(self._factors, noise, strict=True):
            row = factor[state, *_factor_index(factor, action)]
            reached = reached * len(row) + sampling.pick(row, u)
            valid &= is_distribution(row)
        valid &= is_distribution(self.O[*action, reached].ravel())
        return Step(reached, self._paid(state, action, valid), jnp.bool_(False))

    def observe(
        self, key: PRNGKeyArray, state: Any, action: Joint | None = None
    ) -> tuple[Int[Array, ""], ...]:
        """Draw every player's observation at once. At the start each is the placeholder 0."""
        if action is None:
            return (jnp.int32(0),) * self.n_players
        self._in_range(state, action)
        noise = from_key(Uniform(), key, self.gamma.dtype)
        joint = sampling.pick(self.O[*action, state].ravel(), noise)
        return tuple(o.astype(jnp.int32) for o in jnp.unravel_index(joint, self.n_observations))

    def _sizes(self) -> str:
        seen = " x ".join(map(str, self.n_observations))
        return f"{super()._sizes()}, {seen} observations"

    def _stored_rewards(self, R: Any, axes: Axes, dtype: Any) -> Any:
        return _checked_rewards(R, [("player", self.players), *axes], dtype)

    def _expected(self, action: Joint, later: Float[Array, "s k"]) -> Float[Array, "s k"]:
        """`T[:, *action] @ later`, one factor at a time."""
        first, *others = (factor[:, *_factor_index(factor, action)] for factor in self._factors)
        total = dot(first, later.reshape(first.shape[1], -1))
        for factor in others:
            total = dot(factor[:, None], total.reshape(*factor.shape, -1))[:, 0]
        return total

    def _is_valid(self) -> Bool[Array, ""]:
        """The constructor's checks, on the device, for a model whose numbers were traced."""
        sensor = self.O.reshape(-1, math.prod(self.n_observations))
        rows = [is_distribution(table).all() for table in (*self._factors, sensor, self.start)]
        numbers = jnp.isfinite(self._rewards).all() & (self.gamma >= 0) & (self.gamma <= 1)
        return jnp.stack(rows).all() & numbers

    def _prepared_transition(self) -> Callable[[Any, Any, Any], Step]:
        if overrides(self, POMG, "transition"):
            return super()._prepared_transition()
        valid, compacted = self._is_valid(), list(map(sampling.compacted, self._factors))

        def transition(state: Array, action: Joint, noise: Float[Array, " factor"]) -> Step:
            reached = jnp.int32(0)
            for (table, values, count), u in zip(compacted, noise, strict=True):
                # The loop reports an action out of range; clipping only keeps the read in bounds.
                at = state, *_factor_index(table, action), 0
                first = jnp.ravel_multi_index(at, table.shape, mode="clip").astype(jnp.int32)
                found = sampling.search(table.ravel(), first, count, u, last=first + count - 1)
                reached = reached * table.shape[-1] + take(values.ravel(), found)
            return Step(reached, self._paid(state, action, valid), jnp.bool_(False))

        return transition

    def _paid(self, state: Any, action: Joint, valid: Array) -> Float[Array, " player"]:
        rewards = jnp.where(valid, self._rewards[:, state, *action], jnp.nan)
        return jnp.broadcast_to(rewards, (self.n_players,))

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, for `replace` to update with `changes`."""
        names = ("R", "O", "gamma", "start", "horizon")
        names += ("states", "players", "actions", "observations")
        variables = self._variables
        T = self.T if variables is None else dict(zip(variables, self._factors, strict=True))
        return {"T": T} | {name: getattr(self, name) for name in names}


class DecPOMDP(POMG):
    """A `POMG` whose players share one reward (book, chapter 27).

    It takes the same arguments. `R` is by `[s, a1, a2, ...]`, or by `[player, s, a1, a2, ...]`
    with equal rows. `.R` has the second form, and `step` pays every player the same.

    Example:
        >>> import admjax as adm
        >>> care = adm.problems.multicaregiver()
        >>> team = adm.DecPOMDP(care.T, care.R.sum(0), care.O, care.gamma)
        >>> team.R.shape
        (2, 2, 3, 3)
    """

    if TYPE_CHECKING:  # which would otherwise make a constructor of the fields
        __init__ = POMG.__init__

    def _stored_rewards(self, R: Any, axes: Axes, dtype: Any) -> Any:
        if R.ndim <= len(axes):
            return _checked_rewards(R, axes, dtype)[None]
        R = super()._stored_rewards(R, axes, dtype)
        validation.refuse(
            R[:1] != R,
            lambda player, *at: (
                f"A DecPOMDP has one shared reward, but at {place(axes, *at)} player 0 gets "
                f"{R[0, *at]:g} and player {player} gets {R[player, *at]:g}. Use a POMG."
            ),
        )
        # Traced rows that differ become NaN, which solvers and loops report.
        return array_module(R).where((R[:1] == R).all(0), R[0], np.nan)[None]


def _factor_index(factor: Array, action: Joint) -> list[Any]:
    """The joint action as indices into a factor, which may ignore some players."""
    return [a if count > 1 else 0 for a, count in zip(action, factor.shape[1:-1], strict=True)]


def player_axes(kind: str, labels: Iterable[Sequence[Hashable]]) -> Axes:
    """An axis for each player's actions or observations."""
    return [(f"player {player}'s {kind}", each) for player, each in enumerate(labels)]


def _counts(factors: Mapping[str, Any], O: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The numbers of states, actions and observations, once `T` and `O` agree on them."""
    players = O.ndim // 2
    if O.ndim % 2 == 0 or not players or not O.size:
        raise ValueError(
            "O must have an action axis for each player, then the next state, then an observation "
            f"axis for each player, and none empty. Its shape is {O.shape}."
        )
    n_actions, n_states = O.shape[:players], O.shape[players]
    whole = (n_states, *n_actions, n_states)
    if "T" in factors and factors["T"].shape != whole:
        raise ValueError(
            f"T must have shape [state, *actions, next state], which for O of shape {O.shape} is "
            f"{whole}, not {factors['T'].shape}."
        )
    for name, factor in factors.items():
        if (factor.ndim, *factor.shape[:1]) != (len(whole), n_states) or any(
            size not in (1, count)
            for size, count in zip(factor.shape[1:-1], n_actions, strict=True)
        ):
            raise ValueError(
                f"{name} must have shape {whole[:-1]} and then an axis for its values, not "
                f"{factor.shape}. An action axis may also have length 1."
            )
    counts = [factor.shape[-1] for factor in factors.values()]
    if not counts or math.prod(counts) != n_states:
        raise ValueError(
            f"The variables of T have {counts} values, which do not make {n_states} states."
        )
    return n_states, n_actions, O.shape[players + 1 :]


def _distributions(name: str, table: Any, given: Axes, drawn: Axes, dtype: Any) -> Array:
    """`table` on the device, checked to be a distribution over `drawn` at each of `given`."""
    namer = functools.partial(place, given + drawn)
    return to_device(validation.checked_rows(name, table, dtype, namer, len(drawn)), dtype)


def _checked_rewards(R: Any, axes: Axes, dtype: Any) -> Any:
    """Refuse rewards of the wrong shape, and those that are not finite."""
    if R.shape != (shape := tuple(len(labels) for _, labels in axes)):
        names = ", ".join(name for name, _ in axes)
        raise ValueError(f"R must have shape [{names}], which is {shape}, not {R.shape}.")
    validation.refuse(
        ~(abs(R) <= jnp.finfo(dtype).max),
        lambda *at: (
            f"The reward at {place(axes, *at)} is {R[at]:g}, which is not finite in "
            f"{np.dtype(dtype)}."
        ),
    )
    return validation.refuse_rounded_rewards(R, dtype)
