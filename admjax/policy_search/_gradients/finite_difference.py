"""The gradient by finite differences (book, section 11.1)."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.arrays import unit_roundoff
from ...core import Problem
from ...core._errors import as_real
from .._training.experience import Scalar, score_of
from .._training.vectors import Vector, along_axes, as_vector, shared_returns
from .estimate import GradientEstimate, Sample, mean_gradient


def finite_difference(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
    delta: ArrayLike = 1e-2,
) -> GradientEstimate:
    """Central differences of `delta` along each parameter (book, section 11.1).

    Every policy meets the same random numbers. It takes `2 n + 1` sets of episodes for `n`
    parameters, and needs no `log_prob`. A parameter that is too large to move by `delta` moves by
    a thousand of its roundings.
    """
    delta = as_real("delta", delta, above=0)
    return mean_gradient(_terms, problem, policy, key, episodes, steps, throw, delta=delta)


def _terms(
    problem: Problem, policy: Any, key: PRNGKeyArray, episodes: int, steps: int, *, delta: Scalar
) -> Sample:
    """Central differences along each axis."""
    theta, policy_of = as_vector(policy)
    delta = resolved_delta(theta, delta)

    def moved(index: Array) -> Any:
        return policy_of(along_axes(theta, delta, index))

    indices = jnp.arange(2 * len(theta) + 1)
    returns, lengths, status = shared_returns(problem, moved, indices, key, episodes, steps)
    terms = (returns[1::2] - returns[2::2]).T / (2 * delta[None])
    return terms, score_of(returns[0], lengths[0]), status


def resolved_delta(theta: Vector, delta: Scalar) -> Vector:
    """`delta` for each parameter, or more for one so large that rounding would eat the move."""
    sizes = jnp.where(jnp.isfinite(theta), abs(lax.stop_gradient(theta)), 0)
    return jnp.maximum(delta, 1024 * unit_roundoff(theta.dtype) * sizes).astype(theta.dtype)
