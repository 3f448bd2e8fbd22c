"""Gathering the steps of an iteration, from fresh episodes or from streams that run on."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._numerics.control import select
from ..._numerics.random.threefry import Words, key_words
from ...core import Problem
from ...core._errors import as_count, as_real
from ...core._interfaces import as_agent
from ...core._iteration import Status
from ...core._simulation import Interaction, Position, Visit, collect, first_failure, substreams
from .critic import critic_gamma, first_critic
from .experience import Episodes, Experience, Scalar, Score, as_experience, score_of
from .training import episode_cap

_STREAM_STEPS = 64


class Streams(NamedTuple):
    """Episodes under way, and their returns so far. `score` is of the last to end, or NaN."""

    positions: Position
    earned: Float[Array, " episode"]
    score: Score


class Sampler(eqx.Module):
    """Gathers steps: from running streams if there is a critic, and else from fresh episodes."""

    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    cap: int = eqx.field(static=True)
    critic: Any
    gamma: Scalar
    lam: Scalar

    def __init__(
        self,
        problem: Problem,
        critic: Any,
        episodes: int,
        steps: int | None,
        episode_steps: int | None,
        gamma: ArrayLike | None,
        lam: ArrayLike,
    ) -> None:
        self.cap = episode_cap(problem, episode_steps, "episode_steps")
        self.episodes = as_count("episodes", episodes)
        self.lam = as_real("lam", lam, least=0, most=1)
        self.critic = None if critic is False else critic
        if self.critic is None:
            self.steps = self.cap if steps is None else episode_cap(problem, steps)
            self.steps = self.steps if episode_steps is None else min(self.steps, self.cap)
            gamma = problem.gamma if gamma is None else gamma
        else:
            self.steps = _STREAM_STEPS if steps is None else as_count("steps", steps)
        self.gamma = critic_gamma(problem, gamma)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> tuple[Any, Streams | None]:
        """The first critic and streams."""
        if self.critic is None:
            return None, None
        critic_key, key = jax.random.split(key)
        loop = Interaction(problem, as_agent(policy))
        begin = jax.vmap(lambda stream: loop.start(stream, loop.init(stream)))
        positions = begin(substreams(key_words(key), self.episodes))
        nothing = Score(*jnp.full(3, jnp.nan, loop.dtype))
        streams = Streams(positions, jnp.zeros(self.episodes, loop.dtype), nothing)
        return first_critic(self.critic, problem, critic_key), streams

    def gather(
        self, problem: Problem, policy: Any, streams: Streams | None, key: PRNGKeyArray
    ) -> tuple[Experience, Streams | None, Score, Status]:
        """The steps, and the streams after them. A stream restarts at a termination or at `cap`."""
        if streams is None:
            seen, score, status = Episodes(problem, key, self.episodes, self.steps).run(policy)
            return seen, None, score, status

        loop = Interaction(problem, as_agent(policy))
        times = jnp.arange(self.steps, dtype=jnp.int32)

        def record(earned: Scalar, visit: Visit) -> tuple[Scalar, tuple[Experience, Scalar]]:
            seen = as_experience(loop, visit)
            earned += loop.gamma**seen.time * seen.reward
            return jnp.where(seen.ended, 0, earned), (seen, earned)

        def walk(first: Position, earned: Scalar, stream: Words) -> Any:
            noise = loop.noise_at(stream, times, first.memory)
            return collect(
                loop, first, noise, times, cap=self.cap, total=earned, fold=record, resets=True
            )

        words = substreams(key_words(key), self.episodes)
        positions, earned, (seen, sums) = jax.vmap(walk)(streams.positions, streams.earned, words)
        score = select(seen.ended.any(), score_of(sums, seen.time + 1, seen.ended), streams.score)
        return seen, Streams(positions, earned, score), score, first_failure(positions.status)
