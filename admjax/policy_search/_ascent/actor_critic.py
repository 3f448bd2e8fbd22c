"""Actor-critic with generalised advantages (book, sections 13.1 and 13.2)."""

import functools
from typing import Any, ClassVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ...core import Problem
from ...core._errors import as_count, as_real
from .._training import critic as _critic
from .._training.batches import (
    CRITIC_RATES,
    Batch,
    Batched,
    Bonus,
    Learner,
    Passes,
    surrogate,
)
from .._training.experience import Experience, Scalar, discounts, log_probs
from .._training.recurrent import recurrent_and_hidden
from .._training.results import Options, Training
from .._training.sampler import Sampler
from .._training.training import Episodic, Outcome, State, episode_sizes, or_defaults, train
from .._training.updates import (
    Optimizer,
    Rates,
    ascend,
    ascend_in_turn,
    chosen_optimizer,
    first_state,
)

# For a policy that learns from streams. It takes one step in each iteration.
_RATES = Rates(5e-3, 5e-3)


def actor_critic(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    recurrent: bool = False,
    iterations: int | None = None,
    episodes: int = 16,
    steps: int | None = None,
    window: int | None = None,
    entropy_weight: ArrayLike | None = None,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_steps: int = 2,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Training:
    """Ascend `sum_t gamma**t score_t A_t`, with generalised advantages (book, section 13.2).

    `A_t = sum_l (gamma lam)**l delta_(t+l)`, where `delta` is the critic's temporal-difference
    error; `lam=0` is the basic method of section 13.1. The critic descends half its squared error
    against the return from each step, summed over an episode. A cut episode bootstraps.

    For a recurrent policy, or with `filter=`, it gathers steps as `ppo` does, from streams that run
    on. It then takes one step up the mean of `score_t A_t` and the weighted entropy, where `A` is
    standardised.

    Arguments that are not listed here are those of `policy_gradient` and `ppo`.

    Args:
        iterations: By default 200, or 600 on streams.
        steps: The cap on an episode's length, as `episode_steps` is in `ppo`.
        window: On streams, how far each goes in an iteration; by default 64.
        entropy_weight: On streams, by default 0.01, plus `0.99**iteration` for discrete actions.
        learning_rate: As in `policy_gradient`, but on streams 5e-3 for a network.
        critic_steps: How many steps the critic takes in each iteration.
        lam: By default 0.95, or 0.8 on streams.
    """
    recurrent, hidden = recurrent_and_hidden(policy, recurrent, options)
    count, trust = or_defaults((iterations, lam), (600, 0.8) if hidden else (200, 0.95))
    of_critic = functools.partial(
        chosen_optimizer, critic_optimizer, critic_learning_rate, prefix="critic_"
    )
    if critic is False or critic is None:
        raise TypeError("actor_critic needs a critic. For none, use ppo(critic=False).")
    if hidden:
        method = _OnStreams(
            Sampler(problem, critic, episodes, window, steps, gamma, trust, recurrent),
            Passes(as_count("critic_steps", critic_steps), 1),
            chosen_optimizer(optimizer, learning_rate, rates=_RATES),
            of_critic(rates=CRITIC_RATES),
            Bonus(problem, entropy_weight, hidden, fading=0.99),
        )
    elif window is not None or entropy_weight is not None:
        raise ValueError("window and entropy_weight apply only with recurrent=True or filter=.")
    else:
        method = _ActorCritic(
            *episode_sizes(problem, episodes, steps),
            chosen_optimizer(optimizer, learning_rate),
            critic,
            as_count("critic_steps", critic_steps),
            of_critic(),
            _critic.critic_gamma(problem, gamma),
            as_real("lam", trust, least=0, most=1),
        )
    return train(method, problem, policy, key, count, options)


class WithCritic(Episodic):
    """A method that fits a critic beside the policy. Its memory is both optimisers' states."""

    optimizer: Optimizer
    critic: Any
    critic_steps: int = eqx.field(static=True)
    critic_optimizer: Optimizer
    gamma: Scalar

    of_actions: ClassVar[bool] = False

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        critic = _critic.first_critic(self.critic, problem, key, of_actions=self.of_actions)
        moments = first_state(self.optimizer, policy), first_state(self.critic_optimizer, critic)
        return State(policy, critic, moments)

    def _fitted(self, critic: Any, moments: PyTree, errors: Any, seen: Experience) -> Any:
        """The critic and its optimiser's state, after descending its squared `errors`."""

        def objective(critic: Any, _: Array) -> Scalar:
            kept = jnp.where(seen.taken, errors(critic), 0)
            return -_critic.half_squares(critic, kept).sum() / self.episodes

        steps = jnp.arange(self.critic_steps)
        return ascend_in_turn(self.critic_optimizer, critic, moments, objective, steps)[:2]


class _ActorCritic(WithCritic):
    lam: Scalar

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        seen, score, status = self._episodes(problem, key).run(state.policy)
        values, advantages, surplus = _critic.advantages(
            state.critic, seen, self.gamma, self.lam, 1
        )
        credit, targets = discounts(seen, problem.gamma) * advantages, values + surplus

        def objective(policy: Any) -> Scalar:
            return (credit * jax.vmap(lambda it: log_probs(policy, it))(seen)).sum(1).mean()

        def errors(critic: Any) -> Array:
            return _critic.values(critic, seen.time, seen.observation) - targets

        policy, moments = ascend(self.optimizer, state.policy, state.memory[0], objective)
        critic = _critic.rescaled(state.critic, targets, seen)
        critic, fitted = self._fitted(critic, state.memory[1], errors, seen)
        return State(policy, critic, (moments, fitted)), score, status


class _OnStreams(Batched):
    """One step of the policy for each batch of the streams."""

    optimizer: Optimizer

    def _improved(self, actor: Learner, batch: Batch, weight: Scalar, key: PRNGKeyArray) -> Learner:
        return ascend(self.optimizer, *actor, lambda policy: surrogate(policy, batch, weight))
