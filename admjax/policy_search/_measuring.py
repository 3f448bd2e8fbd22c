"""Measuring policies against each other, and estimators against the truth."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._numerics.arrays import floats_as_arrays
from .._numerics.control import in_blocks
from .._numerics.random.threefry import key_words, to_key
from .._numerics.xla.programs import filter_jit, jit
from ..core import Problem, rollout
from ..core._errors import as_count
from ..core._interfaces import Policy
from ..core._pytrees import summary
from ..core._simulation import step_cap
from ._ascent.exact import exact_gradient
from ._gradients.estimate import Estimator
from ._training.experience import Episodes, Scalar
from ._training.training import trainable
from ._training.vectors import Vector, as_parameters, as_vector


class PairedValues(eqx.Module):
    """Several policies' values, from the same random numbers.

    Attributes:
        returns: The discounted return of each episode.
        value: Each policy's mean return.
        standard_error: The standard error of `value`.
        difference: `value[i] - value[j]`.
        difference_error: Its standard error. Shared noise makes it smaller than independent
            episodes would, if the policies are alike.
    """

    returns: Float[Array, "policy episode"]
    value: Float[Array, " policy"]
    standard_error: Float[Array, " policy"]
    difference: Float[Array, "policy policy"]
    difference_error: Float[Array, "policy policy"]

    __repr__ = summary


class Accuracy(eqx.Module):
    """How an estimator's results fall around the exact gradient.

    The first four fields have the structure of the policy.

    Attributes:
        exact: The exact gradient.
        bias: The mean estimate, less `exact`.
        standard_error: The standard error of `bias`.
        variance: The variance of one estimate.
        absolute_error: The mean L1 distance of an estimate from `exact`.
        squared_error: The mean squared Euclidean distance.
    """

    exact: PyTree
    bias: PyTree
    standard_error: PyTree
    variance: PyTree
    absolute_error: Scalar
    squared_error: Scalar

    __repr__ = summary


def monte_carlo_evaluation(
    problem: Problem,
    policies: Sequence[Policy],
    *,
    key: PRNGKeyArray,
    episodes: int = 1000,
    steps: int | None = None,
) -> PairedValues:
    """Estimate the values of a list of policies on common random numbers (book, section 10.1).

    The policies and the keywords are as for `rollout`, which serves for a single policy.
    """
    if not isinstance(policies, list | tuple) or not policies:
        raise TypeError("policies must be a list of policies. For just one, use admjax.rollout.")
    episodes = as_count("episodes", episodes, least=2)
    runs = [rollout(problem, it, key=key, episodes=episodes, steps=steps) for it in policies]
    return _paired([run.returns for run in runs])


def bias_and_variance(
    problem: Problem,
    policy: Any,
    *,
    estimator: Estimator,
    key: PRNGKeyArray,
    episodes: int = 100,
    steps: int | None = None,
    runs: int = 1000,
    exact: PyTree = None,
) -> Accuracy:
    """Run an estimator `runs` times, and compare its results with the exact gradient.

    Args:
        estimator: Any function with the signature of `likelihood_ratio`. It is given `episodes`
            and `steps`, so the bias includes that of cutting episodes short.
        exact: The true gradient, in the structure of the policy or as one vector. By default it
            comes from `exact_gradient`.

    Example:
        >>> import jax, admjax as adm
        >>> regulator, ps = adm.problems.simple_regulator(), adm.policy_search
        >>> policy, key = ps.LinearGaussian(-0.5, 0.5), jax.random.key(0)
        >>> found = ps.bias_and_variance(regulator, policy, estimator=ps.pathwise, key=key)
        >>> bool(abs(found.bias.gain) < 4 * found.standard_error.gain)
        True
    """
    fresh = Episodes(problem, key, as_count("episodes", episodes), step_cap(problem, steps))
    runs = as_count("runs", runs, least=2)
    policy = trainable(policy, needs_log_prob=False)
    exact = exact_gradient(problem, policy) if exact is None else floats_as_arrays(exact)
    return _accuracy(estimator, policy, fresh, exact, runs)


@jit
def _paired(rows: list[Float[Array, " episode"]]) -> PairedValues:
    returns = jnp.stack(rows)
    value, fixed = returns.mean(1), jax.lax.stop_gradient(returns)

    def error(samples: Array) -> Array:
        return samples.std(1, ddof=1) / samples.shape[1] ** 0.5

    paired = jax.lax.map(lambda row: error(row[None] - fixed), fixed)
    return PairedValues(returns, value, error(fixed), value[:, None] - value[None], paired)


@filter_jit
def _accuracy(
    estimator: Estimator, policy: Any, episodes: Episodes, exact: PyTree, runs: int
) -> Accuracy:
    problem, count, steps = episodes.problem, episodes.count, episodes.steps
    theta, truth = as_vector(policy)[0], ravel_pytree(exact)[0]
    if truth.shape != theta.shape:
        raise ValueError(f"exact has {len(truth)} numbers, but the policy has {len(theta)}.")

    def error(key: PRNGKeyArray) -> Vector:
        estimate = estimator(problem, policy, key=key, episodes=count, steps=steps)
        return ravel_pytree(estimate.gradient)[0] - truth

    keys = jax.random.split(to_key(key_words(episodes.key)), runs)
    errors = in_blocks(error, 2 * count * (steps + len(theta)), keys)
    variance = errors.var(0, ddof=1)
    parts = truth, errors.mean(0), jnp.sqrt(variance / runs), variance
    return Accuracy(
        *(as_parameters(policy, part) for part in parts),
        absolute_error=abs(errors).sum(1).mean(),
        squared_error=(errors**2).sum(1).mean(),
    )
