"""What a policy meets on a problem, kept step by step for learning."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random.threefry import Words, key_words
from ...core import Problem
from ...core._interfaces import Policy, as_agent
from ...core._iteration import Status
from ...core._pytrees import stored_as
from ...core._simulation import Interaction, Position, Visit, collect, first_failure, substreams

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


def one_episode(
    problem: Problem, policy: Policy, stream: Words, steps: int
) -> tuple[Experience, Status]:
    """An episode padded to `steps`. It stops at a failure, and is differentiable along its path."""
    loop, times = Interaction(problem, as_agent(policy)), jnp.arange(steps, dtype=jnp.int32)
    first = loop.start(stream, loop.init(stream))

    def record(_: None, visit: Visit) -> tuple[None, Experience]:
        return None, _as_experience(loop, visit._replace(taken=visit.taken & visit.status.running))

    noise = loop.noise_at(stream, times, first.memory)
    last, _, seen = collect(
        loop, first, noise, times, cap=steps, fold=record, idle_from=first.episode
    )
    return seen, last.status


def episode_streams(key: PRNGKeyArray, episodes: int) -> Words:
    """The random stream of each episode. They are those of `rollout` with the same key."""
    return substreams(key_words(key), episodes)


def whole_episodes(
    problem: Problem, policy: Policy, key: PRNGKeyArray, episodes: int, steps: int
) -> tuple[Experience, Score, Status]:
    """Fresh episodes of at most `steps`, their score, and the first failure among them."""
    run = functools.partial(one_episode, problem, policy, steps=steps)
    seen, statuses = jax.vmap(run)(episode_streams(key, episodes))
    score = score_of(discounted_return(seen, problem.gamma), seen.taken.sum(-1))
    return seen, score, first_failure(statuses)


def first_positions(
    problem: Problem, policy: Policy, key: PRNGKeyArray, episodes: int
) -> tuple[Position, Float[Array, " episode"]]:
    """The start of this many streams, and what their episodes have earned, for `advance`."""
    loop = Interaction(problem, as_agent(policy))
    start = jax.vmap(lambda stream: loop.start(stream, loop.init(stream)))
    return start(episode_streams(key, episodes)), jnp.zeros(episodes, loop.dtype)


def advance(
    problem: Problem,
    policy: Policy,
    positions: Position,
    earned: Float[Array, " episode"],
    key: PRNGKeyArray,
    steps: int,
    cap: int,
) -> tuple[Position, Float[Array, " episode"], tuple[Experience, Float[Array, "episode step"]]]:
    """Take `steps` in each stream, restarting an episode that terminates or reaches `cap`.

    With each step comes the discounted return of its episode so far.
    """
    loop, times = Interaction(problem, as_agent(policy)), jnp.arange(steps, dtype=jnp.int32)

    def record(earned: Scalar, visit: Visit) -> tuple[Scalar, tuple[Experience, Scalar]]:
        seen = _as_experience(loop, visit)
        earned += loop.gamma**seen.time * seen.reward
        return jnp.where(seen.ended, 0, earned), (seen, earned)

    def walk(first: Position, earned: Scalar, stream: Words) -> Any:
        noise = loop.noise_at(stream, times, first.memory)
        return collect(loop, first, noise, times, cap=cap, total=earned, fold=record, resets=True)

    return jax.vmap(walk)(positions, earned, episode_streams(key, len(earned)))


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


def _as_experience(loop: Interaction, visit: Visit) -> Experience:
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
