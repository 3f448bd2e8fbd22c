"""The natural gradient: steps measured by how much they change the policy (book, section 12.3)."""

from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.arrays import dot
from ...core import Problem
from ...core._errors import as_count, as_real
from .._gradients.likelihood_ratio import baseline_terms, summed_scores
from .._training.experience import Scalar
from .._training.results import Options, Training
from .._training.training import Episodic, Outcome, State, episode_sizes, train
from .._training.vectors import Vector, as_vector


def natural_gradient(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 50,
    episodes: int = 64,
    steps: int | None = None,
    epsilon: ArrayLike = 0.2,
    damping: ArrayLike = 1e-2,
    cg_iterations: int = 20,
    **options: Unpack[Options],
) -> Training:
    """Step by `u sqrt(2 epsilon / g.u)`, where `u = F^-1 g` (book, section 12.3).

    `g` is the estimate of `baseline_subtraction`, and `F` the mean outer product of each episode's
    summed scores. It needs more episodes than the policy has parameters, so the default policy is
    linear; for a network use `trpo`. The other arguments are those of `policy_gradient`.

    Args:
        epsilon: About the Kullback-Leibler divergence of each step, over whole episodes.
        damping: Added to the diagonal of `F`.
        cg_iterations: The cap on conjugate-gradient iterations.
    """
    region = TrustRegion(epsilon, damping, cg_iterations)
    method = _NaturalGradient(*episode_sizes(problem, episodes, steps), region)
    return train(method, problem, policy, key, iterations, options)


class TrustRegion(eqx.Module):
    """The steps that keep within a divergence of `epsilon`."""

    epsilon: Scalar
    damping: Scalar
    cg_iterations: int = eqx.field(static=True)

    def __init__(self, epsilon: ArrayLike, damping: ArrayLike, cg_iterations: int) -> None:
        self.epsilon = as_real("epsilon", epsilon, above=0)
        self.damping = as_real("damping", damping, above=0)
        self.cg_iterations = as_count("cg_iterations", cg_iterations)

    def step(self, product: Callable[[Vector], Vector], gradient: Vector) -> Vector:
        """The step to the edge of the region. A gradient of zero gives none."""
        largest = abs(gradient).max()
        gradient = gradient / jnp.where(largest == 0, 1, largest)
        direction = fisher_solve(product, gradient, self.damping, self.cg_iterations)
        slope = jnp.where(largest == 0, 1, dot(gradient, direction))
        return (direction * jnp.sqrt(2 * self.epsilon / slope)).astype(gradient.dtype)


class _NaturalGradient(Episodic):
    region: TrustRegion

    hidden = ()

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        seen, score, status = self._episodes(problem, key).run(state.policy)
        theta, policy_of = as_vector(state.policy)
        scores = summed_scores(state.policy, seen, seen.taken)
        gradient = baseline_terms(state.policy, seen, problem.gamma).mean(0)
        step = self.region.step(lambda v: dot(dot(scores, v), scores) / self.episodes, gradient)
        return State(policy_of(theta + step)), score, status


def fisher_solve(
    product: Callable[[Vector], Vector], gradient: Vector, damping: Scalar, iterations: int
) -> Vector:
    """`(F + damping I)^-1 gradient`, by conjugate gradients on products with `F`."""

    def damped(vector: Vector) -> Vector:
        return (product(vector) + damping * vector).astype(vector.dtype)

    # The scaling keeps the squares inside the solver from overflowing.
    unit = jnp.maximum(abs(lax.stop_gradient(gradient)).max(), jnp.finfo(gradient.dtype).tiny)
    return unit * jax.scipy.sparse.linalg.cg(damped, gradient / unit, maxiter=iterations)[0]


def hessian_product(function: Callable[[Vector], Scalar], at: Vector) -> Callable[[Vector], Vector]:
    """The product with the second derivative of `function`."""
    return jax.linearize(jax.grad(function), at)[1]
