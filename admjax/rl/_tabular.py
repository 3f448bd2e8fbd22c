"""What the agents that keep tables share."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype
from .._numerics.xla.programs import filter_jit
from ..core import Agent, Discrete, Spec, Transition
from ..core._errors import as_count, as_real, raise_if, suggestion
from ..core._interfaces import NO_ACTION, Available, choice_noise
from ..core._pytrees import overrides
from ..core._simulation import describe_unforeseen_reward
from ._exploration import GreedyPolicy
from ._schedules import Rate, RateLike, as_rate

Index = Int[Array, ""]
Mask = Bool[Array, " a"]
Table = Float[Array, "s a"]


# Converters of fields. A type checker reads from them what a constructor takes.


def to_rate(name: str) -> Callable[[RateLike], Rate]:
    """For a number from 0 to 1, or a schedule."""
    return functools.partial(as_rate, name)


def to_real(name: str, **bounds: float) -> Callable[[ArrayLike], Array]:
    """For a real number, which is stored as an array."""
    return functools.partial(as_real, name, **bounds)


def as_discount(gamma: ArrayLike | None) -> Array | None:
    """For a discount that replaces the problem's, or `None`."""
    return None if gamma is None else as_real("gamma", gamma, least=0, most=1)


def discount(gamma: Array | None, spec: Spec) -> Array:
    """An agent's own discount or else the problem's, in the problem's precision."""
    return jnp.asarray(spec.gamma if gamma is None else gamma, float_dtype(spec.gamma))


def count_option(name: str, default: int, least: int = 1) -> Any:
    """A static field for a size."""
    converter = functools.partial(as_count, name, least=least)
    return eqx.field(default=default, converter=converter, static=True, kw_only=True)


def choice_option(name: str, *choices: str) -> Any:
    """A static field for one of these words. The first is the default."""

    def checked(word: str) -> str:
        if word not in choices:
            raise ValueError(f"{name} cannot be {word!r}. {suggestion(str(word), choices)}")
        return word

    return eqx.field(default=choices[0], converter=checked, static=True, kw_only=True)


class TabularAgent(Agent):
    """A learner on discrete spaces, whose memory has a `Q` for each state and action."""

    _runs_in_turn: ClassVar[bool] = True

    def noise(self, memory: PyTree) -> PyTree:
        return choice_noise(self._table(memory).shape[-1])

    def choose(
        self, memory: PyTree, observation: ArrayLike, available: Available, noise: PyTree
    ) -> tuple[Index, PyTree]:
        mask = _mask(self._table(memory), available)
        return _chosen(self, memory, jnp.asarray(observation), mask, noise)

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        step = _as_arrays(self._table(memory), transition)
        n_states, n_actions = self._table(memory).shape
        states, actions = Discrete(n_states), Discrete(n_actions)
        known = states.contains(step.observation) & states.contains(step.next_observation)
        valid = known & actions.contains(step.action) & jnp.isfinite(step.reward)
        raise_if(~valid, functools.partial(_describe_step, n_states, n_actions), step)
        if (assumed := self._reward_range()) is not None:
            outside = (step.reward < assumed[0]) | (step.reward > assumed[1])
            raise_if(outside, functools.partial(_describe_reward, type(self)), assumed, step)
        return _learned(self, key, memory, step)

    def policy(self, memory: PyTree) -> Agent:
        return GreedyPolicy(memory.Q)

    def _update_in_loop(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        if overrides(self, TabularAgent, "update"):
            return self.update(key, memory, transition)
        return _learned(self, key, memory, _as_arrays(self._table(memory), transition))

    def _table(self, memory: PyTree) -> Table:
        """A part of the memory that shows its sizes and its precision."""
        return memory.Q

    def _shape(self, spec: Spec) -> tuple[int, int]:
        observations, actions = spec.observation_space, spec.action_space
        if not isinstance(observations, Discrete) or not isinstance(actions, Discrete):
            raise ValueError(
                f"{type(self).__name__} needs discrete observations and actions. "
                "For real observations, use GradientQLearning."
            )
        return observations.n, actions.n

    @abc.abstractmethod
    def _choose(self, memory: Any, state: Index, available: Mask, noise: Any) -> tuple[Index, Any]:
        """`choose`, given arrays."""

    @abc.abstractmethod
    def _learn(self, key: PRNGKeyArray, memory: Any, step: Transition) -> Any:
        """`update`, given a valid step of arrays."""


# Compiled, so that an agent that is driven by hand does not trace its loops at every call.
@filter_jit
def _chosen(
    agent: TabularAgent, memory: PyTree, state: Array, available: Mask, noise: PyTree
) -> tuple[Index, PyTree]:
    action, memory = agent._choose(memory, state.astype(jnp.int32), available, noise)
    return jnp.where(Discrete(len(agent._table(memory))).contains(state), action, NO_ACTION), memory


@filter_jit
def _learned(agent: TabularAgent, key: PRNGKeyArray, memory: PyTree, step: Transition) -> PyTree:
    return agent._learn(key, memory, step)


def _mask(table: Table, available: Available) -> Mask:
    n_actions = table.shape[-1]
    mask = jnp.ones(n_actions, bool) if available is None else jnp.asarray(available, bool)
    if mask.shape != (n_actions,):
        raise ValueError(f"The memory is for {n_actions} actions, but the mask is {mask.shape}.")
    return mask


def _as_arrays(table: Table, step: Transition) -> Transition:
    return Transition(
        jnp.asarray(step.observation, jnp.int32),
        jnp.asarray(step.action, jnp.int32),
        jnp.asarray(step.reward, table.dtype),
        jnp.asarray(step.next_observation, jnp.int32),
        _mask(table, step.next_available),
        jnp.asarray(step.terminated, bool),
        jnp.asarray(step.truncated, bool),
    )


def _describe_step(n_states: int, n_actions: int, step: Transition) -> str:
    return (
        f"The step from state {step.observation} with action {step.action} to state "
        f"{step.next_observation} for a reward of {step.reward} is not valid: there are "
        f"{n_states} states and {n_actions} actions, and rewards must be finite."
    )


def _describe_reward(kind: type, assumed: Any, step: Transition) -> str:
    place, action = f"state {step.observation}", f"action {step.action}"
    return describe_unforeseen_reward(kind.__name__, assumed, place, action)
