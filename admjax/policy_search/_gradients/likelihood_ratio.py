"""The likelihood-ratio gradient, with reward to go and a baseline (book, sections 11.3 to 11.5)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import dot
from ...core import Problem
from .._training.experience import (
    Episodes,
    Experience,
    Scalar,
    discounted_return,
    discounts,
    log_probs,
    sums_to_go,
)
from .._training.vectors import Vector, as_vector
from .estimate import GradientEstimate, Sample, Terms, mean_gradient


def likelihood_ratio(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
) -> GradientEstimate:
    """The mean of `G sum_t score_t`, where a score is the gradient of `log_prob` (section 11.3).

    Args:
        problem: Any problem.
        policy: An `Agent` with `log_prob`.
        key: The source of all randomness. The episodes are those of `rollout` with this key.
        episodes: How many episodes to run.
        steps: The cap on their length. Defaults to the problem's horizon.
        throw: Whether a step that goes wrong raises a `RuntimeError`. If not, the gradient is NaN.

    Example:
        >>> import jax, admjax as adm
        >>> regulator, ps = adm.problems.simple_regulator(), adm.policy_search
        >>> policy, key = ps.LinearGaussian(-0.5, 0.5), jax.random.key(0)
        >>> estimate = ps.likelihood_ratio(regulator, policy, key=key, episodes=1000)
        >>> bool(abs(estimate.gradient.sd + 6.96) < 4 * estimate.standard_error.sd)
        True
    """
    return _by_scores(problem, policy, key, episodes, steps, throw, terms=_whole_return_terms)


def reward_to_go(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
) -> GradientEstimate:
    """The mean of `sum_t l_t G_t`, with `l_t = gamma**t score_t` (book, section 11.4).

    `G_t` is the return from step `t` on, so no action is credited with earlier rewards.
    """
    return _by_scores(problem, policy, key, episodes, steps, throw, terms=_to_go_terms)


def baseline_subtraction(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
) -> GradientEstimate:
    """`reward_to_go`, less the baseline `sum(l**2 G) / sum(l**2)` of each parameter (section 11.5).

    The baseline comes from the same episodes, which leaves a bias of order `1 / episodes`.
    """
    return _by_scores(problem, policy, key, episodes, steps, throw, terms=baseline_terms)


def _on_fresh_episodes(
    policy: Any, episodes: Episodes, terms: Callable[[Any, Experience, Scalar], Terms]
) -> Sample:
    seen, score, status = episodes.run(policy)
    return terms(policy, seen, episodes.problem.gamma), score, status


_by_scores = functools.partial(mean_gradient, _on_fresh_episodes, needs_log_prob=True)


def summed_scores(policy: Any, seen: Experience, weights: Float[Array, "episode step"]) -> Terms:
    """`sum_t weights[t] score_t` for each episode. A step that was not taken must weigh 0."""
    theta, policy_of = as_vector(policy)

    def weighted(theta: Vector, episode: Experience, weights: Array) -> Scalar:
        return (weights * log_probs(policy_of(theta), episode)).sum()

    return jax.vmap(jax.grad(weighted), (None, 0, 0))(theta, seen, weights)


def _whole_return_terms(policy: Any, seen: Experience, gamma: Scalar) -> Terms:
    """Each episode's term of `likelihood_ratio`."""
    return summed_scores(policy, seen, seen.taken * discounted_return(seen, gamma)[:, None])


def _to_go_terms(policy: Any, seen: Experience, gamma: Scalar) -> Terms:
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
