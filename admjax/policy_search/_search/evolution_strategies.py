"""Evolution strategies (book, sections 10.5 and 10.6)."""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._numerics.arrays import dot
from ...core import Problem
from ...core._errors import as_count, as_real
from ...core._iteration import Status
from .._training.experience import Scalar, Score
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.updates import Optimizer, chosen_optimizer, first_state, follow, plain_step
from .._training.vectors import as_parameters, as_vector
from .ranking import Population, Search


def evolution_strategies(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 100,
    episodes: int = 16,
    steps: int | None = None,
    samples: int = 32,
    initial_sd: ArrayLike = 1.0,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Move a Gaussian's mean and spread towards the best-ranked draws (book, section 10.5).

    With standard draws `z` and rank weights `w`, the mean moves along `sd sum(w z)`, and `ln sd`
    along `sum(w (z**2 - 1)) / 2`. The steps are plain ones of `learning_rate`, by default 0.5,
    unless an optax `optimizer` is given. The other arguments are those of `cross_entropy`.
    """
    method = _Evolution(
        *episode_sizes(problem, episodes, steps),
        as_count("samples", samples, least=2),
        as_real("initial_sd", initial_sd, above=0),
        chosen_optimizer(optimizer, learning_rate, default=plain_step, default_rate=0.5),
    )
    return train(method, problem, policy, key, iterations, options)


def isotropic_evolution_strategies(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 100,
    episodes: int = 16,
    steps: int | None = None,
    samples: int = 32,
    sd: ArrayLike = 0.25,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """`evolution_strategies` with a fixed `sd` and mirrored draws (book, section 10.6).

    The mean moves along `sum(w z) / sd`, by default at a `learning_rate` of 0.02. `samples` counts
    both halves of each pair, so it must be even.
    """
    if as_count("samples", samples, least=2) % 2:
        raise ValueError(f"samples must be even, as the draws come in pairs, not {samples}.")
    method = _Isotropic(
        *episode_sizes(problem, episodes, steps),
        int(samples),
        as_real("sd", sd, above=0),
        chosen_optimizer(optimizer, learning_rate, default=plain_step, default_rate=0.02),
    )
    return train(method, problem, policy, key, iterations, options)


class _Strategy(Search):
    samples: int = eqx.field(static=True)
    sd: Scalar
    optimizer: Optimizer

    def _weighted(
        self, problem: Problem, policy: Any, sd: Array, draws: Population, key: PRNGKeyArray
    ) -> tuple[Float[Array, " sample"], Score, Status]:
        """Each draw's rank weight. They sum to 0."""
        theta, policy_of = as_vector(policy)
        candidates = theta[None] + (sd * jnp.ones_like(theta)).astype(theta.dtype)[None] * draws
        order, score, status = self._ranked(problem, policy_of, candidates, key)
        ranks = np.arange(1, self.samples + 1)
        weights = np.maximum(np.log(self.samples / 2 + 1) - np.log(ranks), 0)
        weights = jnp.asarray(weights / weights.sum() - 1 / self.samples, theta.dtype)
        return weights[jnp.argsort(order)], score, status


class _Evolution(_Strategy):
    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        log_sd = jnp.full_like(as_vector(policy)[0], jnp.log(self.sd))
        moments = first_state(self.optimizer, policy), first_state(self.optimizer, log_sd)
        return State(policy, memory=(log_sd, *moments))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (log_sd, mean_moments, sd_moments), (key, draw_key) = state.memory, jax.random.split(key)
        draws = jax.random.normal(draw_key, (self.samples, len(log_sd)), log_sd.dtype)
        weights, score, status = self._weighted(problem, state.policy, jnp.exp(log_sd), draws, key)
        shift = as_parameters(state.policy, jnp.exp(log_sd) * dot(weights, draws))
        policy, mean_moments = follow(
            self.optimizer, state.policy, mean_moments, score.value, shift
        )
        growth = dot(weights, draws**2 - 1) / 2
        log_sd, sd_moments = follow(self.optimizer, log_sd, sd_moments, score.value, growth)
        return State(policy, memory=(log_sd, mean_moments, sd_moments)), score, status


class _Isotropic(_Strategy):
    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy, memory=first_state(self.optimizer, policy))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (theta, _), (key, draw_key) = as_vector(state.policy), jax.random.split(key)
        half = jax.random.normal(draw_key, (self.samples // 2, len(theta)), theta.dtype)
        draws = jnp.concatenate([half, -half])
        weights, score, status = self._weighted(problem, state.policy, self.sd, draws, key)
        shift = as_parameters(state.policy, (dot(weights, draws) / self.sd).astype(theta.dtype))
        policy, moments = follow(self.optimizer, state.policy, state.memory, score.value, shift)
        return State(policy, memory=moments), score, status
