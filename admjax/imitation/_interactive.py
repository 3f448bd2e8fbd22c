"""Cloning an expert who can be asked about any state (book, sections 18.2 and 18.3)."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._numerics.random import sampling
from ..core import Agent, Discrete, Problem, Spec, Transition, Uniform
from ..core._errors import as_count, as_real
from ..core._interfaces import Available, Key, Policy, as_agent, require_one_agent
from ..core._iteration import Status
from ..core._pytrees import like, stored_as
from ..core._simulation import Interaction, check_timed_policy
from ..policy_search import Options, Training
from ..policy_search._training import (
    Experience,
    Method,
    Optimizer,
    Scalar,
    Score,
    State,
    episode_cap,
    train,
    whole_episodes,
)
from ..rl._analysis import Logs
from ._cloning import Cloner
from ._demonstrations import Examples, read


def dagger(
    problem: Problem,
    expert: Policy,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    demonstrations: Logs | None = None,
    iterations: int = 10,
    episodes: int = 10,
    steps: int | None = None,
    updates: int = 1000,
    batch_size: int = 256,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Run the learner, let the expert label its states, and clone all labels so far (18.2).

    Args:
        problem: Any problem. Its rewards serve only to fill `history`.
        expert: Any policy that `rollout` takes.
        policy: An `Agent` with `log_prob` to start from; by default `default_policy`'s.
        key: The source of all randomness.
        demonstrations: Steps to clone first. Without them the expert acts in the first round.
        iterations: The number of rounds.
        episodes: The episodes in each.
        steps: The cap on an episode's length: by default the horizon, or 500.
        updates: The gradient steps in each round. A table is fitted exactly.
        batch_size: As in `behavioral_cloning`, like `learning_rate` and `optimizer`.
        options: See `policy_search.Options`.

    Example:
        >>> import jax, admjax as adm
        >>> drone, key = adm.problems.delivery_drone(), jax.random.key(0)
        >>> policy = adm.imitation.dagger(drone, [0, 1], key=key, steps=20).policy
        >>> policy.logits.argmax(1).tolist()
        [0, 1]
    """
    lesson = _Lesson(problem, expert, iterations, episodes, steps)
    given = None if demonstrations is None else read(problem, demonstrations).examples
    method = _Dagger(lesson, Cloner(updates, batch_size, learning_rate, optimizer), given)
    return train(method, problem, policy, key, iterations, options)


def smile(
    problem: Problem,
    expert: Policy,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    beta: ArrayLike = 0.2,
    iterations: int = 10,
    episodes: int = 30,
    steps: int | None = None,
    updates: int = 1000,
    batch_size: int = 256,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Hand control from the expert to a mixture of clones, a share at a time (section 18.3).

    Round `k` runs the mixture so far and clones only that round's labels. The clone gets the
    weight `beta (1 - beta)**(k - 1)`, and the rest stays with the expert until the end. The result
    draws a clone at every step, by `policy.weights` from the stack `policy.components`.

    The other arguments are those of `dagger`.
    """
    lesson = _Lesson(problem, expert, iterations, episodes, steps)
    cloner = Cloner(updates, batch_size, learning_rate, optimizer)
    method = _Smile(lesson, cloner, as_real("beta", beta, above=0, most=1))
    return train(method, problem, policy, key, iterations, options)


@stored_as("imitation.Mixture")
class Mixture(Agent):
    """At each step, one of a stack of memoryless policies, drawn by `weights`."""

    components: Any
    weights: Float[Array, " component"]

    def component(self, index: ArrayLike) -> Any:
        """One of the policies."""
        return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, self.components)

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        return self.component(0).init(key, spec)

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), Key()

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        drawn = self.component(sampling.pick(self.weights, noise[0]))
        return drawn.act(noise[1], memory, observation, available)

    def log_prob(self, observation: Any, action: ArrayLike, available: Available = None) -> Scalar:
        """The log-probability, or log-density, of `action`."""
        each = eqx.filter_vmap(lambda one: one.log_prob(observation, action, available))
        return jax.nn.logsumexp(each(self.components) + jnp.log(self.weights))


class _Guided(Agent):
    """The expert's action with probability `share`, and else the learner's."""

    expert: Agent
    learner: Agent
    share: Scalar

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        return self.expert.init(key, spec), self.learner.init(key, spec)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        return self.expert.begin(key, memory[0], observation), memory[1]

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), Key(), Key()

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        advice, remembered = self.expert.act(noise[1], memory[0], observation, available)
        action, _ = self.learner.act(noise[2], memory[1], observation, available)
        advice = jnp.asarray(advice)
        if advice.shape != action.shape:
            raise ValueError(f"The expert's action has shape {advice.shape}, not {action.shape}.")
        if available is None:
            sound = jnp.isfinite(advice).all()
        else:
            sound = (available & (jnp.arange(len(available)) == advice)).any()
        # Bad advice is taken, so that the loop reports it.
        return jnp.where((noise[0] < self.share) | ~sound, advice, action), (remembered, memory[1])

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        return self.expert.update(key, memory[0], transition), memory[1]


class _Lesson(eqx.Module):
    """Episodes in which the expert labels every state."""

    expert: Agent
    rounds: int = eqx.field(static=True)
    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def __init__(
        self, problem: Problem, expert: Any, rounds: int, episodes: int, steps: int | None
    ) -> None:
        require_one_agent(problem, "Imitation")
        self.expert = as_agent(expert)
        self.rounds, self.episodes = as_count("iterations", rounds), as_count("episodes", episodes)
        self.steps = episode_cap(problem, steps)
        check_timed_policy(self.expert, self.steps)

    def gather(
        self, problem: Problem, learner: Agent, share: Scalar, key: PRNGKeyArray
    ) -> tuple[Examples, Score, Status]:
        key, label_key = jax.random.split(key)
        guided = _Guided(self.expert, learner, share)
        seen, score, status = whole_episodes(problem, guided, key, self.episodes, self.steps)
        label = functools.partial(self._labels, Interaction(problem, self.expert).spec)
        labels = jax.vmap(label)(seen, jax.random.split(label_key, self.episodes))
        examples = Examples(seen.observation, labels, seen.available, seen.taken)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), examples), score, status

    def _labels(self, spec: Spec, seen: Experience, key: PRNGKeyArray) -> Array:
        """The expert follows the episode from its start, as it may have a memory."""
        keys = jax.random.split(key, (self.steps + 1, 2))
        first = self.expert.begin(
            keys[0, 0], self.expert.init(keys[0, 1], spec), seen.observation[0]
        )
        offered_next = jax.tree.map(lambda mask: jnp.append(mask[1:], mask[-1:], 0), seen.available)

        def follow(memory: PyTree, inputs: Any) -> tuple[PyTree, Array]:
            step, offered, keys = inputs
            label, memory = self.expert.act(keys[0], memory, step.observation, step.available)
            moved = step.observation, step.action, step.reward, step.next_observation, offered
            transition = Transition(*moved, step.terminated, step.ended & ~step.terminated)
            label = jnp.asarray(label, step.action.dtype)
            return self.expert.update(keys[1], memory, transition), label

        return lax.scan(follow, first, (seen, offered_next, keys[1:]))[1]


class _Dagger(Method):
    lesson: _Lesson
    cloner: Cloner
    given: Examples | None

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        actions, size = problem.action_space, self.lesson.episodes * self.lesson.steps
        rows, dtype = self.lesson.rounds * size, Interaction(problem, policy).dtype
        observations, labels = (
            jnp.zeros((rows, *space.shape), jnp.int32 if isinstance(space, Discrete) else dtype)
            for space in (problem.observation_space, actions)
        )
        masks = jnp.ones((rows, actions.n), bool) if isinstance(actions, Discrete) else None
        kept = Examples(observations, labels, masks, jnp.zeros(rows, bool))
        if self.given is not None:
            kept = jax.tree.map(lambda *parts: jnp.concatenate(parts), kept, self.given)
            policy, _ = self.cloner.fit(policy, self.given, key)
        return State(policy, None, (kept, jnp.int32(0)))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        (kept, done), (key, fit_key) = state.memory, jax.random.split(key)
        share = ((done == 0) & (self.given is None)).astype(float)
        new, score, status = self.lesson.gather(problem, state.policy, share, key)
        kept = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, done * len(new), 0),
            kept,
            like(new, kept),
        )
        policy, _ = self.cloner.fit(state.policy, kept, fit_key)
        return State(policy, None, (kept, done + 1)), score, status


class _Smile(Method):
    lesson: _Lesson
    cloner: Cloner
    beta: Scalar

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        copies = eqx.filter_vmap(lambda: policy, axis_size=self.lesson.rounds)()
        return State(Mixture(copies, self._weights(1)), None, jnp.int32(0))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        mixture, done, (key, fit_key) = state.policy, state.memory, jax.random.split(key)
        new, score, status = self.lesson.gather(problem, mixture, (1 - self.beta) ** done, key)
        clone, _ = self.cloner.fit(mixture.component(jnp.maximum(done - 1, 0)), new, fit_key)
        components = jax.tree.map(
            lambda stack, one: stack.at[done].set(one) if eqx.is_array(stack) else stack,
            mixture.components,
            clone,
        )
        return State(Mixture(components, self._weights(done + 1)), None, done + 1), score, status

    def _weights(self, count: ArrayLike) -> Float[Array, " component"]:
        order = jnp.arange(self.lesson.rounds)
        weights = jnp.where(order < count, (1 - self.beta) ** order, 0)
        return weights / weights.sum()
