"""Proximal policy optimisation (book, section 12.5)."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.control import select
from ...core import Problem
from ...core._errors import as_real
from ...core._interfaces import split_parameters
from .._training.batches import (
    CRITIC_RATES,
    Batch,
    Batched,
    Bonus,
    Learner,
    Passes,
    ratios_and_entropies,
)
from .._training.experience import Scalar
from .._training.recurrent import recurrent_and_hidden
from .._training.results import Options, Training
from .._training.sampler import Sampler
from .._training.training import or_defaults, train
from .._training.updates import Optimizer, Rates, chosen_optimizer, follow

# Over this many steps, a faster spread narrows before the mean has found the best actions.
_RATES = Rates(2e-3, 2e-3)
# A hidden state keeps the advantages noisy to the end, so only a falling rate lets a policy settle.
_HIDDEN_RATES = _RATES._replace(settling=1000)


def ppo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    recurrent: bool = False,
    iterations: int | None = None,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epochs: int = 4,
    minibatches: int = 8,
    clip: ArrayLike = 0.2,
    max_kl: ArrayLike | None = 0.05,
    entropy_weight: ArrayLike | None = None,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike | None = None,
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
        recurrent: Whether the default policy is a `RecurrentPolicy`, which has a memory. Its
            gradient reaches back through the `steps` of a batch, a minibatch holds whole streams,
            and the critic sees the policy's summary `h` in place of the observation.
        iterations: How many batches to gather: by default 64, or 128 for a recurrent policy or
            with `filter=`.
        episodes: How many episodes run side by side.
        steps: How far each goes in an iteration: by default 64 or, with no critic, to its end.
        episode_steps: The cap on an episode's length: by default the horizon, or 500. With no
            horizon, the default for a recurrent policy is where `gamma**t` falls to 0.01, but no
            less than `steps` and no more than 500.
        epochs: The passes over each batch.
        minibatches: The steps in each pass.
        clip: `r` is clipped to within this of 1.
        max_kl: A step is skipped once the policy has diverged this far from the one that gathered
            the batch. Clipping alone does not hold a narrow Gaussian. `None` skips nothing.
        entropy_weight: The weight of the policy's entropy in the objective: by default 0. For a
            recurrent policy or with `filter=` it is 0.01, plus `0.9**iteration` if the actions are
            discrete.
        learning_rate: Adam's rate: by default 2e-3 for a network, and else 3e-2. For a
            recurrent policy or with `filter=`, the default is divided by `1 + step / 1000`.
        optimizer: Any optax optimiser, in place of Adam.
        critic: A module `observation -> value`, `True` for a `Critic`, or `False` for none.
        critic_learning_rate: As `learning_rate`, but by default 1e-2 for a network.
        critic_optimizer: As `optimizer`.
        gamma: The discount in the advantages. By default it is the problem's, but a critic on a
            problem with `gamma=1` and no horizon uses 0.99.
        lam: From 0, which trusts the critic, to 1, which uses it only as a baseline. By default
            it is 0.85, or 0.7 for a recurrent policy or with `filter=`.
        options: See `Options`.

    Raises:
        RuntimeError: If a parameter becomes NaN or a step goes wrong. It names the iteration.

    Example:
        >>> import jax, admjax as adm
        >>> trained = adm.policy_search.ppo(adm.problems.cart_pole(), key=jax.random.key(0))
        >>> bool(trained.history.value[-1] > 5 * trained.history.value[0])
        True
    """
    recurrent, hidden = recurrent_and_hidden(policy, recurrent, options)
    count, trust = or_defaults((iterations, lam), (128, 0.7) if hidden else (64, 0.85))
    method = PPO(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, trust, recurrent),
        Passes(epochs, minibatches),
        chosen_optimizer(optimizer, learning_rate, rates=_HIDDEN_RATES if hidden else _RATES),
        chosen_optimizer(
            critic_optimizer, critic_learning_rate, prefix="critic_", rates=CRITIC_RATES
        ),
        Bonus(problem, entropy_weight, hidden),
        as_real("clip", clip, above=0),
        None if max_kl is None else as_real("max_kl", max_kl, above=0),
    )
    return train(method, problem, policy, key, count, options)


class PPO(Batched):
    """What `ppo` runs."""

    optimizer: Optimizer
    clip: Scalar
    max_kl: Scalar | None

    def _improved(self, actor: Learner, batch: Batch, weight: Scalar, key: PRNGKeyArray) -> Learner:
        return self.passes.run(functools.partial(self._step_policy, weight), actor, batch, key)

    def _step_policy(self, weight: Scalar, actor: Learner, part: Batch) -> Learner:
        parameters, rebuild = split_parameters(actor[0])
        objective = functools.partial(self._objective, part=part, weight=weight)
        both = jax.value_and_grad(lambda it: objective(rebuild(it)), has_aux=True)
        (value, divergence), gradient = both(parameters)
        new = follow(self.optimizer, *actor, value, gradient, lambda it: objective(it)[0])
        if self.max_kl is None:
            return new
        arrays, rest = eqx.partition((actor, new), eqx.is_array)
        return eqx.combine(select(divergence > self.max_kl, *arrays), rest[0])

    def _objective(self, policy: Any, part: Batch, weight: Scalar) -> tuple[Scalar, Scalar]:
        """The clipped objective, and an estimate of how far the policy has diverged."""
        policy, part = part.memoryless(policy)
        ratio, entropy = ratios_and_entropies(policy, part)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        gains = jnp.minimum(ratio * part.advantage, clipped * part.advantage)
        objective = (part.weight * (gains + weight * entropy)).mean()
        return objective, (part.weight * (ratio - 1 - jnp.log(ratio))).mean()
