"""Leaf values and bounds: the forms in which they may be given."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ...core import Agent, FiniteProblem, Problem, TimedPolicy
from ...core._interfaces import FunctionPolicy, Policy, as_agent
from ...core._pytrees import as_function
from ...filters._interface import on_beliefs
from ...models._checks import as_array
from .beliefs import BeliefMDP

# A number, a table by state, or a function of the state.
Values = ArrayLike | Sequence[Any] | Callable[[Any], Any]

# Bounds often come from a solver, so they may be off by this share of the values.
_BOUND_TOLERANCE = 1e-3


def as_values(name: str, given: Values, model: Problem, *shapes: tuple[int, ...]) -> Any:
    """A checked array or a callable pytree. Each state's entry has one of these `shapes`."""
    if isinstance(model, BeliefMDP):
        given = model.as_values(name, given)
    if callable(given):
        return as_function(name, given)
    table = as_array(name, given)
    tables = [(model.n_states, *shape) for shape in shapes if isinstance(model, FiniteProblem)]
    if table.shape not in tables and (table.shape != () or () not in shapes):
        forms = ["a number"] * (() in shapes) + [f"a table of shape {shape}" for shape in tables]
        raise ValueError(
            f"{name} must be {' or '.join([*forms, 'a function of the state'])}, "
            f"not an array of shape {table.shape}."
        )
    if not is_traced(table) and np.isnan(table).any():
        where = f" at state {np.argwhere(np.isnan(table))[0, 0]}" if table.ndim else ""
        raise ValueError(f"{name} is NaN{where}.")
    return to_device(table, float_dtype(model.gamma))


def value_of(name: str, values: Any, state: PyTree, dtype: Any, *shapes: tuple[int, ...]) -> Array:
    """The entry of `as_values` for one state."""
    if not callable(values):
        return values[state] if values.ndim else values
    value = jnp.asarray(values(state), dtype)
    # A network with one output gives a vector of one number.
    value = value[0] if value.shape == (1,) and (1,) not in shapes else value
    if value.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must return an array of shape {wanted}, not {value.shape}.")
    return value


def exceeds(
    value: Float[Array, ""], bound: Float[Array, ""], size: Float[Array, ""]
) -> Bool[Array, ""]:
    """Whether a value shows an upper bound to be false, where the search meets this `size`."""
    return value > bound + _BOUND_TOLERANCE * jnp.maximum(abs(bound), size)


def as_policy(name: str, policy: Policy, horizon: int | None = None) -> Agent:
    """The agent that a planner follows inside its model. Only a `horizon` tells it the time."""
    agent = on_beliefs(policy) if hasattr(policy, "action") else as_agent(policy)
    if isinstance(agent, TimedPolicy) and agent.horizon != horizon:
        raise ValueError(
            f"{name} is a TimedPolicy for {agent.horizon} steps, which needs a model with that "
            "horizon."
        )
    if type(agent) is FunctionPolicy:
        return FunctionPolicy(as_function(name, agent.function))
    return agent
