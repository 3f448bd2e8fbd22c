"""Gradient ascent by any estimator (book, sections 12.1 and 12.2)."""

import inspect
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ...core import Problem
from .._gradients.estimate import Estimator
from .._gradients.likelihood_ratio import baseline_subtraction
from .._training.experience import Scalar, Score
from .._training.results import Options, Training
from .._training.training import Episodic, Outcome, State, episode_sizes, train
from .._training.updates import Optimizer, chosen_optimizer, first_state, follow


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
    method = _PolicyGradient(*sizes, estimator, chosen_optimizer(optimizer, learning_rate))
    return train(method, problem, policy, key, iterations, options)


class _PolicyGradient(Episodic):
    estimator: Estimator
    optimizer: Optimizer

    needs_log_prob = False  # The estimator asks for it if it must.

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy, memory=first_state(self.optimizer, policy))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        sampling: Any = {"key": key, "episodes": self.episodes, "steps": self.steps}
        # The loop reports a failure itself, with its iteration.
        takes = inspect.signature(self.estimator).parameters
        quiet: Any = {"throw": False} if "throw" in takes else {}
        estimate = self.estimator(problem, state.policy, **sampling, **quiet)

        def value(policy: Any) -> Scalar:
            return self._episodes(problem, key).run(policy)[1].value

        policy, moments = follow(
            self.optimizer, state.policy, state.memory, estimate.value, estimate.gradient, value
        )
        score = estimate._score or Score(estimate.value, jnp.asarray(jnp.inf), None)
        return State(policy, memory=moments), score, estimate._status
