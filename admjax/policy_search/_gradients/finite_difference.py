"""The gradient by finite differences along the axes, or by regression (book, 11.1 and 11.2)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.arrays import dot, unit_roundoff
from ..._numerics.linear import pseudo_inverse
from ..._numerics.random.threefry import key_words, to_key
from ...core import Problem
from ...core._errors import as_count, as_real
from .._training.experience import Episodes, Scalar, score_of
from .._training.vectors import Vector, along_axes, as_vector, shared_returns
from .estimate import GradientEstimate, Sample, mean_gradient

# Least squares takes time in the cube of the number of parameters.
_MOST_REGRESSED = 2000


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
    return mean_gradient(_central_terms, problem, policy, key, episodes, steps, throw, delta=delta)


def _central_terms(policy: Any, episodes: Episodes, delta: Scalar) -> Sample:
    theta, policy_of = as_vector(policy)
    delta = _resolved_delta(theta, delta)

    def moved(index: Array) -> Any:
        return policy_of(along_axes(theta, delta, index))

    indices = jnp.arange(2 * len(theta) + 1)
    returns, lengths, status = shared_returns(episodes, moved, indices)
    terms = (returns[1::2] - returns[2::2]).T / (2 * delta[None])
    return terms, score_of(returns[0], lengths[0]), status


def regression_gradient(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
    delta: ArrayLike = 1e-2,
    samples: int | None = None,
) -> GradientEstimate:
    """A least-squares fit to the change in return over random moves (book, section 11.2).

    There are `samples` moves of length `delta`, by default twice as many as parameters. Every
    policy meets the same random numbers. It takes at most 2000 parameters, and needs no `log_prob`.
    """
    samples = None if samples is None else as_count("samples", samples)
    settings = {"delta": as_real("delta", delta, above=0), "samples": samples}
    return mean_gradient(
        _regression_terms, problem, policy, key, episodes, steps, throw, **settings
    )


def _regression_terms(
    policy: Any, episodes: Episodes, delta: Scalar, samples: int | None
) -> Sample:
    """Least squares over moves to random points of a sphere."""
    theta, policy_of = as_vector(policy)
    samples = samples or 2 * len(theta)
    if len(theta) > _MOST_REGRESSED or samples < len(theta):
        raise ValueError(
            f"Regression takes at most {_MOST_REGRESSED} parameters and at least as many samples, "
            f"but there are {len(theta)} parameters and {samples} samples."
        )
    moves = jax.random.normal(to_key(key_words(episodes.key)), (samples, len(theta)), theta.dtype)
    directions = moves / jnp.linalg.norm(moves, axis=1, keepdims=True)
    delta = _resolved_delta(theta, delta)[None]
    moves = delta * directions
    candidates = jnp.concatenate([theta[None], theta[None] + moves])
    returns, lengths, status = shared_returns(episodes, policy_of, candidates)
    inverse = pseudo_inverse(directions, samples * float(jnp.finfo(theta.dtype).eps))
    terms = dot(inverse, returns[1:] - returns[:1]).T / delta
    return terms, score_of(returns[0], lengths[0]), status


def _resolved_delta(theta: Vector, delta: Scalar) -> Vector:
    """`delta` for each parameter, or more for one so large that rounding would eat the move."""
    sizes = jnp.where(jnp.isfinite(theta), abs(lax.stop_gradient(theta)), 0)
    return jnp.maximum(delta, 1024 * unit_roundoff(theta.dtype) * sizes).astype(theta.dtype)
