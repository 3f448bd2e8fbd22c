"""The cross-entropy method (book, section 10.4)."""

import math
from typing import Any, Unpack

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.arrays import dot
from ...core import Problem
from ...core._errors import as_real
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.vectors import as_vector
from .ranking import PopulationSearch, around, population_sizes


def cross_entropy(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 20,
    episodes: int = 16,
    steps: int | None = None,
    samples: int = 100,
    elites: int | None = None,
    initial_sd: ArrayLike = 1.0,
    **options: Unpack[Options],
) -> Training:
    """Draw policies from a Gaussian, and refit it to the best of them (book, section 10.4).

    The fit is by maximum likelihood. Its covariance is full if there are more elites than
    parameters, and otherwise diagonal. The result is the last mean.

    Args:
        problem: Any problem.
        policy: Any module or `Partial` with parameters; it needs no `log_prob`. The default is a
            table or a linear map, from `default_policy`.
        key: The source of all randomness.
        iterations: How many rounds to run.
        episodes: The episodes that score each candidate.
        steps: The cap on their length: by default the horizon, or 500.
        samples: The candidates in each round.
        elites: How many of them to keep: by default a fifth.
        initial_sd: The first spread of each parameter around `policy`.
        options: See `Options`.

    Example:
        >>> import jax, admjax as adm
        >>> regulator, ps = adm.problems.simple_regulator(), adm.policy_search
        >>> found = ps.cross_entropy(regulator, ps.LinearGaussian(0.0), key=jax.random.key(0))
        >>> round(float(found.policy.gain))
        -1
    """
    method = _CrossEntropy(
        *episode_sizes(problem, episodes, steps),
        *population_sizes(samples, elites, least=2),
        as_real("initial_sd", initial_sd, above=0),
    )
    return train(method, problem, policy, key, iterations, options)


class _CrossEntropy(PopulationSearch):
    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (theta, policy_of), (key, draw_key) = as_vector(state.policy), jax.random.split(key)
        order, score, status = self._ranked(problem, policy_of, state.memory, key)
        best = state.memory[order[: self.elites]]
        mean = best.mean(0, keepdims=True)
        if self.elites > len(theta):
            # Mixing the elites' offsets gives their covariance, even a singular one.
            mixes = jax.random.normal(draw_key, (self.samples, self.elites), theta.dtype)
            population = mean + dot(mixes, best - mean) / math.sqrt(self.elites)
        else:
            population = around(mean, best.std(0, keepdims=True), draw_key, self.samples)
        return State(policy_of(mean[0]), memory=population), score, status
