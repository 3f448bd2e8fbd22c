"""Actor-critic with generalised advantages (book, sections 13.1 and 13.2)."""

from typing import Any, ClassVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ...core import Problem
from ...core._errors import as_count, as_real
from .._training import critic as _critic
from .._training.experience import Experience, Scalar, discounts, log_probs
from .._training.training import Episodic, Options, Outcome, State, Training, episode_sizes, train
from .._training.updates import Optimizer, ascend, ascend_in_turn, chosen_optimizer, first_state


def actor_critic(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 200,
    episodes: int = 16,
    steps: int | None = None,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_steps: int = 2,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Ascend `sum_t gamma**t score_t A_t`, with generalised advantages (book, section 13.2).

    `A_t = sum_l (gamma lam)**l delta_(t+l)`, where `delta` is the critic's temporal-difference
    error; `lam=0` is the basic method of section 13.1. The critic descends half its squared error
    against the return from each step, summed over an episode. A cut episode bootstraps.

    The arguments are those of `policy_gradient` and `ppo`. The critic takes `critic_steps` steps
    in each iteration.
    """
    method = _ActorCritic(
        *episode_sizes(problem, episodes, steps),
        chosen_optimizer(optimizer, learning_rate),
        critic,
        as_count("critic_steps", critic_steps),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        _critic.critic_gamma(problem, gamma),
        as_real("lam", lam, least=0, most=1),
    )
    return train(method, problem, policy, key, iterations, options)


class WithCritic(Episodic):
    """A method that fits a critic beside the policy. Its memory is both optimisers' states."""

    optimizer: Optimizer
    critic: Any
    critic_steps: int = eqx.field(static=True)
    critic_optimizer: Optimizer
    gamma: Scalar

    of_actions: ClassVar[bool] = False

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        critic = _critic.first_critic(self.critic, problem, key, self.of_actions)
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
