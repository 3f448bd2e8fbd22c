"""Gradient ascent on fresh episodes: by any estimator, or with a critic (chapters 12 and 13)."""

import inspect
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..core import Agent, Box, Normal, Problem, Spec
from ..core._errors import as_count, as_real
from ..core._interfaces import Available, as_agent, centre_and_radius
from ..core._iteration import Status
from ._estimators import Estimator, baseline_subtraction
from ._training import critic as _critic
from ._training.experience import Experience, Scalar, Score, discounts, sums_to_go, whole_episodes
from ._training.policies import StochasticPolicy
from ._training.surrogate import log_probs
from ._training.training import Episodic, Options, State, Training, episode_sizes, train
from ._training.updates import (
    Optimizer,
    ascend,
    ascend_in_turn,
    chosen_optimizer,
    first_state,
    follow,
)


def policy_gradient(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    estimator: Estimator = baseline_subtraction,
    iterations: int = 200,
    episodes: int = 32,
    steps: int | None = None,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Follow an estimate of the gradient (book, sections 12.1 and 12.2).

    Args:
        problem: Any problem.
        policy: Any policy that `estimator` takes, by default from `default_policy`.
        key: The source of all randomness.
        estimator: Any function with the signature of `likelihood_ratio`.
        iterations: How many steps to take.
        episodes: The fresh episodes for each.
        steps: The cap on their length: by default the horizon, or 500.
        learning_rate: Adam's rate: by default 2e-3 for a network (1e-2 for its `log_sd`), and
            else 3e-2.
        optimizer: In place of Adam: `plain_step`, `scaled_step`, `clipped_step`,
            `restricted_step` or any optax optimiser.
        options: See `Options`.

    Raises:
        RuntimeError: If a parameter becomes NaN or a step goes wrong. It names the iteration.
    """
    if not callable(estimator):
        raise TypeError(f"estimator must be a function such as reward_to_go, not {estimator!r}.")
    sizes = episode_sizes(problem, episodes, steps)
    method = _Estimated(*sizes, estimator, chosen_optimizer(optimizer, learning_rate))
    return train(method, problem, policy, key, iterations, options)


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


def deterministic_policy_gradient(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 200,
    episodes: int = 16,
    steps: int | None = None,
    action_sd: ArrayLike = 0.3,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_steps: int = 8,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Training:
    """Ascend `sum_t gamma**t Q(s_t, policy(s_t))`, for a `Box` of actions (book, section 13.3).

    The critic `Q(observation, action)` descends half its squared temporal-difference error, through
    both of its terms. The other arguments are those of `actor_critic`.

    Args:
        policy: Any policy with parameters that draws nothing. A `StochasticPolicy` stands for its
            `greedy()`, and the result holds that.
        action_sd: The noise that explores. Along an axis with both bounds its unit is half the
            width. `history.value` includes its cost.
    """
    sizes = episode_sizes(problem, episodes, steps)
    if not isinstance(problem.action_space, Box):
        raise ValueError("The deterministic policy gradient needs a Box of actions.")
    method = _Deterministic(
        *sizes,
        chosen_optimizer(optimizer, learning_rate),
        critic,
        as_count("critic_steps", critic_steps),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        _critic.critic_gamma(problem, gamma),
        as_real("action_sd", action_sd, above=0),
    )
    return train(method, problem, policy, key, iterations, options)


class _Estimated(Episodic):
    estimator: Estimator
    optimizer: Optimizer

    needs_log_prob = False  # The estimator asks for it if it must.

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy, memory=first_state(self.optimizer, policy))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status | None]:
        sampling: Any = {"key": key, "episodes": self.episodes, "steps": self.steps}
        # The loop reports a failure itself, with its iteration.
        takes = inspect.signature(self.estimator).parameters
        quiet: Any = {"throw": False} if "throw" in takes else {}
        estimate = self.estimator(problem, state.policy, **sampling, **quiet)

        def value(policy: Any) -> Scalar:
            return whole_episodes(problem, policy, **sampling)[1].value

        policy, moments = follow(
            self.optimizer, state.policy, state.memory, estimate.value, estimate.gradient, value
        )
        score = estimate._score or Score(estimate.value, jnp.asarray(jnp.inf), None)
        return State(policy, memory=moments), score, estimate._status


class _Criticised(Episodic):
    optimizer: Optimizer
    critic: Any
    critic_steps: int = eqx.field(static=True)
    critic_optimizer: Optimizer
    gamma: Scalar

    def _first_state(self, policy: Any, critic: Any) -> State:
        moments = first_state(self.optimizer, policy), first_state(self.critic_optimizer, critic)
        return State(policy, critic, moments)

    def _fitted(self, critic: Any, moments: PyTree, errors: Any, seen: Experience) -> Any:
        """The critic and its optimiser's state, after descending its squared `errors`."""

        def objective(critic: Any, _: Array) -> Scalar:
            kept = jnp.where(seen.taken, errors(critic), 0)
            return -_critic.half_squares(critic, kept).sum() / self.episodes

        steps = jnp.arange(self.critic_steps)
        return ascend_in_turn(self.critic_optimizer, critic, moments, objective, steps)[:2]


class _ActorCritic(_Criticised):
    lam: Scalar

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return self._first_state(policy, _critic.first_critic(self.critic, problem, key))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        seen, score, status = whole_episodes(problem, state.policy, key, self.episodes, self.steps)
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


class _Deterministic(_Criticised):
    action_sd: Scalar

    needs_log_prob = False

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        policy = policy.greedy() if isinstance(policy, StochasticPolicy) else policy
        critic = _critic.first_critic(self.critic, problem, key, of_actions=True)
        return self._first_state(policy, critic)

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        spec = Spec(problem.action_space, problem.observation_space, self.gamma, problem.horizon)
        explorer = _Exploring(as_agent(state.policy), self.action_sd, spec)
        seen, score, status = whole_episodes(problem, explorer, key, self.episodes, self.steps)

        def on_policy(policy: Any, critic: Any, time: Array, observations: PyTree) -> Array:
            act = _Exploring(as_agent(policy), self.action_sd, spec).intended
            return _critic.values(critic, time, observations, jax.vmap(jax.vmap(act))(observations))

        def objective(policy: Any) -> Scalar:
            values = on_policy(policy, state.critic, seen.time, seen.observation)
            return (discounts(seen, problem.gamma) * values).sum(1).mean()

        def errors(critic: Any) -> Array:
            now = _critic.values(critic, seen.time, seen.observation, seen.action)
            later = on_policy(state.policy, critic, seen.time + 1, seen.next_observation)
            return _critic.residuals(seen, now, later, self.gamma)

        policy, moments = ascend(self.optimizer, state.policy, state.memory[0], objective)
        returns = sums_to_go(seen.reward, seen.ended, self.gamma)
        critic = _critic.rescaled(state.critic, returns, seen)
        critic, fitted = self._fitted(critic, state.memory[1], errors, seen)
        return State(policy, critic, (moments, fitted)), score, status


class _Exploring(Agent):
    """A deterministic policy with Gaussian noise on its actions."""

    actor: Agent
    sd: Scalar
    spec: Spec

    def intended(self, observation: PyTree) -> Array:
        key = jax.random.key(0)
        memory = self.actor.init(key, self.spec)
        return jnp.asarray(self.actor.act(key, memory, observation, None)[0])

    def noise(self, memory: PyTree) -> Normal:
        return Normal(self.spec.action_space.shape)

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: Array
    ) -> tuple[Array, PyTree]:
        _, radius = centre_and_radius(self.spec.action_space)  # pyright: ignore[reportArgumentType]
        return self.intended(observation) + self.sd * radius * noise, memory
