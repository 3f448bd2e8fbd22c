"""A policy's chain as lists of moves, for the methods that need its graph."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...core._errors import refuse_large
from .base import Actions, Table, TransitionOperator
from .dense import DenseOperator
from .listed import ListedOperator
from .shared import SharedOperator
from .sparse import SparseOperator

# What a move takes on the host, while it is being sorted.
_BYTES_PER_MOVE = 40


class Moves(NamedTuple):
    """Some moves of a chain. The nodes broadcast to the shape of `probs`, which may hold 0."""

    sources: Int[Array, "..."]
    targets: Int[Array, "..."]
    probs: Float[Array, "..."]


def moves_of(operator: TransitionOperator, policy: Actions | Table) -> tuple[list[Moves], int]:
    """The moves under `actions[s]` or `probabilities[s, a]`, and the number of nodes.

    The first nodes are the states. If there are more, they are post-decision states, and each step
    is two moves: to one of those and on.
    """
    count = len(policy)
    states = jnp.arange(count, dtype=jnp.int32)
    if policy.ndim == 1 or isinstance(operator, DenseOperator):
        operator = operator.follow(policy) if policy.ndim == 1 else operator.mix(policy)
        policy = jnp.ones((count, 1), jnp.float32)
    match operator:
        case DenseOperator():
            return [Moves(states[:, None], states[None], operator.rows)], count
        case SharedOperator():
            rows = count + jnp.arange(len(operator.probs), dtype=jnp.int32)
            choices = Moves(states[:, None], count + operator.post, policy)
            return [
                choices,
                Moves(rows[:, None], operator.successors, operator.probs),
            ], count + len(rows)
        case ListedOperator():
            size = _BYTES_PER_MOVE * policy.size * operator.width
            refuse_large("The policy's chain", size, "One action for each state takes the least.")
            operator = operator.tabulated()
    assert isinstance(operator, SparseOperator)
    moves = [Moves(states[:, None, None], operator.successors, policy[..., None] * operator.probs)]
    if (more := operator.overflow) is not None:
        shares = policy.ravel()[more.rows]
        moves.append(Moves(more.rows // policy.shape[1], more.successors, shares * more.probs))
    return moves, count
