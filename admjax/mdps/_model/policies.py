"""Turning any fixed policy into the table that exact evaluation needs, and checking it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._numerics.arrays import stop_gradients
from ..._numerics.xla.barriers import prevent_folding
from ..._numerics.xla.dependence import depends_on_first
from ...core import Agent, FiniteProblem, Problem, Spec, TablePolicy, TimedPolicy
from ...core._errors import is_distribution
from ...core._interfaces import Policy, as_agent
from ...core._iteration import Status
from ...core._pytrees import overrides
from ...models import TimeVaryingMDP
from ...models._mdp import require_finite, state_flags
from ...models._operators import chosen
from .failures import Code
from .model import Model, PolicyTable


def as_table(problem: FiniteProblem | TimeVaryingMDP, policy: Policy) -> PolicyTable | TimedPolicy:
    """`actions[s]`, `probabilities[s, a]`, or a `TimedPolicy`."""
    if not isinstance(problem, TimeVaryingMDP):
        require_finite(problem)
        if overrides(problem, Problem, "observe"):
            raise ValueError("Exact evaluation needs a policy that sees the state. Use rollout.")
    agent, key = as_agent(policy), jax.random.key(0)
    spaces = problem.action_space, problem.observation_space
    memory = agent.init(key, Spec(*spaces, jnp.asarray(problem.gamma, float), problem.horizon))
    if isinstance(agent, TimedPolicy):
        return agent
    if isinstance(agent, TablePolicy):
        return agent.table
    if not isinstance(problem, TimeVaryingMDP):
        return _choices(problem, agent, memory)
    # What an agent does may depend on the actions that each stage offers.
    tables = jax.vmap(lambda stage: _choices(stage, agent, memory))(problem._tables)
    return TimedPolicy(tables[problem._order])


def _choices(problem: FiniteProblem, agent: Agent, memory: object) -> PolicyTable:
    key, states = jax.random.key(0), jnp.arange(problem.n_states, dtype=jnp.int32)
    _, mask = state_flags(problem)
    if (log_prob := getattr(agent, "log_prob", None)) is not None:
        actions = jnp.arange(problem.n_actions, dtype=jnp.int32)
        by_action = jax.vmap(log_prob, (None, 0, None))
        return jnp.exp(jax.vmap(by_action, (0, None, 0))(states, actions, mask))

    def act(key: Array, memory: object, state: Array, available: Array) -> Array:
        action, after = agent.act(key, agent.begin(key, memory, state), state, available)
        unchanged = all(a is b for a, b in zip(*map(jax.tree.leaves, (memory, after)), strict=True))
        if not unchanged or (overrides(agent, Agent, "update") and jax.tree.leaves(memory)):
            raise ValueError(f"{type(agent).__name__} has a memory that changes. Use rollout.")
        action = jnp.asarray(action)
        if action.shape or jnp.issubdtype(action.dtype, jnp.inexact):
            raise ValueError(
                f"An action must be one integer, not {action.dtype}{list(action.shape)}."
            )
        return action.astype(jnp.int32)

    if depends_on_first(lambda key, *rest: act(key, memory, *rest), key, states[0], mask[0]):
        raise ValueError(
            "The policy draws its actions, so exact evaluation needs their probabilities: pass "
            "probabilities[s, a] or an Agent with log_prob, or use rollout."
        )
    return jax.vmap(lambda *rest: act(key, memory, *rest))(states, mask)


def checked_policy(
    model: Model, policy: PolicyTable | TimedPolicy, status: Status, horizon: int | None
) -> tuple[PolicyTable | TimedPolicy, Status]:
    """A policy that is safe to follow for `horizon` steps, and a code if it was not valid."""
    if not isinstance(policy, TimedPolicy):
        return checked_table(model, policy, status)
    check_each = jax.vmap(checked_table, (None, 0, None))
    table, statuses = check_each(model, policy.table[:horizon], status)
    return TimedPolicy(table), jax.tree.map(lambda x: x[jnp.argmax(statuses.code)], statuses)


def checked_table(model: Model, policy: PolicyTable, status: Status) -> tuple[PolicyTable, Status]:
    """The policy with rounded rows renormalised, and any valid action where none counts."""
    available = model.available
    # Where the mask is a constant, XLA would take seconds to fold the search through it.
    fallback = jnp.argmax(prevent_folding(available), 1).astype(jnp.int32)
    if policy.ndim == 1:
        valid = (chosen(policy, model.n_actions) & available).any(1)
        policy = jnp.where(valid, policy, fallback)
    else:
        weights = stop_gradients(policy)
        valid = is_distribution(weights) & (available | (weights == 0)).all(1)
        policy = jnp.where(valid[:, None], policy / jnp.where(valid, weights.sum(1), 1)[:, None], 0)
    valid |= model.terminal
    return policy, status.unless_decided(~valid.all(), Code.BAD_POLICY, state=jnp.argmin(valid))
