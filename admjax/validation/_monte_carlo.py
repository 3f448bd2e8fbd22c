"""A policy's value from sampled episodes, with an interval (book, section 14.1)."""

import functools
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._numerics.arrays import frozen
from .._numerics.programs import jit
from ..core import Problem, Rollouts, rollout
from ..core._errors import as_real, raise_if, suggestion
from ..core._policies import Policy
from ..core._summary import summary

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
    estimate, binary = summarise(runs, level, beta=interval != "normal")
    if interval == "beta":
        raise_if(~binary, lambda: "A Beta interval needs every return to be 0 or 1.")
    return estimate


def as_confidence(confidence: ArrayLike) -> Float[Array, ""]:
    """A confidence level, which may be traced."""
    return as_real("confidence", confidence, above=0, most=0.999999)


@functools.partial(jit, static_argnames=("beta", "steered"))
def summarise(
    runs: Rollouts, confidence: Array, *, beta: bool = False, steered: bool = False
) -> tuple[Estimate, Bool[Array, ""]]:
    """The estimate, with a `beta` interval if that applies, and whether all returns are 0 or 1."""
    returns, dtype = frozen(runs.returns), runs.value.dtype
    tail = frozen(1 - confidence).astype(dtype) / 2
    error = runs.standard_error
    if len(returns) > 1:
        # The squares of a rare event's weights would underflow in float32.
        scale = jnp.maximum(abs(returns).max(), jnp.finfo(dtype).tiny)
        error = scale * (returns / scale).std(ddof=1) / len(returns) ** 0.5
    if steered:
        # Steered episodes may all agree, only because none happened to miss and count nothing.
        error = jnp.hypot(error, frozen(runs.value) / len(returns))
    margin = -jax.scipy.special.ndtri(tail) * error
    ends, binary = (
        runs.value + jnp.stack([-margin, margin]),
        ((returns == 0) | (returns == 1)).all(),
    )
    if beta:
        counts = (returns == 1).sum(dtype=jnp.int32), (returns != 1).sum(dtype=jnp.int32)
        # JAX has no inverse of the Beta distribution.
        quantiles = jax.pure_callback(
            _beta_interval,
            jax.ShapeDtypeStruct((2,), jnp.float32),
            *counts,
            tail.astype(jnp.float32),
            vmap_method="broadcast_all",
        )
        ends = jnp.where(binary, quantiles.astype(dtype), ends)
    return Estimate(runs.value, error, ends, runs.truncated.mean(dtype=dtype)), binary


def _beta_interval(*numbers: Any) -> np.ndarray:
    from scipy.special import betainccinv, betaincinv

    ones, zeros, tail = (np.asarray(number, float) for number in numbers)
    low = np.where(ones == 0, 0, betaincinv(1 + ones, 1 + zeros, tail))
    high = np.where(zeros == 0, 1, betainccinv(1 + ones, 1 + zeros, tail))
    return np.stack([low, high], -1).astype(np.float32)
