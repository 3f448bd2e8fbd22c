"""A genetic algorithm (book, section 10.3)."""

from typing import Any, Unpack

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from ...core import Problem
from ...core._errors import as_real
from .._training.experience import Scalar
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.vectors import as_vector
from .ranking import PopulationSearch, around, population_sizes


def genetic_search(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 30,
    episodes: int = 16,
    steps: int | None = None,
    samples: int = 50,
    elites: int | None = None,
    initial_sd: ArrayLike = 1.0,
    sd: ArrayLike = 0.25,
    **options: Unpack[Options],
) -> Training:
    """Keep the best policy, and fill each generation with random elites plus noise of `sd`.

    This is the book's section 10.3. The first generation is `policy` with noise of `initial_sd`.
    The other arguments are those of `cross_entropy`.
    """
    method = _Genetic(
        *episode_sizes(problem, episodes, steps),
        *population_sizes(samples, elites),
        as_real("initial_sd", initial_sd, least=0),
        as_real("sd", sd, least=0),
    )
    return train(method, problem, policy, key, iterations, options)


class _Genetic(PopulationSearch):
    sd: Scalar

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (_, policy_of), keys = as_vector(state.policy), jax.random.split(key, 3)
        order, score, status = self._ranked(problem, policy_of, state.memory, keys[0])
        best = state.memory[order[0]]
        parents = state.memory[order[jax.random.randint(keys[1], (self.samples,), 0, self.elites)]]
        children = around(parents, self.sd, keys[2], self.samples).at[0].set(best)
        return State(policy_of(best), memory=children), score, status
