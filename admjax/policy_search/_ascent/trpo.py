"""Trust region policy optimisation (book, section 12.4)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ...core import Problem
from ...core._iteration import CONVERGED, Budget, Status, iterate
from .._training.batches import Batch, Batched, Learner, Passes, Samples
from .._training.experience import Scalar, log_probs
from .._training.policies import StochasticPolicy
from .._training.sampler import Sampler
from .._training.training import Options, Training, train
from .._training.updates import Optimizer, chosen_optimizer
from .._training.vectors import Vector, as_vector
from .natural_gradient import TrustRegion, hessian_product

_MOST_HALVINGS = 30


def trpo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 48,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epsilon: ArrayLike = 0.02,
    damping: ArrayLike = 0.1,
    cg_iterations: int = 10,
    critic: Any = True,
    critic_epochs: int = 4,
    critic_minibatches: int = 8,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Trust region policy optimisation (book, section 12.4).

    Each iteration takes a natural-gradient step on the mean of `r A`, and halves it until that
    mean improves and the mean divergence `KL(old, new)` is at most `epsilon`. After 30 halvings
    the policy stays. Products with the Fisher matrix come from autodiff and are solved by conjugate
    gradients, so memory is linear in the parameters.

    With `critic=False` it is the book's method: the first step is sized for whole episodes, as in
    `natural_gradient`, and the divergence at step `t` is weighted by `gamma**t`. The other
    arguments are those of `ppo`.

    Args:
        epsilon: The limit on the divergence.
        damping: Added to the diagonal of the Fisher matrix.
        cg_iterations: The cap on conjugate-gradient iterations.
        critic_epochs: The critic's passes over each batch.
        critic_minibatches: Its steps in each pass.
    """
    method = _TRPO(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, lam),
        Passes(critic_epochs, critic_minibatches),
        None,
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        TrustRegion(epsilon, damping, cg_iterations),
    )
    return train(method, problem, policy, key, iterations, options)


class _TRPO(Batched):
    region: TrustRegion

    def _improved(self, actor: Learner, batch: Batch, key: PRNGKeyArray) -> Learner:
        policy, _ = actor
        theta, policy_of = as_vector(policy)
        sizing = limiting = batch.weight / len(batch.weight)
        if self.sampler.critic is None:
            sizing = (batch.weight > 0) / self.sampler.episodes
            limiting *= self.sampler.gamma**batch.time

        def surrogate(theta: Vector) -> Scalar:
            ratios = jnp.exp(batch.log_ratios(log_probs(policy_of(theta), batch)))
            return (batch.weight * ratios * batch.advantage).mean()

        def divergence(theta: Vector, weights: Samples) -> Scalar:
            return (weights * _divergences(policy, policy_of(theta), batch)).sum()

        before, gradient = jax.value_and_grad(surrogate)(theta)
        step = self.region.step(hessian_product(lambda x: divergence(x, sizing), theta), gradient)

        def halve(_: None, status: Status, attempt: Array) -> tuple[None, Status]:
            trial = theta + jnp.ldexp(step, 1 - attempt)
            close = divergence(trial, limiting) <= self.region.epsilon
            return None, status.unless_decided(close & (surrogate(trial) > before), CONVERGED)

        attempts = jnp.where(step.any(), _MOST_HALVINGS + 1, 0)
        _, status, stats = iterate(halve, None, Budget(max_iterations=attempts))
        # A product, so that a step of NaN is reported and not just refused.
        accepted = status.converged * jnp.ldexp(step, 1 - stats.iterations)
        return policy_of(theta + accepted + 0 * step), None


def _divergences(old: Any, new: Any, batch: Batch) -> Samples:
    """`KL(old, new)` at each step or, for a policy that has only `log_prob`, an estimate of it."""
    if isinstance(old, StochasticPolicy):
        return jax.vmap(lambda *at: old.kl(new, *at))(batch.observation, batch.available)
    log_ratio = batch.log_ratios(log_probs(new, batch))
    return jnp.expm1(log_ratio) - log_ratio
