"""Estimates of the gradient of a policy's value (book, chapter 11). All have one signature."""

from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from .._numerics.xla.programs import filter_jit
from ..core import Problem
from ..core._errors import as_count, as_real, raise_if
from ..core._iteration import Status
from ..core._pytrees import summary
from ..core._simulation import failure_describer, step_cap
from . import _terms
from ._training.experience import Scalar, Score
from ._training.training import trainable
from ._training.vectors import as_parameters, as_vector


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
    return _estimate(
        _terms.by_differences, problem, policy, key, episodes, steps, throw, delta=delta
    )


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
    return _estimate(_terms.by_regression, problem, policy, key, episodes, steps, throw, **settings)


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
    terms = _terms.whole_return_terms
    return _estimate(_terms.by_scores, problem, policy, key, episodes, steps, throw, terms=terms)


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
    terms = _terms.to_go_terms
    return _estimate(_terms.by_scores, problem, policy, key, episodes, steps, throw, terms=terms)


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
    terms = _terms.baseline_terms
    return _estimate(_terms.by_scores, problem, policy, key, episodes, steps, throw, terms=terms)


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
    return _estimate(_terms.by_paths, problem, policy, key, episodes, steps, throw)


def _estimate(
    function: Callable[..., _terms.Outcome],
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    steps: int | None,
    throw: bool,
    **settings: Any,
) -> GradientEstimate:
    sizes = as_count("episodes", episodes), step_cap(problem, steps)
    policy = trainable(policy, needs_log_prob=function is _terms.by_scores)
    estimate, failed = _compiled(function, settings, problem, policy, key, *sizes)
    if throw:
        describe = failure_describer(problem)
        unsound = "The gradient is not finite, though every reward is."
        raise_if(failed, lambda it: describe(it) if it.failed else unsound, estimate._status)
    return estimate


@filter_jit
def _compiled(
    function: Callable[..., _terms.Outcome],
    settings: dict[str, Any],
    problem: Problem,
    policy: Any,
    *sampling: Any,
) -> tuple[GradientEstimate, Array]:
    terms, score, status = function(problem, policy, *sampling, **settings)
    terms = jnp.where(status.running, terms, jnp.nan).astype(as_vector(policy)[0].dtype)
    gradient, count = terms.mean(0), len(terms)
    spread = lax.stop_gradient(terms).std(0, ddof=1) if count > 1 else jnp.inf + 0 * gradient
    parts = as_parameters(policy, gradient), as_parameters(policy, spread / count**0.5)
    return GradientEstimate(*parts, score.value, score, status), ~jnp.isfinite(gradient).all()
