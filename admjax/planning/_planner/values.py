"""Leaf values and bounds: the forms in which they may be given, and one that any table has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..._numerics.arrays import (
    float_dtype,
    is_traced,
    largest,
    stop_gradients,
    to_device,
    unit_roundoff,
)
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, FiniteProblem, Problem, TimedPolicy
from ...core._errors import name_of, raise_if
from ...core._interfaces import FunctionPolicy, Policy, as_agent, horizon_reward
from ...core._pytrees import as_function
from ...filters._interface import on_beliefs
from ...models._checks import as_array
from ...models._mdp import require_finite
from .beliefs import BeliefMDP
from .dynamics import Children, Dynamics

# A number, a table by state, or a function of the state.
Values = ArrayLike | Sequence[Any] | Callable[[Any], Any]

# Sweeps beyond one for each state, which only a cycle that pays has any use for.
_EXTRA_SWEEPS = 1000
# Bounds often come from a solver, so they may be off by this share of the values.
_BOUND_TOLERANCE = 1e-3


def as_values(name: str, given: Values, model: Problem, *shapes: tuple[int, ...]) -> Any:
    """A checked array or a callable pytree. Each state's entry has one of these `shapes`."""
    if isinstance(model, BeliefMDP):
        given = model.as_values(name, given)
    if callable(given):
        return as_function(name, given)
    table = as_array(name, given)
    tables = (
        [(model.n_states, *shape) for shape in shapes] if isinstance(model, FiniteProblem) else []
    )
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


def may_be_infinite(values: Any) -> bool:
    """Whether the result of `as_values` could mark some states as dead ends."""
    return callable(values) or values.ndim > 0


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
    return (
        FunctionPolicy(as_function(name, agent.function))
        if type(agent) is FunctionPolicy
        else agent
    )


def optimistic_bound(mdp: FiniteProblem) -> Float[Array, " s"]:
    """The value of each state if costs were waived and one could choose among the outcomes.

    `U(s) = max over a and possible s' of max(r, 0) + gamma U(s')`. No policy earns more, over any
    horizon, so it serves as a planner's `upper_bound`. On hex world it is the largest
    `reward * gamma**moves` over the reward tiles. At `gamma=1` it is infinite for a state that can
    reach a cycle that pays.

    Example:
        >>> import admjax as adm
        >>> line = adm.problems.straight_line_hex_world(3)
        >>> [round(u, 2) for u in adm.planning.optimistic_bound(line).tolist()]
        [8.1, 9.0, 10.0, 0.0]
    """
    require_finite(mdp)
    U, invalid = _best_case(stop_gradients(mdp))
    raise_if(
        invalid.any(),
        lambda state: f"The model is not valid at {name_of('state', mdp.states, state)}.",
        invalid.argmax(),
    )
    return U


@filter_jit
def _best_case(mdp: FiniteProblem) -> tuple[Array, Array]:
    dynamics = Dynamics(mdp)
    gamma, limit = dynamics.gamma, mdp.n_states + _EXTRA_SWEEPS

    def children(state: Array) -> Children:
        allowed = dynamics.available(state) & ~dynamics.is_terminal(state)
        return dynamics.children(state, allowed, None)

    def backup(U: Array, state: Array) -> Array:
        probs, states, rewards, _, allowed = children(state)
        returns = jnp.maximum(rewards, 0) + gamma * U[states]
        final = horizon_reward(mdp, state, allowed.any())
        return jnp.maximum(largest(jnp.where(probs > 0, returns, probs)), final)

    def reachable(rise: Array, state: Array) -> Array:
        probs, states, *_ = children(state)
        return jnp.maximum(jnp.where(probs > 0, rise[states], 0).max(), rise[state])

    def raised(rule: Callable[[Array, Array], Array], values: Array) -> tuple[Array, Array]:
        """The values once the rule raises none or the sweeps run out, and their last rise."""

        def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            new = dynamics.for_all_states(functools.partial(rule, carry[0]))
            return new, new - carry[0], carry[2] + 1

        first = values, jnp.ones_like(values), jnp.int32(0)
        return lax.while_loop(lambda c: (c[1] > 0).any() & (c[2] < limit), sweep, first)[:2]

    U, rise = raised(backup, jnp.zeros(mdp.n_states, gamma.dtype))
    # The sweeps rise from below, so each state adds what those that it can reach may still gain.
    rise, _ = raised(reachable, jnp.where(rise > 0, rise + 4 * unit_roundoff(U.dtype) * U, 0))
    rest = jnp.where(rise > 0, gamma * rise / (1 - gamma), 0)
    terminal = jax.vmap(dynamics.is_terminal)(jnp.arange(mdp.n_states, dtype=jnp.int32))
    return jnp.where(terminal, 0, U + rest), jnp.isnan(U) | ~((gamma >= 0) & (gamma <= 1))
