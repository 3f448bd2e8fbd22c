"""What the searches share: ranking a round's candidates on the same noise."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...core import Problem
from ...core._errors import as_count
from ...core._iteration import Status
from .._training.experience import Scalar, Score, score_of
from .._training.training import Episodic, State
from .._training.vectors import as_vector, shared_returns

Population = Float[Array, "sample parameter"]


class Search(Episodic):
    """A method that only ranks candidates."""

    hidden = ()
    needs_log_prob = False

    def _ranked(
        self, problem: Problem, policy_of: Any, candidates: Array, key: PRNGKeyArray
    ) -> tuple[Array, Score, Status]:
        """The candidates' indices from the best down, and the best one's score."""
        fresh = self._episodes(problem, key)
        returns, lengths, status = shared_returns(fresh, policy_of, candidates, may_overflow=True)
        order = jnp.argsort(-returns.mean(1), stable=True)
        return order, score_of(returns[order[0]], lengths[order[0]]), status


class PopulationSearch(Search):
    """A search whose memory is a population, which its elites replace."""

    samples: int = eqx.field(static=True)
    elites: int = eqx.field(static=True)
    initial_sd: Scalar

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        theta, _ = as_vector(policy)
        return State(policy, memory=around(theta[None], self.initial_sd, key, self.samples))


def population_sizes(samples: int, elites: int | None, least: int = 1) -> tuple[int, int]:
    samples = as_count("samples", samples, least=2)
    elites = max(samples // 5, least) if elites is None else as_count("elites", elites, least=least)
    if elites > samples:
        raise ValueError(f"elites is {elites}, but there are only {samples} samples.")
    return samples, elites


def around(centres: Population, sd: Array, key: PRNGKeyArray, samples: int) -> Population:
    noise = jax.random.normal(key, (samples, centres.shape[1]), centres.dtype)
    return centres + sd.astype(centres.dtype) * noise
