"""A policy's parameters as one vector, and the returns of many such vectors on shared noise."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ..._numerics.control import in_blocks
from ...core._interfaces import split_parameters
from ...core._iteration import RUNNING, Status
from ...core._simulation import first_failure
from .experience import Episodes, discounted_return

Vector = Float[Array, " parameter"]


def as_vector(policy: Any) -> tuple[Vector, Callable[[Vector], Any]]:
    """The parameters, and the function from such a vector to a policy."""
    parameters, rebuild = split_parameters(policy)
    vector, unravel = ravel_pytree(parameters)
    return vector, lambda vector: rebuild(unravel(vector))


def as_parameters(policy: Any, vector: Vector) -> PyTree:
    """A vector in the structure of the policy, with `None` for whatever is not a parameter."""
    return ravel_pytree(split_parameters(policy)[0])[1](vector)


def along_axes(theta: Vector, step: Array, index: Array) -> Vector:
    """`theta` for index 0, and then `theta` moved by `step` up and down each axis in turn."""
    move = jnp.where(index % 2 == 1, step, -step).astype(theta.dtype)
    return theta + jnp.where(jnp.arange(len(theta)) == (index - 1) // 2, move, 0)


def shared_returns(
    episodes: Episodes,
    policy_of: Callable[[Array], Any],
    candidates: Array,
    may_overflow: bool = False,
) -> tuple[Float[Array, "candidate episode"], Array, Status]:
    """Each candidate's returns and lengths, on common random numbers, and the first failure.

    With `may_overflow`, a candidate whose costs grow until they overflow is just a very bad one,
    unless all are.
    """
    example, streams = policy_of(candidates[0]), episodes.streams()

    def run(candidate: Array) -> tuple[Array, Array, Status]:
        policy = policy_of(candidate)
        seen, statuses = jax.vmap(lambda own: episodes.run_one(policy, own))(streams)
        returns = discounted_return(seen, episodes.problem.gamma)
        vast = (seen.reward < -(float(jnp.finfo(returns.dtype).max) ** 0.5)).any(-1)
        return jnp.where(vast & statuses.failed, -jnp.inf, returns), seen.taken.sum(-1), statuses

    cost = episodes.count * episodes.steps + len(as_vector(example)[0])
    returns, lengths, statuses = in_blocks(run, 2 * cost, candidates)
    if may_overflow:
        overflowed = returns == -jnp.inf
        excused = overflowed & ~overflowed.any(1).all()
        statuses = statuses._replace(code=jnp.where(excused, RUNNING, statuses.code))
    statuses = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), statuses)
    return returns, lengths, first_failure(statuses)
