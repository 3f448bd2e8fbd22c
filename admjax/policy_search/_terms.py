"""Each episode's own estimate of the gradient. An estimator gives their mean."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics.arrays import dot, unit_roundoff
from .._numerics.linear import pseudo_inverse
from .._numerics.random.threefry import Words, key_words, to_key
from ..core import Discrete, Problem
from ..core._iteration import Status
from ..core._simulation import first_failure
from ._training.experience import (
    Experience,
    Scalar,
    Score,
    discounted_return,
    discounts,
    episode_streams,
    one_episode,
    score_of,
    sums_to_go,
    whole_episodes,
)
from ._training.surrogate import log_probs
from ._training.vectors import Vector, along_axes, as_vector, shared_returns

Terms = Float[Array, "episode parameter"]
Outcome = tuple[Terms, Score, Status]

# Least squares takes time in the cube of the number of parameters.
_MOST_REGRESSED = 2000


def by_differences(
    problem: Problem, policy: Any, key: PRNGKeyArray, episodes: int, steps: int, *, delta: Scalar
) -> Outcome:
    """Central differences along each axis."""
    theta, policy_of = as_vector(policy)
    delta = _resolved(theta, delta)

    def moved(index: Array) -> Any:
        return policy_of(along_axes(theta, delta, index))

    indices = jnp.arange(2 * len(theta) + 1)
    returns, lengths, status = shared_returns(problem, moved, indices, key, episodes, steps)
    terms = (returns[1::2] - returns[2::2]).T / (2 * delta[None])
    return terms, score_of(returns[0], lengths[0]), status


def by_regression(
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    steps: int,
    *,
    delta: Scalar,
    samples: int | None,
) -> Outcome:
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
    delta = _resolved(theta, delta)[None]
    moves = delta * directions
    candidates = jnp.concatenate([theta[None], theta[None] + moves])
    returns, lengths, status = shared_returns(problem, policy_of, candidates, key, episodes, steps)
    inverse = pseudo_inverse(directions, samples * float(jnp.finfo(theta.dtype).eps))
    terms = dot(inverse, returns[1:] - returns[:1]).T / delta
    return terms, score_of(returns[0], lengths[0]), status


def _resolved(theta: Vector, delta: Scalar) -> Vector:
    """`delta` for each parameter, or more for one so large that rounding would eat the move."""
    sizes = jnp.where(jnp.isfinite(theta), abs(lax.stop_gradient(theta)), 0)
    return jnp.maximum(delta, 1024 * unit_roundoff(theta.dtype) * sizes).astype(theta.dtype)


def by_paths(
    problem: Problem, policy: Any, key: PRNGKeyArray, episodes: int, steps: int
) -> Outcome:
    """The derivative of each return."""
    if isinstance(problem.action_space, Discrete):
        raise ValueError(
            "A discrete action has no derivative, so the pathwise gradient would be 0. "
            "Use baseline_subtraction."
        )
    theta, policy_of = as_vector(policy)

    def earned(theta: Vector, stream: Words) -> tuple[Scalar, tuple[Array, Status]]:
        seen, status = one_episode(problem, policy_of(theta), stream, steps)
        return discounted_return(seen, problem.gamma), (seen.taken.sum(), status)

    streams = episode_streams(key, episodes)
    slopes = jax.vmap(jax.value_and_grad(earned, has_aux=True), (None, 0))
    (returns, (lengths, statuses)), terms = slopes(theta, streams)
    return terms, score_of(returns, lengths), first_failure(statuses)


def by_scores(
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    steps: int,
    *,
    terms: Callable[[Any, Experience, Scalar], Terms],
) -> Outcome:
    """One of the likelihood-ratio estimates below, on fresh episodes."""
    seen, score, status = whole_episodes(problem, policy, key, episodes, steps)
    return terms(policy, seen, problem.gamma), score, status


def summed_scores(policy: Any, seen: Experience, weights: Float[Array, "episode step"]) -> Terms:
    """`sum_t weights[t] score_t` for each episode. A step that was not taken must weigh 0."""
    theta, policy_of = as_vector(policy)

    def weighted(theta: Vector, episode: Experience, weights: Array) -> Scalar:
        return (weights * log_probs(policy_of(theta), episode)).sum()

    return jax.vmap(jax.grad(weighted), (None, 0, 0))(theta, seen, weights)


def whole_return_terms(policy: Any, seen: Experience, gamma: Scalar) -> Terms:
    """Each episode's term of `likelihood_ratio`."""
    return summed_scores(policy, seen, seen.taken * discounted_return(seen, gamma)[:, None])


def to_go_terms(policy: Any, seen: Experience, gamma: Scalar) -> Terms:
    """Each episode's term of `reward_to_go`."""
    to_go = sums_to_go(seen.reward, seen.ended, gamma)
    return summed_scores(policy, seen, discounts(seen, gamma) * to_go)


def baseline_terms(policy: Any, seen: Experience, gamma: Scalar) -> Terms:
    """Each episode's term of `baseline_subtraction`."""
    theta, policy_of = as_vector(policy)

    def score(step: Experience) -> Vector:
        at = step.observation, step.action, step.available
        return jax.grad(lambda theta: policy_of(theta).log_prob(*at))(theta)

    # One step at a time, as the scores of all steps at once need not fit in memory.
    def add(sums: tuple[Array, ...], step: Any) -> tuple[tuple[Array, ...], None]:
        now, discount, to_go = step
        l = jnp.where(now.taken[:, None], discount[:, None] * jax.vmap(score)(now), 0)
        parts = l * to_go[:, None], l, dot(to_go, l**2), (l**2).sum(0)
        return tuple(a + b.astype(a.dtype) for a, b in zip(sums, parts, strict=True)), None

    steps = seen, discounts(seen, gamma), sums_to_go(seen.reward, seen.ended, gamma)
    each, shared = jnp.zeros((len(seen.reward), len(theta)), theta.dtype), jnp.zeros_like(theta)
    by_step = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)
    credited, scores, weighted, weight = lax.scan(add, (each, each, shared, shared), by_step)[0]
    return credited - scores * (weighted / jnp.where(weight > 0, weight, 1))[None]
