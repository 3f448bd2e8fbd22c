"""What the estimators share: each gives a term for every episode, and their mean is taken."""

from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._numerics.xla.programs import filter_jit
from ...core import Problem
from ...core._errors import as_count, raise_if
from ...core._iteration import Status
from ...core._pytrees import summary
from ...core._simulation import failure_describer, step_cap
from .._training.experience import Episodes, Scalar, Score
from .._training.training import trainable
from .._training.vectors import as_parameters, as_vector

Terms = Float[Array, "episode parameter"]
Sample = tuple[Terms, Score, Status]


class GradientEstimate(eqx.Module):
    """An estimate of the gradient of a policy's value.

    Attributes:
        gradient: In the structure of the policy, with `None` for what is not a parameter.
        standard_error: Of each part of `gradient`, from its spread over the episodes.
        value: The mean return of the episodes.
    """

    gradient: PyTree
    standard_error: PyTree
    value: Scalar
    _score: Score | None = eqx.field(default=None, repr=False)
    _status: Status | None = eqx.field(default=None, repr=False)

    __repr__ = summary


class Estimator(Protocol):
    """The signature that every estimator has. Write your own to it."""

    def __call__(
        self, problem: Problem, policy: Any, *, key: PRNGKeyArray, episodes: int, steps: int | None
    ) -> GradientEstimate: ...


def mean_gradient(
    function: Callable[..., Sample],
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    steps: int | None,
    throw: bool,
    needs_log_prob: bool = False,
    **settings: Any,
) -> GradientEstimate:
    """The mean of the terms from `function(policy, Episodes(...), **settings)`."""
    fresh = Episodes(problem, key, as_count("episodes", episodes), step_cap(problem, steps))
    policy = trainable(policy, needs_log_prob=needs_log_prob)
    estimate, failed = _compiled(function, settings, policy, fresh)
    if throw:
        describe = failure_describer(problem)
        unsound = "The gradient is not finite, though every reward is."
        raise_if(failed, lambda it: describe(it) if it.failed else unsound, estimate._status)
    return estimate


@filter_jit
def _compiled(
    function: Callable[..., Sample], settings: dict[str, Any], policy: Any, episodes: Episodes
) -> tuple[GradientEstimate, Array]:
    terms, score, status = function(policy, episodes, **settings)
    terms = jnp.where(status.running, terms, jnp.nan).astype(as_vector(policy)[0].dtype)
    gradient, count = terms.mean(0), len(terms)
    spread = lax.stop_gradient(terms).std(0, ddof=1) if count > 1 else jnp.inf + 0 * gradient
    parts = as_parameters(policy, gradient), as_parameters(policy, spread / count**0.5)
    return GradientEstimate(*parts, score.value, score, status), ~jnp.isfinite(gradient).all()
