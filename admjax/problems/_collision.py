"""Aircraft collision avoidance: a large finite-horizon problem with no stored table."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._numerics.arrays import array_module, is_traced, take, to_device
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, TimedPolicy
from ..core._errors import as_count, as_real
from ..core._interfaces import Lattice, Outcomes
from ..core._pytrees import overrides, stored_as
from ._build import Number, as_indices, as_numbers, require_range

Whole = Int[ArrayLike, ""]
_Indices = Int[ArrayLike, "*batch"] | Sequence[Any]

_NONE, _DESCEND, _CLIMB = range(3)
_TARGET_RATE, _COLLISION_DISTANCE = 5, 50
_START_ALTITUDE, _START_RATE = 200, 10


@stored_as("problems.CollisionAvoidance")
class CollisionAvoidance(FiniteProblem):
    """The problem that `collision_avoidance` describes, with its arguments as fields."""

    gust: Int[Array, ""]
    p_gust: Float[Array, ""]
    accel_limit: Int[Array, ""]
    compliance: Float[Array, ""]
    collision_cost: Float[Array, ""]
    change_cost: Float[Array, ""]
    h_max: int = eqx.field(static=True)
    rate_max: int = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)
    gamma: Float[Array, ""]

    actions = ("none", "descend", "climb")  # pyright: ignore[reportAssignmentType]
    n_actions = 3

    def __post_init__(self) -> None:
        self.h_max = as_count("h_max", self.h_max)
        self.rate_max = as_count("rate_max", self.rate_max)
        self.horizon = None if self.horizon is None else as_count("horizon", self.horizon)
        if self.n_states >= 2**30:
            raise ValueError(
                f"h_max and rate_max give {self.n_states:.3g} states, past the limit of 2**30."
            )
        self.gust = _as_rate("gust", self.gust)
        self.accel_limit = _as_rate("accel_limit", self.accel_limit)
        names = "p_gust", "compliance", "gamma", "collision_cost", "change_cost"
        numbers = as_numbers(**{name: getattr(self, name) for name in names})
        for name, number in zip(names, numbers, strict=True):
            setattr(self, name, to_device(number, number.dtype))
        require_range("compliance", self.compliance)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The lattice: previous advisory, rate and altitude. `U.reshape(shape)` lays values out."""
        return 3, 2 * self.rate_max + 1, 2 * self.h_max + 1

    @property
    def n_states(self) -> int:
        return 3 * self.shape[1] * self.shape[2]

    @property
    def start(self) -> Float[Array, " s"]:
        """No advisory, and uniform within 200 m and 10 m/s, as far as the lattice goes."""
        advisory, h, v = self._split(jnp.arange(self.n_states))
        near = (advisory == _NONE) & (abs(h) <= _START_ALTITUDE) & (abs(v) <= _START_RATE)
        return near.astype(self.gamma.dtype) / near.sum()

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        """The gusts down, none and up if the pilot complies, and then the same if not."""
        _, h, v = self._split(state)
        action = jnp.asarray(action, jnp.int32)
        probs, rates = self._next_rates(v, action)
        reached = self._index(action, self._next_altitude(h, v), rates)
        return probs, reached, jnp.full(probs.shape, self._reward(state, action))

    def final_reward(self, state: Whole) -> Float[Array, ""]:
        return jnp.where(self.collided(state), -self.collision_cost, 0)

    def collided(self, state: Whole) -> Bool[Array, ""]:
        """Whether the aircraft collide, if this is their state when time runs out."""
        return abs(self._split(state)[1]) < _COLLISION_DISTANCE

    def changed(self, state: Whole, action: Whole, next_state: Any = None) -> Bool[Array, ""]:
        """Whether this advisory differs from the previous one."""
        return self._split(state)[0] != action

    def threshold_policy(self, h_limit: Number = 50, t_limit: Number = 30) -> TimedPolicy:
        """Advise away from the other aircraft within `h_limit` metres and `t_limit` seconds.

        Both limits are strict. At equal altitude it advises descent.
        """
        if self.horizon is None:
            raise ValueError("The threshold policy needs a horizon to count the seconds left.")
        limits = as_real("h_limit", h_limit), as_real("t_limit", t_limit)
        return TimedPolicy(_threshold_table(self, *limits))

    def encode(self, advisory: _Indices, h: _Indices, v: _Indices) -> Int[Array, "*batch"]:
        """The state with this previous advisory, relative altitude and vertical rate."""
        parts = (
            as_indices("advisory", advisory, 0, 2),
            as_indices("h", h, -self.h_max, self.h_max),
            as_indices("v", v, -self.rate_max, self.rate_max),
        )
        xp = array_module(parts)
        parts = xp.broadcast_arrays(*(part.astype(np.int32) for part in parts))
        return to_device(self._index(*parts), jnp.int32)

    def decode(self, state: _Indices) -> tuple[Int[Array, "*batch"], ...]:
        """The previous advisory, `h` and `v` of a state; the inverse of `encode`."""
        return self._split(as_indices("state", state, 0, self.n_states - 1))

    def _next_rates(self, v: Array, action: Array) -> tuple[Float[Array, "6"], Int[Array, "6"]]:
        target = jnp.where(action == _CLIMB, _TARGET_RATE, -_TARGET_RATE)
        pull = jnp.clip(target - v, -self.accel_limit, self.accel_limit) * (action != _NONE)
        complies, gusts = np.array([[1, 1, 1, 0, 0, 0], [-1, 0, 1, -1, 0, 1]], np.int32)
        probs = jnp.where(complies, self.compliance, 1 - self.compliance)
        probs *= jnp.where(gusts, self.p_gust / 2, 1 - self.p_gust)
        rates = v + pull * complies + self.gust * gusts
        return probs, jnp.clip(rates, -self.rate_max, self.rate_max)

    def _next_altitude(self, h: Array, v: Array) -> Array:
        return jnp.clip(h + v, -self.h_max, self.h_max)

    def _reward(self, state: Array, action: Array) -> Array:
        return jnp.where(self.changed(state, action), -self.change_cost, 0)

    def _lattice(self) -> Lattice | None:
        """The next rate does not depend on the altitude, so whole rows move at once."""
        if overrides(self, CollisionAvoidance, "outcomes", "is_terminal", "available"):
            return None
        heights = self.shape[2]
        action, _, v = self._split(jnp.arange(0, self.n_states, heights))
        probs, rates = jax.vmap(self._next_rates, out_axes=(None, 0))(v, action)
        rows = self._index(action[:, None], -self.h_max, rates) // heights
        action, h, v = self._split(jnp.arange(self.n_states))
        drifted = self._index(action, self._next_altitude(h, v), v)

        def expect(U: Array) -> Array:
            U = U.reshape(-1, heights)

            def add(mixed: Array, gusts: tuple[Array, Array]) -> tuple[Array, None]:
                return mixed + sum(p * take(U, row) for p, row in zip(*gusts, strict=True)), None

            # The loop keeps XLA from fusing these copies of rows into the slower gather below.
            mixed, _ = lax.scan(
                add, jnp.zeros_like(U), (probs.reshape(2, 3), rows.T.reshape(2, 3, -1))
            )
            return take(mixed.ravel(), drifted).reshape(3, 1, -1)

        # The previous advisory, which has an axis of its own, changes only the reward.
        actions = jnp.arange(3)
        rewards = self._reward(self._index(actions, 0, 0)[None, :, None], actions[:, None, None])
        return Lattice((3, self.n_states // 3), expect, rewards)

    def _index(self, advisory: Any, h: Any, v: Any) -> Any:
        return (advisory * self.shape[1] + v + self.rate_max) * self.shape[2] + h + self.h_max

    def _split(self, state: Any) -> tuple[Array, Array, Array]:
        # `lax.div` and `lax.rem` skip the sign corrections of `//` and `%`.
        state, (_, rates, heights) = jnp.asarray(state, jnp.int32), np.array(self.shape, np.int32)
        row, h = lax.div(state, heights), lax.rem(state, heights)
        return lax.div(row, rates), h - self.h_max, lax.rem(row, rates) - self.rate_max


def collision_avoidance(
    gust: Whole = 2,
    p_gust: Number = 0.5,
    accel_limit: Whole = 1,
    compliance: Number = 1.0,
    collision_cost: Number = 1.0,
    change_cost: Number = 0.01,
    h_max: int = 500,
    rate_max: int = 30,
    horizon: int | None = 40,
    gamma: Number = 1.0,
) -> CollisionAvoidance:
    """Advise a pilot each second, so as to pass another aircraft by 50 m (book, appendix F).

    A state is the previous advisory, the relative altitude `h` and the vertical rate `v`, all
    whole numbers. With the 40 seconds left, they make 7.5 million. The advisories are none (0),
    descend (1) and climb (2) at 5 m/s. Each second `h' = h + v` and `v' = v + pull + gust`, both
    clamped to the lattice. Episodes start with no advisory, `|h| <= 200` and `|v| <= 10`.

    The problem also has `threshold_policy`, `encode`, `decode`, `shape`, and the metrics
    `collided` and `changed` for `admjax.validation.with_metric`.

    Args:
        gust: The whole change in rate that a gust makes, up or down.
        p_gust: The chance of a gust in each second.
        accel_limit: The largest whole pull towards the advised rate.
        compliance: The chance, in each second, that the pilot pulls.
        collision_cost: Paid if `|h| < 50` when time runs out.
        change_cost: Paid for an advisory that differs from the previous one.
        h_max, rate_max: The extent of the lattice.
        horizon: The seconds until the aircraft pass.

    Example:
        >>> import admjax as adm
        >>> aircraft = adm.problems.collision_avoidance()
        >>> state = aircraft.encode(0, 40, -3)
        >>> [int(part) for part in aircraft.decode(aircraft.outcomes(state, 2)[1][1])]
        [2, 37, -2]
    """
    numbers: Any = gust, p_gust, accel_limit, compliance, collision_cost, change_cost
    numbers += h_max, rate_max, horizon, gamma
    return CollisionAvoidance(*numbers)


def _as_rate(name: str, value: Any) -> Int[Array, ""]:
    """A whole number that fixes no shape, and so may be traced."""
    if not is_traced(value):
        value = as_count(name, value, least=0)
    return to_device(as_indices(name, value, 0, 2**20).reshape(()), jnp.int32)


@filter_jit
def _threshold_table(
    problem: CollisionAvoidance, h_limit: Array, t_limit: Array
) -> Int[Array, "t s"]:
    _, h, _ = problem._split(jnp.arange(problem.n_states))
    away = jnp.where(abs(h) < h_limit, jnp.where(h > 0, _CLIMB, _DESCEND), _NONE)
    seconds_left = jnp.arange(problem.horizon, 0, -1)
    return jnp.where(seconds_left[:, None] < t_limit, away[None], _NONE).astype(jnp.int32)
