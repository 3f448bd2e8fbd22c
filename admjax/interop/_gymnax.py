"""A gymnax environment as a problem. gymnax itself is never imported."""

import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype, floats_as_arrays, is_traced, to_device
from .._numerics.control import select
from ..core import Box, Discrete, Problem, Step
from ..core._errors import as_count
from ..core._interfaces import Space
from ..core._pytrees import like, stored_as
from ..models._checks import checked_fraction


def from_gymnax(
    env: Any, params: Any = None, *, gamma: ArrayLike = 1.0, horizon: int | None = None
) -> Problem:
    """A gymnax environment as a `Problem`, for `rollout`, `learn`, the planners and `ppo`.

    `save` keeps its numbers, and `load` takes the environment from `like=`.

    Args:
        env: The first result of `gymnax.make`.
        params: The second; by default `env.default_params`. Its numbers may be traced.
        gamma: The discount.
        horizon: The number of steps after which every episode ends. By default it is the
            environment's time limit, `params.max_steps_in_episode`.
    """
    if not all(hasattr(env, name) for name in ("step_env", "reset_env")):
        hint = " gymnax.make gives two things: unpack them." if isinstance(env, tuple) else ""
        raise TypeError(f"Expected a gymnax environment, not {type(env).__name__}.{hint}")
    # gymnax's wrappers replace `step`, and hand `step_env` on to the environment inside.
    if (inner := getattr(env.step_env, "__self__", env)) is not env:
        raise ValueError(
            f"A problem steps {type(inner).__name__} itself, and would miss what "
            f"{type(env).__name__} changes. Pass the environment without wrappers."
        )
    params = env.default_params if params is None else params
    limit = getattr(params, "max_steps_in_episode", None) if horizon is None else horizon
    # A horizon is static, so a traced limit has to end the episode from inside its steps.
    traced = horizon is None and is_traced(limit)
    if isinstance(limit, np.ndarray | jax.Array) and not is_traced(limit):
        limit = limit.item()
    return Gymnax(
        to_device(checked_fraction("gamma", gamma), float_dtype(gamma)),
        _space(env.action_space(params)),
        _space(env.observation_space(params)),
        floats_as_arrays(params),
        env.reset_env,
        MethodType(_step_until_limit if traced else _step_with_gradients, env),
        None if traced or limit in (None, math.inf) else as_count("horizon", limit),
    )


@stored_as("interop.GymnaxState")
class GymnaxState(NamedTuple):
    """gymnax gives the observation with the state, so the two are kept together."""

    inner: PyTree
    observation: Array
    terminated: Bool[Array, ""]


@stored_as("interop.Gymnax")
class Gymnax(Problem):
    """What `from_gymnax` returns."""

    gamma: Float[Array, ""]
    action_space: Space
    observation_space: Space
    params: PyTree
    # `save` leaves functions to `like`.
    reset_env: Callable[..., Any] = eqx.field(static=True)
    step_env: Callable[..., Any] = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)

    def reset(self, key: PRNGKeyArray) -> GymnaxState:
        observation, inner = self.reset_env(key, self.params)
        inner = jax.tree.map(jnp.asarray, inner)
        return GymnaxState(inner, self._member(observation), jnp.bool_(False))

    def step(self, key: PRNGKeyArray, state: GymnaxState, action: Any) -> Step:
        observation, inner, reward, ended, _ = self.step_env(key, state.inner, action, self.params)
        inner = jax.tree.map(lambda new, old: jnp.reshape(new, old.shape), inner, state.inner)
        moved = like(GymnaxState(inner, self._member(observation), jnp.reshape(ended, ())), state)
        then = select(state.terminated, state, moved)
        reward = jnp.where(state.terminated, 0, jnp.reshape(reward, ())).astype(self.gamma.dtype)
        return Step(then, reward, then.terminated)

    def observe(self, key: PRNGKeyArray, state: GymnaxState, action: Any = None) -> Array:
        return state.observation

    def is_terminal(self, state: GymnaxState) -> Bool[Array, ""]:
        return state.terminated

    def _member(self, observation: Any) -> Array:
        space = self.observation_space
        dtype = jnp.int32 if isinstance(space, Discrete) else space.low.dtype
        return jnp.asarray(observation, dtype).reshape(space.shape)


def _step_with_gradients(env: Any, *arguments: Any) -> Any:
    """Unless asked, gymnax stops gradients at each new state, which would bias `pathwise`."""
    if getattr(env, "supports_transition_gradients", False):
        env = env.with_transition_gradients()
    return env.step_env(*arguments)


def _step_until_limit(env: Any, key: PRNGKeyArray, state: Any, action: Any, params: Any) -> Any:
    observation, state, reward, ended, info = _step_with_gradients(env, key, state, action, params)
    return observation, state, reward, ended | (state.time >= params.max_steps_in_episode), info


def _space(space: Any) -> Space:
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    if hasattr(space, "low"):
        return Box(space.low, space.high, tuple(np.atleast_1d(space.shape).astype(int).tolist()))
    raise TypeError(f"Only Discrete and Box spaces can be used, not {type(space).__name__}.")
