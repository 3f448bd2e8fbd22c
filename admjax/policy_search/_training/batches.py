"""What PPO and TRPO share: a batch of steps with advantages, and the critic's passes over it."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import scan_modules
from ...core import Discrete, Problem, Uniform
from ...core._errors import as_count, as_real
from ...core._interfaces import from_key
from . import critic as _critic
from .experience import Experience, Scalar, discounts, log_probs, sums_to_go
from .policies import StochasticPolicy
from .recurrent import Recall
from .sampler import Sampler
from .training import Method, Outcome, State
from .updates import Optimizer, Rates, ascend, first_state

Samples = Float[Array, " sample"]
# A policy or a critic, with its optimiser's state.
Learner = tuple[Any, PyTree]

# Advantages are only as good as the critic, so it learns faster than the policy.
CRITIC_RATES = Rates(1e-2, 1e-2)


class Batch(NamedTuple):
    """Steps in one flat axis or, for a recurrent policy, in a row for each stream.

    Attributes:
        log_prob: Of the action, under the policy that took it.
        target: What the critic should say.
        weight: The step's weight in a mean. It is 0 for padding, and the weights average 1.
        memory: What a recurrent policy remembered at the start of each row.
    """

    observation: PyTree
    available: Any
    action: Array
    time: Int[Array, " sample"]
    log_prob: Samples
    advantage: Samples
    target: Samples | None
    weight: Samples
    memory: Recall | None = None

    def flat(self) -> "Batch":
        """The rows, one after another."""
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), self._replace(memory=None))

    def memoryless(self, policy: Any) -> tuple[Any, "Batch"]:
        """The part of a policy that needs no memory, and the flat steps as that part sees them."""
        if self.memory is None:
            return policy, self
        summaries = jax.vmap(policy._along)(self.memory, self)
        return policy.head, self._replace(observation=summaries).flat()

    def log_ratios(self, log_prob: Samples) -> Samples:
        """How much likelier `log_prob` makes each action than the policy that took it, as a log."""
        return jnp.where(self.weight > 0, log_prob - self.log_prob, 0)


class Passes(eqx.Module):
    """Several passes over a batch, each in shuffled minibatches."""

    epochs: int = eqx.field(static=True)
    minibatches: int = eqx.field(static=True)

    def __init__(self, epochs: int, minibatches: int) -> None:
        self.epochs = as_count("epochs", epochs)
        self.minibatches = as_count("minibatches", minibatches)

    def run(
        self,
        step: Callable[[Learner, Batch], Learner],
        learner: Learner,
        batch: Batch,
        key: PRNGKeyArray,
    ) -> Learner:
        """Apply `step` to each minibatch in turn."""
        size = len(batch.weight)
        if self.minibatches > size:
            unit = "steps" if batch.memory is None else "episodes, each of which is kept whole"
            raise ValueError(f"minibatches is {self.minibatches}, but a batch has {size} {unit}.")

        if self.minibatches == 1:
            return scan_modules(lambda x, _: (step(x, batch), None), learner, None, self.epochs)[0]

        def take_step(learner: Learner, rows: Int[Array, " sample"]) -> tuple[Learner, None]:
            return step(learner, jax.tree.map(lambda leaf: take(leaf, rows), batch)), None

        # Where the sizes do not divide, a few steps are used twice.
        grid = self.minibatches, math.ceil(size / self.minibatches)
        orders = jax.vmap(lambda key: _shuffled(key, *grid))(jax.random.split(key, self.epochs))
        return scan_modules(take_step, learner, orders.reshape(-1, grid[1]) % size)[0]


class Bonus(eqx.Module):
    """The weight of the entropy in an iteration: `lasting + extra * fading**iteration`."""

    lasting: Scalar
    extra: Scalar
    fading: Scalar

    def __init__(
        self, problem: Problem, given: ArrayLike | None, hidden: bool = False, fading: float = 0.9
    ) -> None:
        # Where the state is hidden, a risky action fails until the policy has learned from its
        # history when that pays, so it must be kept from giving the action up. The entropy of real
        # actions has no limit, and a large weight would widen them for ever.
        explores = hidden and given is None
        extra = explores and isinstance(problem.action_space, Discrete)
        self.lasting = as_real("entropy_weight", 0.01 * explores if given is None else given)
        self.extra, self.fading = as_real("extra", float(extra)), as_real("fading", fading)

    def at(self, iteration: Int[Array, ""]) -> Scalar:
        """The weight in this iteration."""
        return self.lasting + self.extra * self.fading**iteration


class Batched(Method):
    """A method that learns from one batch in each iteration.

    Its memory is the states of both optimisers with the count of iterations, and the streams.
    """

    sampler: Sampler
    passes: Passes
    optimizer: Optimizer | None
    critic_optimizer: Optimizer
    bonus: Bonus

    @abc.abstractmethod
    def _improved(self, actor: Learner, batch: Batch, weight: Scalar, key: PRNGKeyArray) -> Learner:
        """The policy after learning from a batch, with this `weight` on its entropy."""

    def is_recurrent(self) -> bool:
        return self.sampler.recurrent

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        critic, streams = self.sampler.start(problem, policy, key)
        moved = None if self.optimizer is None else first_state(self.optimizer, policy)
        fitted = None if critic is None else first_state(self.critic_optimizer, critic)
        return State(policy, critic, ((moved, fitted, jnp.int32(0)), streams))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (moments, streams), (key, order_key) = state.memory, jax.random.split(key)
        seen, later, score, status = self.sampler.gather(problem, state.policy, streams, key)
        memory = None
        if self.sampler.recurrent:
            fresh = jax.vmap(state.policy._blank, axis_size=self.sampler.episodes)
            memory = fresh(None) if streams is None else streams.positions.memory
        policy, critic, moments = self.learn(*state[:2], moments, seen, order_key, memory)
        return State(policy, critic, (moments, later)), score, status

    def learn(
        self,
        policy: Any,
        critic: Any,
        moments: PyTree,
        seen: Experience,
        key: PRNGKeyArray,
        memory: Recall | None = None,
    ) -> tuple[Any, Any, PyTree]:
        """The policy, the critic and the optimisers' states, after learning from these steps."""
        (moved, fitted, done), gamma = moments, self.sampler.gamma
        head, observations = policy, seen.observation
        if memory is not None:
            head, seen = policy.head, jax.vmap(policy._summarised)(memory, seen)
        if critic is None:
            rows = _as_rows(seen, _episode_advantages(seen, gamma), None)
        else:
            values, advantages = _critic.advantages(critic, seen, gamma, self.sampler.lam)
            targets = values + advantages
            rows = _as_rows(seen, _standardised(advantages, seen), targets)
            critic = _critic.rescaled(critic, targets, seen)
        flat = rows.flat()
        own = flat = flat._replace(log_prob=log_probs(head, flat))
        if memory is not None:
            log_prob = flat.log_prob.reshape(seen.time.shape)
            own = rows._replace(observation=observations, log_prob=log_prob, memory=memory)
        # One loop for both is slower on a CPU, where XLA then hands each step between threads.
        policy, moved = self._improved((policy, moved), own, self.bonus.at(done), key)
        if critic is not None:
            critic, fitted = self.passes.run(self._step_critic, (critic, fitted), flat, key)
        return policy, critic, (moved, fitted, done + 1)

    def _step_critic(self, learner: Learner, part: Batch) -> Learner:
        def objective(critic: Any) -> Scalar:
            errors = _critic.values(critic, part.time, part.observation) - jnp.asarray(part.target)
            return -(part.weight * _critic.half_squares(critic, errors)).mean()

        return ascend(self.critic_optimizer, *learner, objective)


def surrogate(policy: Any, batch: Batch, entropy_weight: Scalar) -> Scalar:
    """The mean of `r A` and the weighted entropy."""
    policy, batch = batch.memoryless(policy)
    ratio, entropy = ratios_and_entropies(policy, batch)
    return (batch.weight * (ratio * batch.advantage + entropy_weight * entropy)).mean()


def ratios_and_entropies(policy: Any, batch: Batch) -> tuple[Samples, Samples]:
    """Both from one pass. The entropy of a policy that has only `log_prob` is an estimate."""
    if not isinstance(policy, StochasticPolicy):
        log_ratio = batch.log_ratios(log_probs(policy, batch))
        return jnp.exp(log_ratio), -jnp.exp(log_ratio) * (log_ratio + batch.log_prob)

    def both(observation: PyTree, action: Array, available: Any) -> tuple[Scalar, Scalar]:
        distribution = policy.distribution(observation, available)
        return distribution.log_prob(action), distribution.entropy()

    log_prob, entropy = jax.vmap(both)(batch.observation, batch.action, batch.available)
    return jnp.exp(batch.log_ratios(log_prob)), entropy


def _episode_advantages(seen: Experience, gamma: Scalar) -> Float[Array, "episode step"]:
    """`gamma**t G_t`, less its mean over the episodes still running."""
    to_go = discounts(seen, gamma) * sums_to_go(seen.reward, seen.ended, gamma)
    return to_go - (to_go.sum(0) / jnp.maximum(seen.taken.sum(0), 1))[None]


def _as_rows(seen: Experience, advantage: Array, target: Array | None) -> Batch:
    """A batch with a row for each episode, and as yet no `log_prob`."""
    weight = seen.taken * (seen.taken.size / jnp.maximum(seen.taken.sum(), 1))
    parts: Any = seen.observation, seen.available, seen.action, seen.time, None, advantage, target
    return Batch(*parts, weight=weight.astype(advantage.dtype))


def _standardised(advantages: Array, seen: Experience) -> Array:
    """With mean 0 and, unless they differ by rounding alone, standard deviation 1."""
    count = jnp.maximum(seen.taken.sum(), 1)
    centred = jnp.where(seen.taken, advantages - advantages.sum() / count, 0)
    spread = jnp.sqrt((centred**2).sum() / count) + 1e-5 * abs(advantages).max()
    return centred / jnp.where(spread > 0, spread, 1)


def _shuffled(key: PRNGKeyArray, rows: int, columns: int) -> Int[Array, "rows columns"]:
    """A random permutation, by shifting each row and each column of a grid a few times.

    Sorting random numbers would take a sixth of PPO's time on a CPU.
    """
    declared = [(Uniform(rows), Uniform(columns))] * 3
    row, column = jnp.indices((rows, columns), jnp.int32)
    for along, down in from_key(declared, key, jnp.float32):
        column = (column + take((along * columns).astype(jnp.int32), row)) % columns
        row = (row + take((down * rows).astype(jnp.int32), column)) % rows
    return row * columns + column
