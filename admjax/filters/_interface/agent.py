"""Acting on a filter's belief."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from ...core import Agent, Discrete, Spec, Transition
from ...core._errors import counted
from ...core._interfaces import Available, Space, as_agent, blank
from ...core._iteration import FIRST_FAILURE, Status
from ...core._pytrees import as_function, like, stored_as
from .filter import Belief, Failure, Filter, split
from .particles import Particles


@stored_as("filters.Tracked")
class Tracked(NamedTuple):
    """A belief within an episode, and the last step that led to it.

    Saved files hold `fault`: the number of that step's `Failure`, counted from 1, or 0 for none.
    It is -1 if that step ended the episode.
    """

    belief: Belief
    fault: Int[Array, ""]
    action: Array
    observation: Array

    @property
    def has_ended(self) -> Bool[Array, ""]:
        return self.fault < 0


class Tracker(NamedTuple):
    """Keeps a filter's belief up to date for an agent.

    A loop may take idle steps past an episode's end, whose observations fit no belief. It discards
    the memory that they give, so a failure is kept there and raised only when the agent next acts.
    """

    filter: Filter
    throw: bool = True

    def init(self, key: PRNGKeyArray, spec: Spec) -> Tracked:
        """Check that the problem fits the filter's model."""
        model = self.filter.model
        for name in "action", "observation":
            own, met = (outline(getattr(each, f"{name}_space"), name) for each in (model, spec))
            if own != met:
                raise ValueError(f"The filter's model has {own}, but the problem has {met}.")
        blanks = blank(model.action_space), blank(model.observation_space)
        return Tracked(self.filter.init(key), jnp.int32(0), *blanks)

    def begin(self, key: PRNGKeyArray, old: Tracked, observation: Array) -> Tracked:
        """The belief at the start of an episode, with any first reading."""
        starting, reading = split(key, 2)
        new = old._replace(belief=self.filter._start(starting), fault=jnp.int32(0))
        if not self.filter.model.observes_start:
            return new
        return like(self._read(reading, new, None, observation), old)

    def update(self, key: PRNGKeyArray, old: Tracked, transition: Transition) -> Tracked:
        """The belief after a step."""
        action = jnp.asarray(transition.action, old.action.dtype)
        new = like(self._read(key, old, action, transition.next_observation), old)
        return new._replace(fault=jnp.where(transition.terminated, -1, new.fault))

    def belief(self, tracked: Tracked) -> Belief:
        """The belief to act on."""
        least = Failure.IMPOSSIBLE + (not self.throw)
        details = {"action": tracked.action, "observation": tracked.observation}
        self.filter._raise_if_failed(Status(tracked.fault + (FIRST_FAILURE - 1), details), least)
        return tracked.belief

    def _read(self, key: PRNGKeyArray, old: Tracked, action: Any, observation: Array) -> Tracked:
        observation = jnp.asarray(observation, old.observation.dtype)
        step = self.filter._updater(moves=action is not None)
        update = step(key, old.belief, action, observation)
        code = self.filter._checked(update, action, observation)[1].code
        fault = jnp.maximum(code - (FIRST_FAILURE - 1), 0)
        action = jnp.zeros_like(old.action) if action is None else action
        return Tracked(update.belief, fault, action, observation)


@stored_as("filters.Memory")
class Memory(NamedTuple):
    """What an agent that tracks a belief remembers."""

    tracked: Tracked
    inner: PyTree

    @property
    def belief(self) -> Belief:
        """The current belief."""
        return self.tracked.belief


class BeliefAgent(Agent):
    """Tracks a belief with any filter, and acts on it by any policy.

    The problem that it runs on may differ from the filter's model. The memory has the `belief`.

    Args:
        filter: Turns the agent's actions and observations into a belief.
        agent: A function `(key, belief) -> action`, an agent whose observation is the belief, or a
            policy with a method `action(belief)`, such as `pomdps.AlphaVectorPolicy`.
        throw: Whether an impossible observation raises a `RuntimeError`. Otherwise the agent goes
            on from its prediction.
    """

    filter: Filter
    agent: Agent
    throw: bool = eqx.field(static=True)

    def __init__(self, filter: Filter, agent: Any, *, throw: bool = True) -> None:
        if not isinstance(filter, Filter):
            raise TypeError(f"BeliefAgent needs a filter first, not {type(filter).__name__}.")
        self.filter, self.agent, self.throw = filter, on_beliefs(agent), bool(throw)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        own, inner = split(key, 2)
        shown = dataclasses.replace(spec, observation_space=self._shown_space())
        return Memory(self._tracker.init(own, spec), self.agent.init(inner, shown))

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        own, inner = split(key, 2)
        tracked = self._tracker.begin(own, memory.tracked, observation)
        return Memory(tracked, self.agent.begin(inner, memory.inner, self._shown(tracked.belief)))

    def act(
        self, key: PRNGKeyArray, memory: Memory, observation: PyTree, available: Available
    ) -> tuple[Any, Memory]:
        belief = self._shown(self._tracker.belief(memory.tracked))
        action, inner = self.agent.act(key, memory.inner, belief, available)
        return action, memory._replace(inner=inner)

    def update(self, key: PRNGKeyArray, memory: Memory, transition: Transition) -> Memory:
        own, inner = split(key, 2)
        tracked = self._tracker.update(own, memory.tracked, transition)
        before, after = self._shown(memory.belief), self._shown(tracked.belief)
        believed = transition._replace(observation=before, next_observation=after)
        return Memory(tracked, self.agent.update(inner, memory.inner, believed))

    def policy(self, memory: Memory) -> Agent:
        """The same filter, with what the inner agent has learned."""
        return eqx.tree_at(lambda whole: whole.agent, self, self.agent.policy(memory.inner))

    def _shown(self, belief: Belief) -> PyTree:
        """What the inner agent observes of a belief."""
        return belief

    def _shown_space(self) -> Space:
        return self.filter._belief_space()

    @property
    def _tracker(self) -> Tracker:
        return Tracker(self.filter, self.throw)


@stored_as("filters.ByAction")
class _ByAction(Agent):
    """Shows a policy that would track a belief of its own the one that is observed."""

    rule: Any

    def choose(
        self, memory: PyTree, observation: Belief, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        if isinstance(observation, Particles) and hasattr(self.rule, "pomdp"):
            observation = observation.histogram(self.rule.pomdp.n_states)
        return self.rule.action(observation), memory


def on_beliefs(policy: Any) -> Agent:
    """The agent whose observation is a belief."""
    if callable(getattr(policy, "action", None)):
        return _ByAction(policy)
    if isinstance(policy, Agent | type):
        return as_agent(policy)
    if not callable(policy):
        raise TypeError(
            "A policy on beliefs is a function (key, belief) -> action or an agent, not "
            f"{type(policy).__name__}."
        )
    return as_agent(as_function("policy", policy))


def outline(space: Space, noun: str) -> str:
    """What a model and a problem must agree on, such as `3 actions`."""
    return counted(space.n, noun) if isinstance(space, Discrete) else f"real {space.shape} {noun}s"
