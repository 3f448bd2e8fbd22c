"""Storing the successors that lose most by being mixed from others."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .tables import Beliefs, Scalar, Vectors, faint

# A round fills at most this share of the slots, and leaves losses this far below the largest.
_MOST_FILLED, _LEAST_LOSS = 1 / 8, 0.02


def grown(
    beliefs: Beliefs, ahead: Float[Array, "n a o s"], losses: Float[Array, "n a o"], least: Scalar
) -> tuple[Beliefs, Int[Array, " n"]]:
    """More beliefs, and for each slot the flat index of the successor that it took, or -1."""
    slots, n_states = beliefs.rows.shape
    stored = (jnp.arange(slots) < beliefs.size)[:, None, None]
    # Those of the start's copies would crowd the others out.
    losses = jnp.where(stored, losses, 0).at[0].add(jnp.where(stored, 0, losses).sum(0))
    most = max(int(slots * _MOST_FILLED), 1)
    losses, sources = lax.top_k(losses.ravel(), 2 * most)
    points = ahead.reshape(-1, n_states)[sources]
    points /= points.sum(1, keepdims=True)
    points = jnp.where(points > faint(points.dtype), points, 0)

    nearest = _distances(points, beliefs.rows).min(1)
    crowded = jnp.tril(_distances(points, points) < nearest[:, None] / 2, -1).any(1)
    wanted = (losses > jnp.maximum(least, _LEAST_LOSS * losses[0])) & (nearest > 0) & ~crowded
    ranks = jnp.cumsum(wanted, dtype=jnp.int32)
    places = jnp.where(wanted & (ranks <= most), beliefs.size + ranks - 1, slots)
    rows = beliefs.rows.at[places].set(points, mode="drop")
    taken = jnp.full(slots, -1, jnp.int32).at[places].set(sources, mode="drop")
    return Beliefs(rows, beliefs.size + (places < slots).sum(dtype=jnp.int32)), taken


def _distances(points: Vectors, others: Vectors) -> Float[Array, "n m"]:
    """Between square roots, since beside a huge penalty even tiny shares matter."""
    return abs(jnp.sqrt(points).T[:, :, None] - jnp.sqrt(others).T[:, None]).sum(0)
