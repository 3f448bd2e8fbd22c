"""The gradient by regression (book, section 11.2)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.arrays import dot
from ..._numerics.linear import pseudo_inverse
from ..._numerics.random.threefry import key_words, to_key
from ...core import Problem
from ...core._errors import as_count, as_real
from .._training.experience import Scalar, score_of
from .._training.vectors import as_vector, shared_returns
from .estimate import GradientEstimate, Sample, mean_gradient
from .finite_difference import resolved_delta

# Least squares takes time in the cube of the number of parameters.
_MOST_REGRESSED = 2000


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
    return mean_gradient(_terms, problem, policy, key, episodes, steps, throw, **settings)


def _terms(
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    steps: int,
    *,
    delta: Scalar,
    samples: int | None,
) -> Sample:
    """Least squares over moves to random points of a sphere."""
    theta, policy_of = as_vector(policy)
    samples = samples or 2 * len(theta)
    if len(theta) > _MOST_REGRESSED or samples < len(theta):
        raise ValueError(
            f"Regression takes at most {_MOST_REGRESSED} parameters and at least as many samples, "
            f"but there are {len(theta)} parameters and {samples} samples."
        )
    moves = jax.random.normal(to_key(key_words(key)), (samples, len(theta)), theta.dtype)
    directions = moves / jnp.linalg.norm(moves, axis=1, keepdims=True)
    delta = resolved_delta(theta, delta)[None]
    moves = delta * directions
    candidates = jnp.concatenate([theta[None], theta[None] + moves])
    returns, lengths, status = shared_returns(problem, policy_of, candidates, key, episodes, steps)
    inverse = pseudo_inverse(directions, samples * float(jnp.finfo(theta.dtype).eps))
    terms = dot(inverse, returns[1:] - returns[:1]).T / delta
    return terms, score_of(returns[0], lengths[0]), status
