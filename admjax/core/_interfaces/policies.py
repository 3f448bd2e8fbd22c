"""Policies that need no learning, and the forms in which a policy may be given."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import array_module, float_dtype, floats_as_arrays, is_traced, to_device
from ..._numerics.random import sampling
from .._errors.arguments import counted, is_distribution
from .._pytrees.stored import stored_as
from .agent import Agent, Available, Spec
from .noise import Key, Normal, choice_noise
from .spaces import Box, Discrete, Space

Policy = Agent | ArrayLike | Sequence[Any] | Callable[[PRNGKeyArray, Any], Any]

# What a table gives where it has no valid entry. The loop reports it.
NO_ACTION = -1


class RandomPolicy(Agent):
    """Uniform over the available actions; on a `Box`, as `Box.sample`.

    Args:
        space: The actions, by default the problem's. A `Box` may be narrower than the problem's.
            `log_prob` needs it where there is no mask.
    """

    space: Space | None = None

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        own, met = self.space, spec.action_space
        if own is None:
            return met
        boxes = isinstance(own, Box) and isinstance(met, Box)
        if not (own.shape == met.shape if boxes else own == met):
            raise ValueError(f"The policy draws from {own}, but the problem's actions are {met}.")
        return own

    def noise(self, memory: PyTree) -> PyTree:
        return Normal(memory.shape) if isinstance(memory, Box) else choice_noise(memory.n)

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: Array
    ) -> tuple[Array, PyTree]:
        if isinstance(memory, Box):
            return memory._from_normal(noise), memory
        available = jnp.ones(memory.n, bool) if available is None else jnp.asarray(available)
        # Where the problem has no mask, the compiler keeps only the first of these.
        unmasked, masked = sampling.below(len(available), noise), sampling.any_of(available, noise)
        return jnp.where(available.all(), unmasked, masked), memory

    def log_prob(
        self, observation: PyTree, action: Array, available: Available = None
    ) -> Float[Array, ""]:
        """The log-probability, or in a `Box` the log density, of `action`."""
        if isinstance(self.space, Box):
            return self.space._log_density(action)
        if available is None:
            if self.space is None:
                raise ValueError("With no mask, log_prob needs RandomPolicy(problem.action_space).")
            return jnp.log(jnp.where(self.space.contains(action), 1 / self.space.n, 0))
        available = jnp.asarray(available)
        return _log_prob(available / available.sum(), action)


class TablePolicy(Agent):
    """The policy that a table `actions[s]` or `probabilities[s, a]` stands for."""

    table: Int[Array, " s"] | Float[Array, "s a"]

    def __init__(self, table: ArrayLike | Sequence[Any]) -> None:
        self.table = _as_table(table, ("state",))

    def init(self, key: PRNGKeyArray, spec: Spec) -> None:
        check_table_fits(self.table.shape, spec)

    def noise(self, memory: PyTree) -> PyTree:
        return _noise_of(self.table)

    def choose(
        self, memory: PyTree, observation: Array, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], PyTree]:
        return _action_of(self.table, observation, noise), memory

    def log_prob(self, observation: Array, action: Array, available: Available) -> Float[Array, ""]:
        """The log-probability of `action`."""
        return _log_prob(self.table[observation], action)


class TimedPolicy(Agent):
    """A table for each step of an episode: `actions[t, s]` or `probabilities[t, s, a]`.

    Time counts from 0 at the episode's start. The memory is the time.
    """

    table: Int[Array, "t s"] | Float[Array, "t s a"]

    def __init__(self, table: ArrayLike | Sequence[Any]) -> None:
        self.table = _as_table(table, ("step", "state"))

    @property
    def horizon(self) -> int:
        """The number of steps that the policy covers."""
        return self.table.shape[-3 if jnp.issubdtype(self.table.dtype, jnp.floating) else -2]

    def init(self, key: PRNGKeyArray, spec: Spec) -> Int[Array, ""]:
        check_table_fits(self.table.shape[1:], spec)
        return jnp.int32(0)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> Int[Array, ""]:
        return jnp.int32(0)

    def noise(self, memory: PyTree) -> PyTree:
        return _noise_of(self.table)

    def choose(
        self, memory: Int[Array, ""], observation: Array, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        action = _action_of(self.table, observation, noise, memory)
        return jnp.where(memory < self.horizon, action, NO_ACTION), memory + 1

    def log_prob(
        self, observation: Array, action: Array, available: Available, *, time: ArrayLike
    ) -> Float[Array, ""]:
        """The log-probability of `action` at this step of an episode."""
        return _log_prob(self.table[time, observation], action)


@stored_as("core.FunctionPolicy")
class FunctionPolicy(Agent):
    """The policy that a function `(key, observation) -> action` stands for."""

    function: Callable[[PRNGKeyArray, Any], Any]

    def noise(self, memory: PyTree) -> PyTree:
        return Key()

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PRNGKeyArray
    ) -> tuple[Any, PyTree]:
        try:
            return self.function(noise, observation), memory
        except TypeError as error:
            error.add_note("A function that stands for a policy takes (key, observation).")
            raise


def as_agent(policy: Policy) -> Agent:
    """The agent that a table, a function or an agent stands for."""
    if isinstance(policy, Agent):
        return policy
    if isinstance(policy, type):
        raise TypeError(f"The policy is the class {policy.__name__}; call it to make an instance.")
    if not callable(policy):
        _refuse_lookalike(policy)
        return TablePolicy(policy)
    if isinstance(policy, jax.tree_util.Partial | eqx.Partial):
        return FunctionPolicy(floats_as_arrays(policy))
    return FunctionPolicy(policy)


def _refuse_lookalike(given: Any) -> None:
    """Say what to pass in place of something that holds a policy, or is part of one."""
    if isinstance(given, Sequence | int | float) or hasattr(given, "__array__"):
        return
    hint = "Give an Agent, a table by state, or a function (key, observation) -> action."
    if hasattr(type(given), "policy") or "policy" in getattr(given, "__dict__", ()):
        hint = "Pass its .policy."
    elif hasattr(given, "act"):
        hint = "Make it a subclass of admjax.Agent."
    elif hasattr(given, "correct"):
        hint = "To act on its belief, use filters.BeliefAgent(filter, policy) or a planner."
    raise TypeError(f"This {type(given).__name__} is not a policy. {hint}")


def _noise_of(table: Array) -> PyTree:
    return choice_noise(table.shape[-1] if jnp.issubdtype(table.dtype, jnp.floating) else 1)


def _action_of(table: Array, observation: Array, noise: Array, *time: Array) -> Int[Array, ""]:
    entry = table[*time, observation]
    known = Discrete(table.shape[len(time)]).contains(observation)
    if entry.ndim == 0:
        return jnp.where(known, entry, NO_ACTION)
    return jnp.where(known & is_distribution(entry), sampling.pick(entry, noise), NO_ACTION)


def _log_prob(entry: Array, action: ArrayLike) -> Float[Array, ""]:
    """From a table's entry for one observation. An action that does not exist has no chance."""
    if entry.ndim == 0:
        return jnp.log((entry == action).astype(float))
    return jnp.log(jnp.where(Discrete(len(entry)).contains(action), entry[action], 0))


def _as_table(given: Any, axes: tuple[str, ...]) -> Array:
    table = array_module(given).asarray(given)
    whole = jnp.issubdtype(table.dtype, jnp.integer) or table.dtype == bool
    if whole and table.ndim == len(axes):
        return to_device(table, jnp.int32)
    if table.ndim != len(axes) + 1 or not (whole or jnp.issubdtype(table.dtype, jnp.floating)):
        index = ", ".join(axes)
        labelled = table.dtype.kind == "U"
        hint = " Give each label's index, as in mdp.actions.index(label)." if labelled else ""
        raise ValueError(
            f"A policy table is integer actions[{index}] or probabilities[{index}, action], "
            f"but this is {type(given).__name__} with shape {table.shape} and type {table.dtype}."
            + hint
        )
    if not is_traced(table):
        for where in np.argwhere(~is_distribution(table))[:1]:
            place = ", ".join(f"{axis} {index}" for axis, index in zip(axes, where, strict=True))
            raise ValueError(
                f"The policy's probabilities at {place} must be non-negative and sum to 1, "
                f"but they are {table[tuple(where)]}."
            )
    return to_device(table, float_dtype(given))


def check_table_fits(shape: tuple[int, ...], spec: Spec) -> None:
    """Refuse a table by observation, or by observation and action, that does not fit."""
    observations, actions = spec.observation_space, spec.action_space
    if not isinstance(observations, Discrete) or not isinstance(actions, Discrete):
        raise ValueError("A policy table needs discrete observations and actions.")
    if shape != (observations.n, actions.n)[: len(shape)]:
        hint = (
            " A table has a row for each observation, which in an MDP is the state. A POMDP hides "
            "its state, so run a table by state on pomdp.mdp, or use pomdps.qmdp(pomdp).policy, "
            "which acts on a belief."
        )
        raise ValueError(
            f"The policy table has shape {shape}, but the problem has "
            f"{counted(observations.n, 'observation')} and {counted(actions.n, 'action')}."
            + (hint if shape[0] != observations.n else "")
        )
