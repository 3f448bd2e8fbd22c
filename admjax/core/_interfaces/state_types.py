"""What a problem's states look like, found by tracing it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.xla.programs import filter_jit
from .._pytrees.carry import promoted
from .finite import FiniteProblem
from .problem import Problem
from .spaces import Discrete


def state_type(problem: Problem) -> PyTree:
    """The shape and type of each part of a state."""
    if isinstance(problem, FiniteProblem):
        return jax.ShapeDtypeStruct((), jnp.int32)
    return eqx.filter_eval_shape(_some_state, problem)


def some_action(problem: Problem) -> Array:
    """An action of the right shape and type to trace with."""
    space: Any = problem.action_space
    if isinstance(space, Discrete):
        return jnp.int32(0)
    return jnp.zeros(space.shape, float_dtype(problem.gamma))


# It is only traced. The `jit` keeps the trace, so asking again is quick.
@filter_jit
def _some_state(problem: Problem) -> PyTree:
    """A state in the types that steps give it, as `reset` may well return 0 for a real one."""
    key = jax.random.key(0)
    first = jax.tree.map(jnp.asarray, problem.reset(key))
    second = jax.tree.map(jnp.asarray, problem.step(key, first, some_action(problem))[0])
    return jax.tree.map(promoted, first, second)
