"""The deterministic policy gradient (book, section 13.3)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ...core import Agent, Box, Normal, Problem, Spec
from ...core._errors import as_count, as_real
from ...core._interfaces import Available, as_agent, centre_and_radius
from .._training import critic as _critic
from .._training.experience import Scalar, discounts, sums_to_go
from .._training.policies import StochasticPolicy
from .._training.recurrent import RecurrentPolicy
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.updates import Optimizer, ascend, chosen_optimizer
from .actor_critic import WithCritic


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


class _Deterministic(WithCritic):
    action_sd: Scalar

    needs_log_prob, of_actions = False, True

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        if isinstance(policy, RecurrentPolicy):
            raise TypeError("This method cannot train a RecurrentPolicy. Use ppo or trpo.")
        policy = policy.greedy() if isinstance(policy, StochasticPolicy) else policy
        return super().start(problem, policy, key)

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        spec = Spec(problem.action_space, problem.observation_space, self.gamma, problem.horizon)
        explorer = _Exploring(as_agent(state.policy), self.action_sd, spec)
        seen, score, status = self._episodes(problem, key).run(explorer)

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
