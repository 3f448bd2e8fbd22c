"""What a policy meets on a problem, kept step by step for learning."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.control import select
from ..._numerics.random.threefry import Words
from ...core import Problem
from ...core._interfaces import Policy, as_agent
from ...core._pytrees import like, stored_as
from ...core._simulation import Episode, Interaction, Mishap, first_mishap, worst_mishap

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


class Position(NamedTuple):
    """Where one stream of episodes stands, and what its present episode has earned."""

    episode: Episode
    memory: PyTree
    mishap: Mishap
    earned: Scalar


def episode_streams(problem: Problem, policy: Policy, key: PRNGKeyArray, episodes: int) -> Words:
    """The random stream of each episode. They are those of `rollout` with the same key."""
    members = jnp.arange(episodes, dtype=jnp.int32)
    return Interaction(problem, as_agent(policy)).streams(key, members)


def one_episode(
    problem: Problem, policy: Policy, stream: Words, steps: int
) -> tuple[Experience, Mishap]:
    """An episode padded to `steps`. It stops at a mishap, and is differentiable along its path."""
    loop = Interaction(problem, as_agent(policy))
    first = _start(loop, stream)

    def step(carry: tuple[Position, Array], inputs: Any) -> tuple[Any, Experience]:
        (old, running), (noise, time) = carry, inputs
        # An idle step is discarded, but one from the last state could put NaN in the gradient.
        at = old._replace(episode=select(running, old.episode, first.episode))
        new, seen = _step(loop, at, noise, time == steps - 1)
        seen = seen._replace(
            reward=jnp.where(running, seen.reward, 0), ended=seen.ended | ~running, taken=running
        )
        return (select(running, new, old), ~seen.ended & (new.mishap.kind == 0)), seen

    times = jnp.arange(steps, dtype=jnp.int32)
    noise = jax.vmap(lambda time: loop.noise(stream, time, first.memory))(times)
    running = ~jnp.asarray(problem.is_terminal(first.episode.state), bool)
    (last, _), seen = lax.scan(step, (first, running), (noise, times))
    return seen, last.mishap


def whole_episodes(
    problem: Problem, policy: Policy, key: PRNGKeyArray, episodes: int, steps: int
) -> tuple[Experience, Score, Mishap]:
    """Fresh episodes of at most `steps`, their score, and the first mishap among them."""
    run = functools.partial(one_episode, problem, policy, steps=steps)
    seen, mishaps = jax.vmap(run)(episode_streams(problem, policy, key, episodes))
    score = score_of(discounted_return(seen, problem.gamma), seen.taken.sum(-1))
    return seen, score, worst_mishap(mishaps)[1]


def first_positions(problem: Problem, policy: Policy, key: PRNGKeyArray, episodes: int) -> Position:
    """The start of this many streams, for `advance`."""
    start = functools.partial(_start, Interaction(problem, as_agent(policy)))
    return jax.vmap(start)(episode_streams(problem, policy, key, episodes))


def advance(
    problem: Problem,
    policy: Policy,
    positions: Position,
    key: PRNGKeyArray,
    steps: int,
    cap: int,
) -> tuple[Position, Experience, Float[Array, "episode step"]]:
    """Take `steps` in each stream, restarting an episode that terminates or reaches `cap`.

    The last result is the discounted return of each step's episode so far.
    """
    loop = Interaction(problem, as_agent(policy))

    def step(old: Position, noise: Any) -> tuple[Position, tuple[Experience, Scalar]]:
        new, seen = _step(loop, old, noise, old.episode.time + 1 >= cap)
        earned = old.earned + loop.gamma**seen.time * seen.reward
        fresh = Position(*loop.restart(noise, new.memory), new.mishap, jnp.zeros_like(earned))
        return like(select(seen.ended, fresh, new._replace(earned=earned)), old), (seen, earned)

    def walk(first: Position, stream: Words) -> tuple[Position, Any]:
        times = jnp.arange(steps, dtype=jnp.int32)
        noise = jax.vmap(lambda time: loop.noise(stream, time, first.memory))(times)
        return lax.scan(step, first, noise)

    streams = loop.streams(key, jnp.arange(len(positions.earned), dtype=jnp.int32))
    positions, (seen, earned) = jax.vmap(walk)(positions, streams)
    return positions, seen, earned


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


def _start(loop: Interaction, stream: Words) -> Position:
    return Position(*loop.settle(stream, loop.init(stream)), jnp.zeros((), loop.dtype))


def _step(
    loop: Interaction, old: Position, noise: Any, cut: Bool[Array, ""]
) -> tuple[Position, Experience]:
    episode, memory, step, mishap = loop.step(noise, old.episode, old.memory, cut)
    seen = Experience(
        observation=step.observation,
        available=loop._available(old.episode.state),
        action=step.action,
        reward=step.reward,
        next_observation=step.next_observation,
        time=old.episode.time,
        terminated=step.terminated,
        ended=step.terminated | step.truncated,
        taken=jnp.bool_(True),
    )
    return like(Position(episode, memory, first_mishap(old.mishap, mishap), old.earned), old), seen
