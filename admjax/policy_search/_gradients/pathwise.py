"""The pathwise gradient, by differentiating through the problem."""

from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from ..._numerics.random.threefry import Words
from ...core import Discrete, Problem
from ...core._iteration import Status
from ...core._simulation import first_failure
from .._training.experience import Episodes, Scalar, discounted_return, score_of
from .._training.vectors import Vector, as_vector
from .estimate import GradientEstimate, Sample, mean_gradient


def pathwise(
    problem: Problem,
    policy: Any,
    *,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    throw: bool = True,
) -> GradientEstimate:
    """The derivative of the return through `step`, with the noise held fixed.

    It needs a `Box` of actions, and no `log_prob`. It is unbiased only where the return is
    continuous in the parameters: it does not see that an episode could end sooner or later.
    """
    return mean_gradient(_terms, problem, policy, key, episodes, steps, throw)


def _terms(policy: Any, episodes: Episodes) -> Sample:
    if isinstance(episodes.problem.action_space, Discrete):
        raise ValueError(
            "A discrete action has no derivative, so the pathwise gradient would be 0. "
            "Use baseline_subtraction."
        )
    theta, policy_of = as_vector(policy)

    def earned(theta: Vector, stream: Words) -> tuple[Scalar, tuple[Array, Status]]:
        seen, status = episodes.run_one(policy_of(theta), stream)
        return discounted_return(seen, episodes.problem.gamma), (seen.taken.sum(), status)

    slopes = jax.vmap(jax.value_and_grad(earned, has_aux=True), (None, 0))
    (returns, (lengths, statuses)), terms = slopes(theta, episodes.streams())
    return terms, score_of(returns, lengths), first_failure(statuses)
