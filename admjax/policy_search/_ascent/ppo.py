"""Proximal policy optimisation (book, section 12.5)."""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..._numerics.control import select
from ...core import Problem
from ...core._errors import as_real
from .._training.batches import Batch, Batched, Learner, Passes, Samples
from .._training.experience import Scalar, log_probs
from .._training.policies import StochasticPolicy
from .._training.sampler import Sampler
from .._training.training import Options, Training, train
from .._training.updates import Optimizer, ascend, chosen_optimizer


def ppo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 64,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epochs: int = 4,
    minibatches: int = 8,
    clip: ArrayLike = 0.2,
    max_kl: ArrayLike | None = 0.03,
    entropy_weight: ArrayLike = 0.0,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Ascend the mean of `min(r A, clip(r) A)` on each batch (book, section 12.5).

    `r` is an action's probability over what it was when the batch was gathered, and `A` its
    advantage. With a critic, `episodes` streams each run on for `steps` in every iteration, and
    `A` is the standardised generalised advantage. With `critic=False` it is the book's method:
    fresh episodes, and `A = gamma**t G_t` less its mean at that step.

    Args:
        problem: Any problem.
        policy: An `Agent` with `log_prob`, by default from `default_policy`.
        key: The source of all randomness.
        iterations: How many batches to gather.
        episodes: How many episodes run side by side.
        steps: How far each goes in an iteration: by default 64 or, with no critic, to its end.
        episode_steps: The cap on an episode's length: by default the horizon, or 500.
        epochs: The passes over each batch.
        minibatches: The steps in each pass.
        clip: `r` is clipped to within this of 1.
        max_kl: A step is skipped once the policy has diverged this far from the one that gathered
            the batch. Clipping alone does not hold a narrow Gaussian. `None` skips nothing.
        entropy_weight: The weight of the policy's entropy in the objective.
        learning_rate: Adam's rate: by default 2e-3 for a network (1e-2 for its `log_sd`), and
            else 3e-2.
        optimizer: Any optax optimiser, in place of Adam.
        critic: A module `observation -> value`, `True` for a `Critic`, or `False` for none.
        critic_learning_rate: As `learning_rate`.
        critic_optimizer: As `optimizer`.
        gamma: The discount in the advantages. By default it is the problem's, but a critic on a
            problem with `gamma=1` and no horizon uses 0.99.
        lam: From 0, which trusts the critic, to 1, which uses it only as a baseline.
        options: See `Options`.

    Raises:
        RuntimeError: If a parameter becomes NaN or a step goes wrong. It names the iteration.

    Example:
        >>> import jax, admjax as adm
        >>> trained = adm.policy_search.ppo(adm.problems.cart_pole(), key=jax.random.key(0))
        >>> bool(trained.history.value[-1] > 5 * trained.history.value[0])
        True
    """
    method = PPO(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, lam),
        Passes(epochs, minibatches),
        chosen_optimizer(optimizer, learning_rate),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        as_real("clip", clip, above=0),
        as_real("entropy_weight", entropy_weight),
        None if max_kl is None else as_real("max_kl", max_kl, above=0),
    )
    return train(method, problem, policy, key, iterations, options)


class PPO(Batched):
    """What `ppo` runs."""

    optimizer: Optimizer
    clip: Scalar
    entropy_weight: Scalar
    max_kl: Scalar | None

    def _improved(self, actor: Learner, batch: Batch, key: PRNGKeyArray) -> Learner:
        return self.passes.run(self._step_policy, actor, batch, key)

    def _step_policy(self, actor: Learner, part: Batch) -> Learner:
        new = ascend(self.optimizer, *actor, lambda policy: self._objective(policy, part))
        if self.max_kl is None:
            return new
        ratio, _ = _ratios_and_entropies(actor[0], part)
        too_far = (part.weight * (ratio - 1 - jnp.log(ratio))).mean() > self.max_kl
        arrays, rest = eqx.partition((actor, new), eqx.is_array)
        return eqx.combine(select(too_far, *arrays), rest[0])

    def _objective(self, policy: Any, part: Batch) -> Scalar:
        ratio, entropy = _ratios_and_entropies(policy, part)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        gains = jnp.minimum(ratio * part.advantage, clipped * part.advantage)
        return (part.weight * (gains + self.entropy_weight * entropy)).mean()


def _ratios_and_entropies(policy: Any, batch: Batch) -> tuple[Samples, Samples]:
    """Both from one pass. The entropy of a policy that has only `log_prob` is an estimate."""
    if not isinstance(policy, StochasticPolicy):
        log_ratio = batch.log_ratios(log_probs(policy, batch))
        return jnp.exp(log_ratio), -jnp.exp(log_ratio) * (log_ratio + batch.log_prob)

    def both(observation: PyTree, action: Array, available: Any) -> tuple[Scalar, Scalar]:
        distribution = policy.distribution(observation, available)
        return distribution.log_prob(action), distribution.entropy()

    log_prob, entropy = jax.vmap(both)(batch.observation, batch.action, batch.available)
    return jnp.exp(batch.log_ratios(log_prob)), entropy
