"""Testing a policy on fresh episodes while it trains."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ..._numerics.arrays import float_dtype, stop_gradients
from ..._numerics.xla.programs import filter_jit
from ...core import Problem
from ...core._errors import as_count
from ...core._interfaces import as_agent
from ...core._simulation import mean_and_error, run_episodes
from .results import Evaluations, Options, Training

_EPISODES = 100


class Evaluator(eqx.Module):
    """Plays so many `episodes` after every few iterations."""

    every: int = eqx.field(static=True)
    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    @classmethod
    def of(cls, options: Options, steps: int) -> Self | None:
        """The one that the options ask for, if any."""
        episodes = as_count("evaluation_episodes", options.get("evaluation_episodes", _EPISODES))
        every = options.get("evaluate_every")
        return None if every is None else cls(as_count("evaluate_every", every), episodes, steps)

    def if_due(
        self, problem: Problem, policy: Any, key: PRNGKeyArray, iteration: Int[Array, ""]
    ) -> tuple[Evaluations, Bool[Array, ""]]:
        """A row, which is NaN unless a test is due, and whether one of its episodes failed."""
        dtype, members = float_dtype(problem.gamma), jnp.arange(self.episodes, dtype=jnp.int32)
        problem, agent = stop_gradients((problem, as_agent(policy)))

        def test() -> tuple[Array, Array]:
            own = jax.random.fold_in(key, iteration)
            (returns, lengths, *_), statuses = run_episodes(
                members, problem, agent, own, self.steps, False, False
            )
            row = *mean_and_error(problem, agent, returns), lengths.mean(dtype=dtype)
            return jnp.array(row, dtype), statuses.failed.any()

        # Runs under `vmap` share their iteration, so this stays a branch.
        nothing = jnp.full(3, jnp.nan, dtype), jnp.bool_(False)
        row, failed = lax.cond(iteration % self.every == 0, test, lambda: nothing)
        return Evaluations(iteration, *row), failed

    def kept(self, result: Training, begin: int) -> Training:
        """With only the rows that were due, of those for each iteration after `begin`."""
        numbers = begin + 1 + np.arange(len(result.history.value))
        rows = _taken(result.evaluations, np.flatnonzero(numbers % self.every == 0))
        return dataclasses.replace(result, evaluations=rows)


def blanked_after(completed: Int[Array, ""], tests: Evaluations) -> Evaluations:
    """With NaN for the tests that came after a run had failed."""
    scores = tests.value, tests.standard_error, tests.length
    sound = tests.iteration <= completed
    return Evaluations(tests.iteration, *(jnp.where(sound, x, jnp.nan) for x in scores))


@filter_jit
def _taken(tests: Evaluations, rows: Any) -> Evaluations:
    return jax.tree.map(lambda leaf: leaf[rows], tests)
