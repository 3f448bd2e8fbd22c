"""What a policy meets on a problem, kept step by step for learning."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random.threefry import Words, key_words
from ...core import Problem
from ...core._interfaces import Policy, as_agent
from ...core._iteration import Status
from ...core._pytrees import stored_as
from ...core._simulation import Interaction, Visit, collect, first_failure, substreams

Scalar = Float[Array, ""]


class Experience(NamedTuple):
    """Steps in order, usually with the episode as a first axis.

    Attributes:
        time: The step's place in its episode.
        ended: Whether the episode terminated or was cut here.
        taken: Whether the step happened. Those that pad an episode are harmless, and pay 0.
    """

    observation: PyTree
    available: Bool[Array, "*episode step a"] | None
    action: Array
    reward: Float[Array, "*episode step"]
    next_observation: PyTree
    time: Int[Array, "*episode step"]
    terminated: Bool[Array, "*episode step"]
    ended: Bool[Array, "*episode step"]
    taken: Bool[Array, "*episode step"]


@stored_as("policy_search.Score")
class Score(NamedTuple):
    """How well some episodes went: the mean discounted return, and the mean length."""

    value: Scalar
    standard_error: Scalar
    length: Scalar | None


class Episodes(eqx.Module):
    """Fresh episodes, padded to `steps`. Every policy meets the same random numbers in them."""

    problem: Problem
    key: PRNGKeyArray
    count: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def streams(self) -> Words:
        """The random stream of each. They are those of `rollout` with the same key."""
        return substreams(key_words(self.key), self.count)

    def run_one(self, policy: Policy, stream: Words) -> tuple[Experience, Status]:
        """One episode. It stops at a failure, and is differentiable along its path."""
        loop = Interaction(self.problem, as_agent(policy))
        times = jnp.arange(self.steps, dtype=jnp.int32)
        first = loop.start(stream, loop.init(stream))

        def record(_: None, visit: Visit) -> tuple[None, Experience]:
            taken = visit.taken & visit.status.running
            return None, as_experience(loop, visit._replace(taken=taken))

        noise = loop.noise_at(stream, times, first.memory)
        last, _, seen = collect(
            loop, first, noise, times, cap=self.steps, fold=record, idle_from=first.episode
        )
        return seen, last.status

    def run(self, policy: Policy) -> tuple[Experience, Score, Status]:
        """All the episodes, their score, and the first failure among them."""
        seen, statuses = jax.vmap(lambda stream: self.run_one(policy, stream))(self.streams())
        score = score_of(discounted_return(seen, self.problem.gamma), seen.taken.sum(-1))
        return seen, score, first_failure(statuses)


def log_probs(policy: Any, steps: Any) -> Float[Array, " step"]:
    """The log-probability of each step's `action`, given its `observation` and `available`."""
    return jax.vmap(policy.log_prob)(steps.observation, steps.action, steps.available)


def discounts(seen: Experience, gamma: Scalar) -> Float[Array, "*episode step"]:
    """`gamma**time` for each step that was taken, and 0 for the rest."""
    return jnp.where(seen.taken, jnp.asarray(gamma, seen.reward.dtype) ** seen.time, 0)


def discounted_return(seen: Experience, gamma: Scalar) -> Float[Array, "*episode"]:
    """The return of each padded episode."""
    return (discounts(seen, gamma) * seen.reward).sum(-1)


def sums_to_go(
    terms: Float[Array, "*episode step"], ended: Bool[Array, "*episode step"], decay: Scalar
) -> Float[Array, "*episode step"]:
    """`sum_l decay**l * terms[t + l]`, up to the end of each step's episode."""

    def add(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = step[0] + jnp.where(step[1], 0, decay * later).astype(terms.dtype)
        return total, total

    by_step = jnp.moveaxis(terms, -1, 0), jnp.moveaxis(ended, -1, 0)
    _, sums = lax.scan(add, jnp.zeros_like(terms[..., 0]), by_step, reverse=True)
    return jnp.moveaxis(sums, 0, -1)


def score_of(returns: Array, lengths: Array, counted: Array | None = None) -> Score:
    """The score of the `counted` episodes, or of all. One episode has an infinite error."""
    count = returns.size if counted is None else counted.sum()
    spread = lax.stop_gradient(returns).var(where=counted)
    error = jnp.where(count > 1, jnp.sqrt(spread / (count - 1)), jnp.inf).astype(returns.dtype)
    return Score(returns.mean(where=counted), error, lengths.mean(where=counted, dtype=error.dtype))


def as_experience(loop: Interaction, visit: Visit) -> Experience:
    step = visit.transition
    return Experience(
        observation=step.observation,
        available=loop.available(visit.before.state),
        action=step.action,
        reward=jnp.where(visit.taken, step.reward, 0),
        next_observation=step.next_observation,
        time=visit.before.time,
        terminated=step.terminated,
        ended=step.terminated | step.truncated | ~visit.taken,
        taken=visit.taken,
    )
