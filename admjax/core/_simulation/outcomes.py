"""Where an action may lead in any problem: its listed outcomes, or a few drawn ones."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.xla.programs import filter_jit
from ..._numerics.xla.tracing import depends_on_first
from .._errors.arguments import is_distribution
from .._interfaces.finite import FiniteProblem, listed_outcomes, settled_outcomes
from .._interfaces.problem import Problem
from .._interfaces.state_types import some_action, state_type
from .._pytrees.subclassing import overrides


class Successors(NamedTuple):
    """Outcomes along the last axis of `probs`. The reward is NaN if they are not valid."""

    probs: Float[Array, "... k"]
    states: PyTree
    rewards: Float[Array, "... k"]
    terminated: Bool[Array, "... k"]


def successors(
    problem: Problem, key: PRNGKeyArray, state: PyTree, action: Array, samples: int | None
) -> Successors:
    """So many draws or, if `samples` is `None`, the outcomes that the problem lists."""
    dtype = float_dtype(problem.gamma)
    if samples is not None:
        keys = jax.random.split(key, samples)
        states, rewards, terminated = jax.vmap(lambda key: problem.step(key, state, action))(keys)
        probs = jnp.full(samples, 1 / samples, dtype)
        return Successors(probs, states, rewards.astype(dtype), terminated.astype(bool))

    if isinstance(problem, FiniteProblem):
        probs, states, rewards = settled_outcomes(problem, state.astype(jnp.int32), action)
        valid = ((probs == 0) | (states >= 0) & (states < problem.n_states)).all()
    else:
        (probs, states, rewards), valid = outcomes_of(problem, state, action), True
    rewards = jnp.where(valid & is_distribution(probs), jnp.where(probs == 0, 0, rewards), jnp.nan)
    return Successors(probs, states, rewards, jax.vmap(problem.is_terminal)(states).astype(bool))


def outcomes_of(problem: Any, state: PyTree, action: Array) -> tuple[Array, PyTree, Array]:
    """`problem.outcomes`, checked to be probabilities, states and rewards along a first axis."""
    if isinstance(problem, FiniteProblem):
        return listed_outcomes(problem, state, action)
    probs, states, rewards = problem.outcomes(state, action)
    dtype = float_dtype(problem.gamma)
    probs, rewards = jnp.asarray(probs, dtype), jnp.asarray(rewards, dtype)
    expected = jax.tree.map(lambda part: (*probs.shape, *jnp.shape(part)), state)
    found = jax.tree.map(jnp.shape, states)
    if probs.ndim != 1 or found != expected or rewards.shape not in ((), probs.shape):
        raise ValueError(
            "outcomes must return probs, states and rewards along one first axis, but their "
            f"shapes are {probs.shape}, {found} and {rewards.shape}."
        )
    return probs, states, jnp.broadcast_to(rewards, probs.shape)


def has_outcomes(problem: Problem) -> bool:
    """Whether the problem has the method `outcomes(state, action)`."""
    return callable(getattr(problem, "outcomes", None))


def lists_outcomes(problem: Problem) -> bool:
    """Whether `outcomes` and `is_terminal` tell all that `step` does."""
    if isinstance(problem, FiniteProblem) or not has_outcomes(problem):
        return has_outcomes(problem)
    announced = overrides(problem, Problem, "is_terminal")
    return announced or not eqx.filter_eval_shape(_may_end, problem, state_type(problem))


def outcome_count(problem: Problem) -> int:
    """How many outcomes the problem lists for an action."""
    return eqx.filter_eval_shape(_some_probs, problem, state_type(problem)).shape[0]


def draws_steps(problem: Problem) -> bool:
    """Whether a step depends on its key."""
    return eqx.filter_eval_shape(_is_random, problem, state_type(problem))


# The functions below are only traced. The `jit` keeps their traces, so asking again is quick.


@filter_jit
def _some_probs(problem: Problem, state: PyTree) -> Array:
    return outcomes_of(problem, state, some_action(problem))[0]


@filter_jit
def _is_random(problem: Problem, state: PyTree) -> bool:
    return depends_on_first(problem.step, jax.random.key(0), state, some_action(problem))


@filter_jit
def _may_end(problem: Problem, state: PyTree) -> bool:
    def terminated(tag: Array) -> Any:
        arguments = jax.random.key(0), state, some_action(problem)
        return problem.step(*jax.tree.map(lambda x: jnp.where(tag, x, x), arguments))[2]

    return depends_on_first(terminated, True)
