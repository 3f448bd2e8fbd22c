"""Whether a problem lists its outcomes, how many, and whether its steps are random."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.xla.dependence import depends_on_first
from ..._numerics.xla.programs import filter_jit
from .._interfaces.finite import FiniteProblem, listed_outcomes, settled_outcomes
from .._interfaces.problem import Problem
from .._interfaces.state_types import some_action, state_type
from .._pytrees.subclassing import overrides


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


def is_listable(problem: FiniteProblem, allowance: int = 0) -> bool:
    """Whether all its outcomes take no more room than its own arrays, or than `allowance`."""
    first = jnp.int32(0)
    width = len(jax.eval_shape(lambda: settled_outcomes(problem, first, first))[0])
    stored = sum(leaf.size for leaf in jax.tree.leaves(problem) if eqx.is_array(leaf))
    return problem.n_states * problem.n_actions * width <= max(stored, allowance)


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
