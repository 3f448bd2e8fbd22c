"""Products with one action's transition matrix, dense or sparse."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import dot, take
from ...core._errors import ROW_TOLERANCE, is_distribution
from .._mdp.dense import DiscreteMDP
from .._mdp.sparse import SparseMDP

Stored = DiscreteMDP | SparseMDP


def forward(
    mdp: Stored, weights: Float[Array, " s"], action: Int[ArrayLike, ""]
) -> Float[Array, " s"]:
    """`weights @ T[:, action]`."""
    if isinstance(mdp, DiscreteMDP):
        return dot(weights, mdp.T[:, action])
    moved = weights[:, None] * mdp.probs[:, action]
    total = jnp.zeros_like(moved[:, 0]).at[mdp.successors[:, action]].add(moved)
    if mdp.overflow is None:
        return total
    states, probs = overflow_of(mdp, action)
    return total.at[mdp.overflow.successors].add(probs * weights[states])


def backward(
    mdp: Stored, values: Float[Array, "s ..."], action: Int[ArrayLike, ""]
) -> Float[Array, "s ..."]:
    """`T[:, action] @ values`, over the first axis of `values`."""
    columns = values.reshape(mdp.n_states, -1)
    if isinstance(mdp, DiscreteMDP):
        return dot(mdp.T[:, action], columns).reshape(values.shape)
    total = (mdp.probs[:, action, :, None] * take(columns, mdp.successors[:, action])).sum(1)
    if mdp.overflow is not None:
        states, probs = overflow_of(mdp, action)
        total = total.at[states].add(probs[:, None] * columns[mdp.overflow.successors])
    return total.reshape(values.shape)


def has_valid_rows(mdp: Stored) -> Bool[Array, ""]:
    """Whether every row is a distribution over the states."""
    if isinstance(mdp, DiscreteMDP):
        return is_distribution(mdp.T).all()
    sums, least = mdp.probs.sum(-1), mdp.probs.min()
    if (more := mdp.overflow) is not None:
        sums = sums + more.total(more.probs, sums.shape)
        least = jnp.minimum(least, more.probs.min())
    inside = (mdp.successors.min() >= 0) & (mdp.successors.max() < mdp.n_states)
    return (abs(sums - 1) <= ROW_TOLERANCE).all() & (least >= 0) & inside


def overflow_of(mdp: SparseMDP, action: Int[ArrayLike, ""]) -> tuple[Array, Array]:
    """The state of each overflow entry, and its probability, which is 0 for other actions."""
    assert mdp.overflow is not None
    states, actions = jnp.divmod(mdp.overflow.rows, mdp.n_actions)
    return states, jnp.where(actions == action, mdp.overflow.probs, 0)
