"""A batch of steps with advantages, and the objectives that it gives nearby policies."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.control import select
from ...core import Problem
from ...core._errors import as_count, as_real
from ...core._iteration import Status
from ...core._simulation import Position, first_failure
from . import critic as _critic
from .experience import (
    Experience,
    Scalar,
    Score,
    advance,
    discounts,
    first_positions,
    score_of,
    sums_to_go,
    whole_episodes,
)
from .policies import StochasticPolicy
from .training import episode_cap

Samples = Float[Array, " sample"]

_STREAM_STEPS = 64


class Batch(NamedTuple):
    """Steps in one flat axis.

    Attributes:
        log_prob: Of the action, under the policy that took it.
        target: What the critic should say.
        weight: The step's weight in a mean. It is 0 for padding, and the weights average 1.
    """

    observation: PyTree
    available: Any
    action: Array
    time: Int[Array, " sample"]
    log_prob: Samples
    advantage: Samples
    target: Samples | None
    weight: Samples


class Streams(NamedTuple):
    """Episodes under way, and their returns so far. `score` is of the last to end, or NaN."""

    positions: Position
    earned: Float[Array, " episode"]
    score: Score


class Sampler(eqx.Module):
    """Gathers a batch: from running streams if there is a critic, and else from fresh episodes."""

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
        self.episodes, self.lam = (
            as_count("episodes", episodes),
            as_real("lam", lam, least=0, most=1),
        )
        self.critic = None if critic is False else critic
        if self.critic is None:
            self.steps = self.cap if steps is None else episode_cap(problem, steps)
            self.steps = self.steps if episode_steps is None else min(self.steps, self.cap)
            gamma = problem.gamma if gamma is None else gamma
        else:
            self.steps = _STREAM_STEPS if steps is None else as_count("steps", steps)
        self.gamma = _critic.critic_gamma(problem, gamma)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> tuple[Any, Streams | None]:
        """The first critic and streams."""
        if self.critic is None:
            return None, None
        critic_key, key = jax.random.split(key)
        positions, earned = first_positions(problem, policy, key, self.episodes)
        nothing = Score(*jnp.full(3, jnp.nan, earned.dtype))
        critic = _critic.first_critic(self.critic, problem, critic_key)
        return critic, Streams(positions, earned, nothing)

    def gather(
        self, problem: Problem, policy: Any, critic: Any, streams: Streams | None, key: PRNGKeyArray
    ) -> tuple[Batch, Any, Streams | None, Score, Status]:
        """A batch, the critic rescaled to its targets, and the streams after it."""
        if streams is None:
            seen, score, status = whole_episodes(problem, policy, key, self.episodes, self.steps)
            return episode_batch(policy, seen, self.gamma), critic, streams, score, status

        positions, earned, (seen, sums) = advance(
            problem, policy, *streams[:2], key, self.steps, self.cap
        )
        score = select(seen.ended.any(), score_of(sums, seen.time + 1, seen.ended), streams.score)
        batch, critic = self.critic_batch(policy, critic, seen)
        return (
            batch,
            critic,
            Streams(positions, earned, score),
            score,
            first_failure(positions.status),
        )

    def critic_batch(self, policy: Any, critic: Any, seen: Experience) -> tuple[Batch, Any]:
        """A batch with standardised generalised advantages, and the rescaled critic."""
        values, advantages = _critic.advantages(critic, seen, self.gamma, self.lam)
        targets = values + advantages
        batch = as_batch(policy, seen, standardised(advantages, seen), targets)
        return batch, _critic.rescaled(critic, targets, seen)


def episode_batch(policy: Any, seen: Experience, gamma: Scalar) -> Batch:
    """A batch whose advantage is `gamma**t G_t`, less its mean over the episodes still running."""
    to_go = discounts(seen, gamma) * sums_to_go(seen.reward, seen.ended, gamma)
    baseline = to_go.sum(0) / jnp.maximum(seen.taken.sum(0), 1)
    return as_batch(policy, seen, to_go - baseline[None], None)


def as_batch(policy: Any, seen: Experience, advantage: Array, target: Array | None) -> Batch:
    """Steps by episode as one flat batch. Nothing in it depends on a policy that is varied."""
    weight = seen.taken * (seen.taken.size / jnp.maximum(seen.taken.sum(), 1))
    parts = seen.observation, seen.available, seen.action, seen.time, None, advantage, target
    batch = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), Batch(*parts, weight))  # pyright: ignore[reportArgumentType]
    return batch._replace(
        log_prob=log_probs(policy, batch), weight=batch.weight.astype(advantage.dtype)
    )


def standardised(advantages: Array, seen: Experience) -> Array:
    """With mean 0 and, unless they differ by rounding alone, standard deviation 1."""
    count = jnp.maximum(seen.taken.sum(), 1)
    centred = jnp.where(seen.taken, advantages - advantages.sum() / count, 0)
    spread = jnp.sqrt((centred**2).sum() / count) + 1e-5 * abs(advantages).max()
    return centred / jnp.where(spread > 0, spread, 1)


def log_probs(policy: Any, steps: Any) -> Samples:
    """The log-probability of each step's `action`, given its `observation` and `available`."""
    return jax.vmap(policy.log_prob)(steps.observation, steps.action, steps.available)


def ratios(policy: Any, batch: Batch) -> Samples:
    """How much likelier `policy` makes each action than the policy that took it."""
    return jnp.exp(_log_ratios(log_probs(policy, batch), batch))


def ratios_and_entropies(policy: Any, batch: Batch) -> tuple[Samples, Samples]:
    """Both from one pass. The entropy of a policy that has only `log_prob` is an estimate."""
    if not isinstance(policy, StochasticPolicy):
        log_ratio = _log_ratios(log_probs(policy, batch), batch)
        return jnp.exp(log_ratio), -jnp.exp(log_ratio) * (log_ratio + batch.log_prob)

    def both(observation: PyTree, action: Array, available: Any) -> tuple[Scalar, Scalar]:
        distribution = policy.distribution(observation, available)
        return distribution.log_prob(action), distribution.entropy()

    log_prob, entropy = jax.vmap(both)(batch.observation, batch.action, batch.available)
    return jnp.exp(_log_ratios(log_prob, batch)), entropy


def divergences(old: Any, new: Any, batch: Batch) -> Samples:
    """`KL(old, new)` at each step or, for a policy that has only `log_prob`, an estimate of it."""
    if isinstance(old, StochasticPolicy):
        return jax.vmap(lambda *at: old.kl(new, *at))(batch.observation, batch.available)
    log_ratio = _log_ratios(log_probs(new, batch), batch)
    return jnp.expm1(log_ratio) - log_ratio


def _log_ratios(log_prob: Samples, batch: Batch) -> Samples:
    return jnp.where(batch.weight > 0, log_prob - batch.log_prob, 0)
