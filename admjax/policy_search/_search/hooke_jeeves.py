"""Hooke-Jeeves local search (book, section 10.2)."""

import dataclasses
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from ..._numerics.arrays import is_traced
from ...core import Problem
from ...core._errors import as_count, as_real
from .._training.experience import Scalar
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.vectors import along_axes, as_vector
from .ranking import Search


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
    result = train(method, problem, policy, key, max_iterations, options)
    if is_traced(result):
        return result
    rows = max(int(result.iterations), 1)
    history = jax.tree.map(lambda x: x[:rows] if eqx.is_array(x) else x, result.history)
    return dataclasses.replace(result, history=history)


class _HookeJeeves(Search):
    step_size: Scalar
    shrink: Scalar
    tol: Scalar

    refuses = "evaluate_every", "pause_after", "resume"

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
        status = status._replace(details=status.details | {"step": smaller})
        return State(moved(order[0]), memory=(smaller, key)), score, status
