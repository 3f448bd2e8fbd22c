"""Search with no gradient (book, chapter 10). The candidates of a round share their noise."""

import dataclasses
import math
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._numerics.arrays import dot, is_traced
from ..core import Problem
from ..core._errors import as_count, as_real, raise_if
from ..core._iteration import Status
from ._training.experience import Scalar, Score, score_of
from ._training.training import (
    Episodic,
    Options,
    State,
    Training,
    episode_sizes,
    train,
    train_to_state,
)
from ._training.vectors import along_axes, as_vector, shared_returns

Population = Float[Array, "sample parameter"]
Outcome = tuple[State, Score, Status]


def hooke_jeeves(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    episodes: int = 32,
    steps: int | None = None,
    step_size: ArrayLike = 1.0,
    shrink: ArrayLike = 0.5,
    tol: ArrayLike = 1e-2,
    max_iterations: int = 1000,
    **options: Unpack[Options],
) -> Training:
    """Move to the best policy one step along an axis or, if none is better, shrink the step.

    This is the book's section 10.2. Every round meets the same random numbers. It stops once the
    step is at most `tol`, and fails if that takes more than `max_iterations`; with `throw=False`,
    `converged` tells. The other arguments are those of `cross_entropy`.
    """
    method = _HookeJeeves(
        *episode_sizes(problem, episodes, steps),
        as_real("step_size", step_size, above=0),
        as_real("shrink", shrink, above=0, most=1),
        as_real("tol", tol, above=0),
    )
    max_iterations = as_count("max_iterations", max_iterations)
    result, last = train_to_state(method, problem, policy, key, max_iterations, options)
    unfinished = ~method.is_done(last)
    if options.get("throw", True):
        advice = f"after {max_iterations} iterations, still above tol. Raise max_iterations."
        raise_if(unfinished, lambda size: f"The step is {size:g} {advice}", last.memory[0])
    result = dataclasses.replace(result, failed=result.failed | unfinished, converged=~unfinished)
    if is_traced(result):
        return result
    rows = max(int(result.iterations), 1)
    history = jax.tree.map(lambda x: x[:rows] if eqx.is_array(x) else x, result.history)
    return dataclasses.replace(result, history=history)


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
        *_population_sizes(samples, elites),
        as_real("initial_sd", initial_sd, least=0),
        as_real("sd", sd, least=0),
    )
    return train(method, problem, policy, key, iterations, options)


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
        *_population_sizes(samples, elites, least=2),
        as_real("initial_sd", initial_sd, above=0),
    )
    return train(method, problem, policy, key, iterations, options)


def _population_sizes(samples: int, elites: int | None, least: int = 1) -> tuple[int, int]:
    samples = as_count("samples", samples, least=2)
    elites = max(samples // 5, least) if elites is None else as_count("elites", elites, least=least)
    if elites > samples:
        raise ValueError(f"elites is {elites}, but there are only {samples} samples.")
    return samples, elites


class Search(Episodic):
    """A method that only ranks candidates."""

    hidden = ()
    needs_log_prob = False

    def _ranked(
        self, problem: Problem, policy_of: Any, candidates: Array, key: PRNGKeyArray
    ) -> tuple[Array, Score, Status]:
        """The candidates' indices from the best down, and the best one's score."""
        returns, lengths, status = shared_returns(
            problem, policy_of, candidates, key, self.episodes, self.steps, may_overflow=True
        )
        order = jnp.argsort(-returns.mean(1), stable=True)
        return order, score_of(returns[order[0]], lengths[order[0]]), status


class _HookeJeeves(Search):
    step_size: Scalar
    shrink: Scalar
    tol: Scalar

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy, memory=(self.step_size, key))

    def is_done(self, state: State) -> Bool[Array, ""]:
        return state.memory[0] <= self.tol

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (theta, policy_of), (size, key) = as_vector(state.policy), state.memory

        def moved(index: Array) -> Any:
            return policy_of(along_axes(theta, size, index))

        indices = jnp.arange(2 * len(theta) + 1)
        order, score, status = self._ranked(problem, moved, indices, key)
        smaller = jnp.where(order[0] == 0, size * self.shrink, size).astype(size.dtype)
        return State(moved(order[0]), memory=(smaller, key)), score, status


class _Breeding(Search):
    """A search whose memory is a population, which its elites replace."""

    samples: int = eqx.field(static=True)
    elites: int = eqx.field(static=True)
    initial_sd: Scalar

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        theta, _ = as_vector(policy)
        return State(policy, memory=_around(theta[None], self.initial_sd, key, self.samples))


class _Genetic(_Breeding):
    sd: Scalar

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (_, policy_of), keys = as_vector(state.policy), jax.random.split(key, 3)
        order, score, status = self._ranked(problem, policy_of, state.memory, keys[0])
        best = state.memory[order[0]]
        parents = state.memory[order[jax.random.randint(keys[1], (self.samples,), 0, self.elites)]]
        children = _around(parents, self.sd, keys[2], self.samples).at[0].set(best)
        return State(policy_of(best), memory=children), score, status


class _CrossEntropy(_Breeding):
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
            population = _around(mean, best.std(0, keepdims=True), draw_key, self.samples)
        return State(policy_of(mean[0]), memory=population), score, status


def _around(centres: Population, sd: Array, key: PRNGKeyArray, samples: int) -> Population:
    noise = jax.random.normal(key, (samples, centres.shape[1]), centres.dtype)
    return centres + sd.astype(centres.dtype) * noise
