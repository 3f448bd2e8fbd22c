"""A policy's value from sampled episodes, with an interval (book, section 14.1)."""

import functools
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._numerics.arrays import frozen, is_traced, to_device
from .._numerics.members import in_any_member
from .._numerics.programs import filter_jit, jit
from .._numerics.summation import accurate_sum
from ..core import FiniteProblem, Problem, Rollouts, rollout
from ..core._errors import as_real, raise_if, suggestion
from ..core._policies import Policy
from ..core._summary import summary
from ..mdps._horizon import final_values
from ..mdps._kernels import by_chunks
from ..models._entries import outcome_shape, outcome_tables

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
    more episode could change: a finite problem's largest reward over `episodes`. For another
    problem the return itself stands for that reward, or 1 if it is 0.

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
    # Returns that all agree show no spread, yet the next could differ by a whole reward.
    alike = (runs.returns == runs.returns[0]).all()
    unseen = _unseen(frozen(problem), alike, runs.returns[0]) if is_traced(alike) or alike else 0
    options = {"beta": interval != "normal", "any_scale": interval == "beta"}
    estimate, binary = summarise(runs, level, to_device(unseen, runs.value.dtype), **options)
    if interval == "beta":
        raise_if(~binary, lambda: "A Beta interval needs every return to be 0 or 1.")
    return estimate


def as_confidence(confidence: ArrayLike) -> Float[Array, ""]:
    """A confidence level, which may be traced."""
    return as_real("confidence", confidence, above=0, most=0.999999)


@filter_jit
def _unseen(problem: Problem, alike: Bool[Array, ""], seen: Float[Array, ""]) -> Float[Array, ""]:
    """The size of a reward that episodes may have missed, if they are `alike`; otherwise 0."""
    seen = abs(frozen(seen))
    if not isinstance(problem, FiniteProblem):
        return alike * jnp.where(seen > 0, seen, 1)

    def largest(states: Array) -> Array:
        probs, _, rewards = outcome_tables(problem, states)
        return jnp.where((probs > 0) & jnp.isfinite(rewards), abs(rewards), 0).max((1, 2))

    def search() -> Array:
        outcomes = problem.n_actions * outcome_shape(problem).shape[0]
        paid = by_chunks(largest, problem.n_states, outcomes).max()
        final = abs(final_values(problem)).max() if problem.horizon else 0
        return jnp.maximum(paid, final).astype(seen.dtype)

    return alike * jax.lax.cond(in_any_member(alike), search, lambda: jnp.zeros((), seen.dtype))


@jit
def widened(estimate: Estimate, error: Float[Array, ""], confidence: Array) -> Estimate:
    """The estimate with a standard error of at least `error`, and a normal interval."""
    error = jnp.maximum(estimate.standard_error, frozen(error).astype(estimate.value.dtype))
    margin = -jax.scipy.special.ndtri(frozen(1 - confidence).astype(error.dtype) / 2) * error
    ends = estimate.value + jnp.stack([-margin, margin])
    return Estimate(estimate.value, error, ends, estimate.truncated)


@functools.partial(jit, static_argnames=("beta", "any_scale", "steered"))
def summarise(
    runs: Rollouts,
    confidence: Array,
    unseen: Any = 0,
    *,
    beta: bool = False,
    any_scale: bool = False,
    steered: bool = False,
) -> tuple[Estimate, Bool[Array, ""]]:
    """The estimate, with a `beta` interval if that applies, and whether all returns are 0 or 1.

    Where an `unseen` return would not be 1, that interval applies only with `any_scale`.
    """
    returns, dtype = frozen(runs.returns), runs.value.dtype
    tail = frozen(1 - confidence).astype(dtype) / 2
    error = runs.standard_error
    if len(returns) > 1:
        # The squares of a rare event's weights would underflow in float32.
        scale = jnp.maximum(abs(returns).max(), jnp.finfo(dtype).tiny)
        squares = accurate_sum(jnp.square(returns / scale - frozen(runs.value) / scale))
        error = scale * jnp.sqrt(squares / (len(returns) - 1.0) / len(returns))
    if steered:
        # Steered episodes may all agree, only because none happened to miss and count nothing.
        error = jnp.hypot(error, frozen(runs.value) / len(returns))
    margin = -jax.scipy.special.ndtri(tail) * error
    # An event of chance p is missed by all the episodes with probability exp(-p episodes).
    margin = jnp.maximum(margin, -jnp.log(tail) * unseen / len(returns))
    error = jnp.maximum(error, unseen / len(returns))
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
        ends = jnp.where(
            binary & (any_scale | (unseen == 0) | (unseen == 1)), quantiles.astype(dtype), ends
        )
    return Estimate(runs.value, error, ends, runs.truncated.mean(dtype=dtype)), binary


def _beta_interval(*numbers: Any) -> np.ndarray:
    from scipy.special import betainccinv, betaincinv

    ones, zeros, tail = (np.asarray(number, float) for number in numbers)
    low = np.where(ones == 0, 0, betaincinv(1 + ones, 1 + zeros, tail))
    high = np.where(zeros == 0, 1, betainccinv(1 + ones, 1 + zeros, tail))
    return np.stack([low, high], -1).astype(np.float32)
