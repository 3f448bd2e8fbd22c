"""A policy's value from sampled episodes, with an interval (book, section 14.1)."""

import dataclasses
import functools
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._numerics.arrays import stop_gradients
from .._numerics.xla.callbacks import ask_host
from .._numerics.xla.programs import jit
from ..core import Problem, Rollouts, rollout
from ..core._errors import as_real, raise_if, suggestion
from ..core._interfaces import Policy
from ..core._pytrees import summary

_INTERVALS = "auto", "normal", "beta"


class Estimate(eqx.Module):
    """An expected return, and how well it is known.

    Attributes:
        value: The estimate.
        standard_error: Its standard error; 0 if it is exact.
        interval: The two ends of an interval for the true value.
        truncated: The share of episodes that `steps` cut short. What they would have gone on to
            count is left out of `value` and `interval`.
    """

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    interval: Float[Array, "2"]
    truncated: Float[Array, ""]

    __repr__ = summary

    @property
    def relative_error(self) -> Float[Array, ""]:
        """`standard_error / |value|`; infinite if the value is 0, as when no episode failed."""
        return jnp.where(self.value == 0, jnp.inf, self.standard_error / abs(self.value))


def monte_carlo(
    problem: Problem,
    policy: Policy,
    *,
    key: PRNGKeyArray,
    episodes: int = 1000,
    steps: int | None = None,
    confidence: ArrayLike = 0.95,
    interval: Literal["auto", "normal", "beta"] = "auto",
    progress: bool = False,
) -> Estimate:
    """The mean return of `rollout`, with an interval (book, section 14.1).

    If every return is the same, an event may have gone unseen. The standard error is then what one
    more episode could change, as in `rollout`.

    Args:
        problem: Any problem; `with_metric` makes one that counts failures.
        policy, key, episodes, steps, progress: As for `rollout`.
        confidence: The share of such intervals that should hold the true value.
        interval: `"normal"` is the mean plus or minus so many standard errors. `"beta"` is for
            returns of 0 or 1: the middle of `Beta(1 + ones, 1 + zeros)`, extended to 0 or 1 if
            all agree. `"auto"` takes that where it applies, as it holds up for rare events.

    Example:
        >>> import jax, admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> flat = adm.validation.with_metric(drone, final=lambda state: state == 1, horizon=2)
        >>> never = adm.validation.monte_carlo(flat, [1, 1], key=jax.random.key(0), episodes=99)
        >>> [round(float(end), 3) for end in never.interval]
        [0.0, 0.036]
    """
    if interval not in _INTERVALS:
        raise ValueError(
            f"There is no interval {interval!r}. {suggestion(str(interval), _INTERVALS)}"
        )
    level = as_confidence(confidence)
    runs = rollout(problem, policy, key=key, steps=steps, episodes=episodes, progress=progress)
    estimate, binary = summarise(runs, level, interval)
    if interval == "beta":
        raise_if(~binary, lambda: "A Beta interval needs every return to be 0 or 1.")
    return estimate


def as_confidence(confidence: ArrayLike) -> Float[Array, ""]:
    """A confidence level, which may be traced."""
    return as_real("confidence", confidence, above=0, most=0.999999)


@jit
def with_error(estimate: Estimate, error: Float[Array, ""], confidence: Array) -> Estimate:
    """The estimate with another standard error, and its normal interval."""
    error = stop_gradients(error).astype(estimate.value.dtype)
    tail = stop_gradients(1 - confidence).astype(error.dtype) / 2
    margin = -jax.scipy.special.ndtri(tail) * error
    ends = estimate.value + jnp.stack([-margin, margin])
    return Estimate(estimate.value, error, ends, estimate.truncated)


def summarise(runs: Rollouts, confidence: Array, interval: str) -> tuple[Estimate, Bool[Array, ""]]:
    """The estimate with this kind of interval, and whether all returns are 0 or 1."""
    estimate, binary, beta = _with_normal_interval(runs, confidence, interval)
    if beta is None:
        return estimate, binary
    # JAX has no inverse of the Beta distribution, so an exported program gives NaN.
    applies, *numbers = beta
    unknown = np.full(2, np.nan, estimate.value.dtype)
    ends = ask_host(_beta_interval, unknown, *numbers, optional=True, vectorized=True)
    return dataclasses.replace(
        estimate, interval=jnp.where(applies, ends, estimate.interval)
    ), binary


@functools.partial(jit, static_argnums=2)
def _with_normal_interval(runs: Rollouts, confidence: Array, interval: str) -> tuple[Any, ...]:
    """Last comes whether a Beta interval applies, with its two counts and its tail."""
    returns, error, dtype = stop_gradients(runs.returns), runs.standard_error, runs.value.dtype
    tail = stop_gradients(1 - confidence).astype(dtype) / 2
    binary = ((returns == 0) | (returns == 1)).all()
    alike = (returns == returns[0]).all() & (len(returns) > 1)
    if interval != "normal":
        # With no scale to go by, returns of 0 count failures.
        error = jnp.where(alike & binary & jnp.isinf(error), 1 / len(returns), error)
    # An event of chance p is missed by all the episodes with probability exp(-p episodes).
    margin = jnp.where(alike, -jnp.log(tail), -jax.scipy.special.ndtri(tail)) * error
    ends, beta = runs.value + jnp.stack([-margin, margin]), None
    if interval != "normal":
        # The return that went unseen may be known to be no 0 or 1.
        unseen = alike * error * len(returns)
        counts_events = (unseen == 0) | jnp.isclose(unseen, 1) | (len(returns) == 1)
        counts = (returns == 1).sum(dtype=jnp.int32), (returns != 1).sum(dtype=jnp.int32)
        beta = binary & (counts_events | (interval == "beta")), *counts, tail
    return Estimate(runs.value, error, ends, runs.truncated.mean(dtype=dtype)), binary, beta


def _beta_interval(*numbers: Any) -> np.ndarray:
    from scipy.special import betainccinv, betaincinv

    ones, zeros, tail = (np.asarray(number, float) for number in numbers)
    low = np.where(ones == 0, 0, betaincinv(1 + ones, 1 + zeros, tail))
    high = np.where(zeros == 0, 1, betainccinv(1 + ones, 1 + zeros, tail))
    return np.stack([low, high], -1)
