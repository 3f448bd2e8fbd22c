"""A real state that moves and is read with Gaussian noise (book, sections 19.3 and 19.4)."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import dot, float_dtype, is_traced, stop_gradients
from ..._numerics.triangles import cholesky, solve_lower, square_root, symmetric
from ...core import Box, Discrete, Normal, Step
from ...core._interfaces import Space, blank, from_key
from ...core._pytrees import as_function, default, stored_as
from .._checks.validation import (
    HARMLESS,
    Table,
    as_array,
    refuse_rounding,
    rounding,
)
from .linear_quadratic import GaussianDynamics, LinearQuadratic, unbounded

Vector = Float[Array, " n"]


@stored_as("models.StateSpace")
class StateSpace(GaussianDynamics):
    """What the Gaussian models share: `s' = dynamics(s, a) + w` and `o = sensor(s') + v`."""

    dynamics: eqx.AbstractVar[Callable[[Vector, Any], Vector]]
    sensor: eqx.AbstractVar[Callable[[Vector], Float[Array, " k"]]]
    reward: eqx.AbstractVar[Callable[[Vector, Any], Float[Array, ""]] | None]

    noise_cov: Float[Array, "n n"]
    observation_cov: Float[Array, "k k"]
    start_mean: Float[Array, " n"]
    start_cov: Float[Array, "n n"]
    gamma: Float[Array, ""]
    horizon: int | None = eqx.field(static=True)
    observes_start: bool = eqx.field(static=True)

    reset_noise = default(lambda self: self.noise)

    @property
    def observation_space(self) -> Box:
        return unbounded(self.observation_cov.shape[:1], self.gamma.dtype)

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> Float[Array, " k"]:
        if action is None and not self.observes_start:
            return jnp.zeros_like(self.observation_cov[0])
        noise = from_key(Normal(len(self.observation_cov)), key, self.gamma.dtype)
        return self._reading(state) + dot(square_root(self.observation_cov), noise)

    def observation_log_prob(self, state: Any, action: Any, observation: Any) -> Float[Array, ""]:
        """The log density of a reading. Entries that are NaN are missing, and are left out."""
        observation = jnp.asarray(observation, self.gamma.dtype)
        seen, identity = ~jnp.isnan(observation), jnp.eye(len(observation), dtype=self.gamma.dtype)
        root = cholesky(jnp.where(jnp.outer(seen, seen), self.observation_cov, identity))
        error = jnp.where(seen, observation - self._reading(state), 0)
        # The inverse does not depend on the state, so a batch of particles shares it.
        white = dot(solve_lower(root, identity), error)
        terms = white**2 / 2 + jnp.log(jnp.diag(root)) + math.log(2 * math.pi) / 2
        return jnp.where(jnp.isinf(observation).any(), -jnp.inf, -terms.sum(where=seen))

    def _gaussian_transition(self) -> Any:
        spread, dtype = square_root(self.noise_cov), self.gamma.dtype

        def transition(state: Array, action: Array, noise: Array) -> Step:
            state, action = jnp.asarray(state, dtype), jnp.asarray(action)
            reward = jnp.asarray(0 if self.reward is None else self.reward(state, action), dtype)
            return Step(self._moved(state, action) + dot(spread, noise), reward, jnp.bool_(False))

        return transition

    def _moved(self, state: Vector, action: Array) -> Vector:
        return jnp.atleast_1d(jnp.asarray(self.dynamics(state, action), self.gamma.dtype))

    def _reading(self, state: Any) -> Float[Array, " k"]:
        dtype = self.gamma.dtype
        return jnp.atleast_1d(jnp.asarray(self.sensor(jnp.asarray(state, dtype)), dtype))

    def _check_readings(self, start_mean: Any) -> None:
        """Refuse an exact sensor, and a `start_mean` that has lost digits which readings show."""
        if not is_traced(self.observation_cov):
            _require_definite(np.asarray(self.observation_cov))
        dtype = self.gamma.dtype
        if not is_traced(covs := (self.start_cov, self.noise_cov, self.observation_cov)):
            # A start that is known exactly has no spread of its own, and is as good as a reading.
            variances = np.diag(covs[0]) + np.diag(covs[1])
            variances = np.where(variances > 0, variances, np.diag(covs[2]).min())
            errors = abs(rounding(start_mean, dtype))
            refuse_rounding(
                errors > HARMLESS * np.sqrt(variances), dtype, lambda at: f"start_mean[{at}]"
            )

    def _reading_spread(self, errors: np.ndarray) -> np.ndarray | None:
        """How far each entry of a reading strays from any prediction; `None` if that is traced.

        The sensor's own noise will do if `errors` are small beside it.
        """
        if is_traced(model := stop_gradients(self)):
            return None
        variances = np.diag(model.observation_cov)
        if (errors <= HARMLESS * np.sqrt(variances)).all():
            return np.sqrt(variances)
        with jax.ensure_compile_time_eval():
            action = blank(model.action_space)
            slopes = (
                jax.jacfwd(model._moved)(model.start_mean, action),
                jax.jacfwd(model._reading)(model.start_mean),
            )
        if is_traced(stop_gradients(slopes)):
            return None
        # An exact sensor is still surprised by the noise that reaches it within a few steps.
        moves, seen = (np.nan_to_num(np.asarray(slope, float)) for slope in stop_gradients(slopes))
        for _ in moves:
            variances = variances + (seen @ np.asarray(model.noise_cov) * seen).sum(1)
            seen = seen @ moves
        return np.sqrt(variances)


class LinearGaussianPOMDP(StateSpace):
    """`s' = Ts s + Ta a + w` is read as `o = Os s' + v`, with reward `s.Rs s + a.Ra a`.

    `filters.Kalman` tracks it exactly, and `pomdps.lqg` controls it optimally. A number given for
    a matrix stands for that multiple of the identity.

    Args:
        Ts: How the state moves, `[n, n]`.
        Ta: How the action moves it, `[n, m]`.
        Os: What is read of it, `[k, n]`.
        noise_cov: The covariance of `w`. It may be singular.
        observation_cov: The covariance of `v`, which must be positive definite.
        Rs: The reward of a state, negative semidefinite.
        Ra: The same for an action, `[m, m]`.
        start_mean: The mean of the first state.
        start_cov: Its covariance.
        gamma: The discount.
        horizon: The number of steps, or `None` for no end.
        observes_start: Whether the first state is read too, before any action.

    Example:
        >>> import admjax as adm
        >>> cart = adm.models.LinearGaussianPOMDP([[1, 1], [0, 1]], [[0], [1]], [[1, 0]], 0.1, 4)
        >>> cart.action_space.shape, cart.observation_space.shape
        ((1,), (1,))
    """

    Ts: Float[Array, "n n"]
    Ta: Float[Array, "n m"]
    Os: Float[Array, "k n"]
    Rs: Float[Array, "n n"]
    Ra: Float[Array, "m m"]

    def __init__(
        self,
        Ts: Table,
        Ta: Table,
        Os: Table,
        noise_cov: Table,
        observation_cov: Table,
        *,
        Rs: Table = 0.0,
        Ra: Table = 0.0,
        start_mean: Table = 0.0,
        start_cov: Table = 1.0,
        gamma: Any = 1.0,
        horizon: int | None = None,
        observes_start: bool = False,
    ) -> None:
        given = {"Ts": Ts, "Ta": Ta, "noise_cov": noise_cov, "Rs": Rs}
        given |= {"start_mean": start_mean, "start_cov": start_cov}
        by_state = list(given)
        given |= {"Os": Os, "observation_cov": observation_cov, "Ra": Ra}
        dtype = float_dtype(*jax.tree.leaves(given), gamma)
        arrays = {name: as_array(name, value) for name, value in given.items()}
        sizes = [len(arrays[name]) for name in by_state if arrays[name].ndim]
        n = [*sizes, *arrays["Os"].shape[-1:], 1][0]
        m = arrays["Ta"].shape[1] if arrays["Ta"].ndim == 2 else n
        k = len(arrays["Os"]) if arrays["Os"].ndim == 2 else n
        shapes = {"Ta": (n, m), "Os": (k, n), "observation_cov": (k, k), "Ra": (m, m)}
        self._store(arrays, shapes, n, dtype, gamma, horizon)
        self._check_readings(arrays["start_mean"])
        self.observes_start = bool(observes_start)

    @property
    def action_space(self) -> Box:
        return unbounded(self.Ra.shape[:1], self.gamma.dtype)

    def dynamics(self, state: Vector, action: Float[Array, " m"]) -> Vector:
        """The mean of the next state."""
        return dot(self.Ts, state) + dot(self.Ta, action)

    def sensor(self, state: Vector) -> Float[Array, " k"]:
        """The mean of a reading."""
        return dot(self.Os, state)

    def reward(self, state: Vector, action: Float[Array, " m"]) -> Float[Array, ""]:
        """What the action pays in this state."""
        return dot(state, dot(self.Rs, state)) + dot(action, dot(self.Ra, action))

    def fully_observed(self) -> LinearQuadratic:
        """The same problem for an agent that sees the state."""
        numbers = self.Ts, self.Ta, self.Rs, self.Ra, self.noise_cov, self.gamma, self.horizon
        return LinearQuadratic(*numbers, start_mean=self.start_mean, start_cov=self.start_cov)


class GaussianPOMDP(StateSpace):
    """`s' = dynamics(s, a) + w` is read as `o = sensor(s') + v`, for Gaussian `w` and `v`.

    A function may close over traced values. As a `jax.tree_util.Partial` or an equinox module its
    numbers are leaves of the model, and new ones compile nothing.

    Args:
        dynamics: From a state `[n]` and an action to the mean of the next state.
        sensor: From a state to the mean of its reading, `[k]`.
        noise_cov: The covariance of `w`. A number stands for that multiple of the identity.
        observation_cov: The covariance of `v`, which must be positive definite.
        start_mean: The mean of the first state, which gives `n`.
        start_cov: Its covariance.
        action_space: A `Box` or `Discrete`. By default there is one action, 0.
        reward: From a state and an action to a number. By default it is 0.
        gamma: The discount.
        horizon: The number of steps, or `None` for no end.
        observes_start: Whether the first state is read too, before any action.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> swing = lambda s, a: s + 0.1 * jnp.stack([s[1], -jnp.sin(s[0])])
        >>> height = lambda s: -jnp.cos(s[0])
        >>> pendulum = adm.models.GaussianPOMDP(swing, height, 1e-4, 0.01, start_mean=[1, 0])
        >>> pendulum.observation_space.shape
        (1,)
    """

    dynamics: Callable[[Vector, Any], Vector]
    sensor: Callable[[Vector], Float[Array, " k"]]
    reward: Callable[[Vector, Any], Float[Array, ""]] | None
    action_space: Space

    def __init__(
        self,
        dynamics: Callable[[Vector, Any], Any],
        sensor: Callable[[Vector], Any],
        noise_cov: Table,
        observation_cov: Table,
        *,
        start_mean: Table,
        start_cov: Table = 1.0,
        action_space: Space | None = None,
        reward: Callable[[Vector, Any], Any] | None = None,
        gamma: Any = 1.0,
        horizon: int | None = None,
        observes_start: bool = False,
    ) -> None:
        self.dynamics = as_function("dynamics", dynamics)
        self.sensor = as_function("sensor", sensor)
        self.reward = None if reward is None else as_function("reward", reward)
        self.action_space = space = Discrete(1) if action_space is None else action_space
        if not isinstance(space, Space):
            raise TypeError(f"action_space must be a Box or Discrete, not {space!r}.")
        given = {"start_mean": start_mean, "start_cov": start_cov, "noise_cov": noise_cov}
        given |= {"observation_cov": observation_cov}
        dtype = float_dtype(*jax.tree.leaves(given), gamma)
        arrays = {name: as_array(name, value) for name, value in given.items()}

        n = arrays["start_mean"].size
        state = jax.ShapeDtypeStruct((n,), dtype)
        action = jax.ShapeDtypeStruct(space.shape, dtype if isinstance(space, Box) else np.int32)
        moved, reading = _shape(self.dynamics, state, action), _shape(self.sensor, state)
        if (moved or (1,)) != (n,):
            raise ValueError(f"dynamics must return the shape of start_mean, {(n,)}, not {moved}.")
        if len(reading) > 1:
            raise ValueError(f"sensor must return a vector or a number, not shape {reading}.")
        if self.reward is not None and (paid := _shape(self.reward, state, action)):
            raise ValueError(f"reward must return one number, not shape {paid}.")
        self._store(arrays, {"observation_cov": 2 * (reading or (1,))}, n, dtype, gamma, horizon)
        self._check_readings(arrays["start_mean"])
        self.observes_start = bool(observes_start)


def _shape(function: Any, *arguments: Any) -> tuple[int, ...]:
    return jax.eval_shape(lambda *given: jnp.asarray(function(*given)), *arguments).shape


def _require_definite(cov: Any) -> None:
    scales = np.sqrt(abs(np.diag(cov)))
    if (abs(cov - cov.T) > 1e-4 * np.outer(scales, scales)).any():
        raise ValueError("observation_cov is a covariance, so it must be symmetric.")
    try:
        np.linalg.cholesky(symmetric(cov))
    except np.linalg.LinAlgError:
        raise ValueError(
            "observation_cov must be positive definite. Give an exact sensor a small variance."
        ) from None
