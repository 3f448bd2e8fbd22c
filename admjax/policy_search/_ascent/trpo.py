"""Trust region policy optimisation (book, section 12.4)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ...core import Problem
from ...core._iteration import CONVERGED, Budget, Status, iterate
from .._training.batches import (
    CRITIC_RATES,
    Batch,
    Batched,
    Bonus,
    Learner,
    Passes,
    Samples,
    surrogate,
)
from .._training.experience import Scalar, log_probs
from .._training.policies import StochasticPolicy
from .._training.recurrent import recurrent_and_hidden
from .._training.results import Options, Training
from .._training.sampler import Sampler
from .._training.training import or_defaults, train
from .._training.updates import Optimizer, chosen_optimizer
from .._training.vectors import Vector, as_vector
from .natural_gradient import TrustRegion, hessian_product

_MOST_HALVINGS = 30


def trpo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    recurrent: bool = False,
    iterations: int | None = None,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epsilon: ArrayLike | None = None,
    damping: ArrayLike | None = None,
    cg_iterations: int = 10,
    entropy_weight: ArrayLike | None = None,
    critic: Any = True,
    critic_epochs: int = 4,
    critic_minibatches: int = 8,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike | None = None,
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

    A hidden state makes the advantages noisier. So for a recurrent policy, or with `filter=`, the
    defaults are `iterations=96`, `epsilon=0.01`, `damping=0.2` and `lam=0.7`. A recurrent policy
    has `lam=0.85`, or it may settle on a guess before it has learned to remember.

    Args:
        iterations: By default 48.
        epsilon: The limit on the divergence; by default 0.02.
        damping: Added to the diagonal of the Fisher matrix; by default 0.1.
        lam: By default 0.9.
        cg_iterations: The cap on conjugate-gradient iterations.
        critic_epochs: The critic's passes over each batch.
        critic_minibatches: Its steps in each pass.
    """
    recurrent, hidden = recurrent_and_hidden(policy, recurrent, options)
    hidden_lam = 0.85 if recurrent else 0.7
    defaults = (96, 0.01, 0.2, hidden_lam) if hidden else (48, 0.02, 0.1, 0.9)
    count, limit, damped, trust = or_defaults((iterations, epsilon, damping, lam), defaults)
    method = _TRPO(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, trust, recurrent),
        Passes(critic_epochs, critic_minibatches),
        None,
        chosen_optimizer(
            critic_optimizer, critic_learning_rate, prefix="critic_", rates=CRITIC_RATES
        ),
        Bonus(problem, entropy_weight, hidden),
        TrustRegion(limit, damped, cg_iterations),
    )
    return train(method, problem, policy, key, count, options)


class _TRPO(Batched):
    region: TrustRegion

    def _improved(self, actor: Learner, batch: Batch, weight: Scalar, key: PRNGKeyArray) -> Learner:
        policy, _ = actor
        theta, policy_of = as_vector(policy)
        old, flat = batch.memoryless(policy)
        sizing = limiting = flat.weight / len(flat.weight)
        if self.sampler.critic is None:
            sizing = (flat.weight > 0) / self.sampler.episodes
            limiting *= self.sampler.gamma**flat.time

        def gain(theta: Vector) -> Scalar:
            return surrogate(policy_of(theta), batch, weight)

        def divergence(theta: Vector, weights: Samples) -> Scalar:
            return (weights * _divergences(old, flat, *batch.memoryless(policy_of(theta)))).sum()

        before, gradient = jax.value_and_grad(gain)(theta)
        step = self.region.step(hessian_product(lambda x: divergence(x, sizing), theta), gradient)

        def halve(_: None, status: Status, attempt: Array) -> tuple[None, Status]:
            trial = theta + jnp.ldexp(step, 1 - attempt)
            close = divergence(trial, limiting) <= self.region.epsilon
            return None, status.unless_decided(close & (gain(trial) > before), CONVERGED)

        attempts = jnp.where(step.any(), _MOST_HALVINGS + 1, 0)
        _, status, stats = iterate(halve, None, Budget(max_iterations=attempts))
        # A product, so that a step of NaN is reported and not just refused.
        accepted = status.converged * jnp.ldexp(step, 1 - stats.iterations)
        return policy_of(theta + accepted + 0 * step), None


def _divergences(old: Any, as_old: Batch, new: Any, batch: Batch) -> Samples:
    """`KL(old, new)` at each step or, for a policy that has only `log_prob`, an estimate of it."""
    if isinstance(old, StochasticPolicy):

        def one(before: Any, after: Any, available: Any) -> Scalar:
            theirs: Any = new.distribution(after, available)
            return old.distribution(before, available).kl(theirs)

        return jax.vmap(one)(as_old.observation, batch.observation, batch.available)
    log_ratio = batch.log_ratios(log_probs(new, batch))
    return jnp.expm1(log_ratio) - log_ratio
