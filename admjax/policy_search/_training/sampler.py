"""Gathering the steps of an iteration, from fresh episodes or from streams that run on."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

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
# The discount below which the rest of an episode hardly counts.
_NEGLIGIBLE = 0.01


class Streams(NamedTuple):
    """Episodes under way, their returns so far and their caps.

    Attributes:
        score: That of the last episodes to end, or NaN.
    """

    positions: Position
    earned: Float[Array, " episode"]
    caps: Int[Array, " episode"]
    score: Score


class Sampler(eqx.Module):
    """Gathers steps: from running streams if there is a critic, and else from fresh episodes."""

    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    cap: int = eqx.field(static=True)
    recurrent: bool = eqx.field(static=True)
    cuts_early: bool = eqx.field(static=True)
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
        recurrent: bool = False,
    ) -> None:
        self.cap = episode_cap(problem, episode_steps, "episode_steps")
        self.recurrent = recurrent
        self.cuts_early = recurrent and episode_steps is None and problem.horizon is None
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
        # Episodes of one length would stay in step, and each batch would hold only one part of
        # them. So first episodes are cut after different numbers of batches, and are not scored.
        batches = -(-self._cap(loop) // self.steps)
        caps = self.steps * (batches - jnp.arange(self.episodes, dtype=jnp.int32) % batches)
        streams = Streams(positions, jnp.zeros(self.episodes, loop.dtype), caps, nothing)
        space = policy.summary_space if self.recurrent else None
        return first_critic(self.critic, problem, critic_key, space=space), streams

    def gather(
        self, problem: Problem, policy: Any, streams: Streams | None, key: PRNGKeyArray
    ) -> tuple[Experience, Streams | None, Score, Status]:
        """The steps, and the streams after them. A stream restarts at a termination or at `cap`."""
        if streams is None:
            seen, score, status = Episodes(problem, key, self.episodes, self.steps).run(policy)
            return seen, None, score, status

        loop = Interaction(problem, as_agent(policy))
        times, cap = jnp.arange(self.steps, dtype=jnp.int32), self._cap(loop)

        def record(earned: Scalar, visit: Visit) -> tuple[Scalar, tuple[Experience, Scalar]]:
            seen = as_experience(loop, visit)
            earned += loop.gamma**seen.time * seen.reward
            return jnp.where(seen.ended, 0, earned), (seen, earned)

        def walk(first: Position, earned: Scalar, own_cap: Array, stream: Words) -> Any:
            noise, limit = loop.noise_at(stream, times, first.memory), jnp.minimum(own_cap, cap)
            return collect(
                loop, first, noise, times, cap=limit, total=earned, fold=record, resets=True
            )

        words = substreams(key_words(key), self.episodes)
        positions, earned, (seen, sums) = jax.vmap(walk)(*streams[:3], words)
        whole = seen.terminated | (seen.time + 1 >= cap)
        score = select(whole.any(), score_of(sums, seen.time + 1, whole), streams.score)
        later = Streams(positions, earned, jnp.where(seen.ended.any(1), cap, streams.caps), score)
        return seen, later, score, first_failure(positions.status)

    def _cap(self, loop: Interaction) -> Int[Array, ""]:
        """The most steps in an episode of a stream."""
        if not self.cuts_early:
            return jnp.int32(self.cap)
        # A blank memory is met only at a start, and those steps weigh most in the value.
        felt = -math.log(_NEGLIGIBLE) / abs(jnp.log(lax.stop_gradient(loop.gamma)))
        return jnp.clip(jnp.ceil(felt), self.steps, self.cap).astype(jnp.int32)
