"""A small POMDP as dense tables, the stored beliefs, and what a round finds out about them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from ..._numerics.arrays import dot, unit_roundoff
from ...models import DiscretePOMDP
from .._controllers.chains import GraphChain
from .._policies.plans import PolicyGraph

Scalar = Float[Array, ""]
Vectors = Float[Array, "n s"]

# Beliefs are worked on so many at a time, so that the empty slots cost little.
BLOCK = 8


class Tables(NamedTuple):
    """The model with each row of probabilities divided by its sum.

    Attributes:
        outcome_sizes: The mean size of the terms in each reward, if it is a mean over outcomes.
        share: The share of the size of its terms that a backup may lose to rounding. It covers
            the division of the rows too.
    """

    model: DiscretePOMDP
    outcome_sizes: Float[Array, "s a"]
    share: Scalar

    @classmethod
    def of(cls, pomdp: DiscretePOMDP) -> "Tables":
        T, O, R, sizes = pomdp.T, pomdp.O, pomdp.R, jnp.zeros_like(pomdp.R)
        if pomdp.mdp._pays_by_outcome:
            R /= T.sum(-1)
            sizes = jax.tree.map(lambda x: abs(x) if eqx.is_inexact_array(x) else x, pomdp).R
        terms = sum((rows != 0).sum(-1).max() for rows in (T, O)) + 2
        terms += 2 * pomdp.n_states + pomdp.n_observations
        T, O = (rows / rows.sum(-1, keepdims=True) for rows in (T, O))
        model = DiscretePOMDP(T, R, O, pomdp.gamma, start=pomdp.start)
        return cls(model, sizes, jnp.asarray(terms, R.dtype) * unit_roundoff(R.dtype))

    @property
    def reward_sizes(self) -> Float[Array, "s a"]:
        return abs(self.model.R) + self.outcome_sizes

    def less(self, offset: Scalar) -> "Tables":
        """With `offset` taken from every reward."""
        model = eqx.tree_at(lambda model: model.mdp.rewards, self.model, self.model.R - offset)
        return self._replace(model=model)

    def successors(self, beliefs: Vectors) -> Float[Array, "n a o s"]:
        """Each belief after each action and observation, times its chance and the discount."""
        model = self.model
        moved = jnp.tensordot(beliefs, model.T, 1, precision="highest")
        return moved[:, :, None] * (model.gamma * model.O.mT)[None]

    def back_up(self, graph: PolicyGraph, alphas: Vectors) -> tuple[Vectors, Vectors]:
        """The vector of each node, given those of its successors, and the size of its terms."""
        chain = GraphChain(self.model, [graph])
        later, sizes = jax.vmap(chain.ahead)(jnp.stack([alphas, abs(alphas)])[..., None])[..., 0]
        return self.model.R.T[graph.actions] + later, self.reward_sizes.T[graph.actions] + sizes


class Beliefs(NamedTuple):
    """The start, each state on its own, and then the others. Past `size` the start fills in."""

    rows: Vectors
    size: Int[Array, ""]

    @classmethod
    def first(cls, start: Float[Array, " s"], slots: int) -> "Beliefs":
        corners = jnp.eye(len(start), dtype=start.dtype)
        rows = jnp.tile(start, (slots, 1)).at[1 : 1 + len(start)].set(corners)
        return cls(rows, jnp.int32(1 + len(start)))

    def at_corners(self, values: Float[Array, " n"]) -> Float[Array, " s"]:
        return values[1 : 1 + self.rows.shape[1]]

    def map(self, function: Callable[..., PyTree], *tables: Array) -> PyTree:
        """`vmap(function)(*tables)`, which is worked out only as far as the stored beliefs go."""

        def block(number: Array, results: PyTree) -> PyTree:
            parts = (lax.dynamic_slice_in_dim(table, number * BLOCK, BLOCK) for table in tables)
            return jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, number * BLOCK, 0),
                results,
                each(*parts),
            )

        def filled(whole: Array) -> Array:
            stored = lax.broadcasted_iota(jnp.int32, whole.shape, 0) < self.size
            return jnp.where(stored, whole, whole[:1])

        each, slots = jax.jit(jax.vmap(function), inline=True), len(self.rows)
        shapes = jax.eval_shape(each, *(table[:BLOCK] for table in tables))
        empty = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), shapes)
        return jax.tree.map(filled, lax.fori_loop(0, -(-self.size // BLOCK), block, empty))


class Found(NamedTuple):
    """What the stored beliefs give.

    Attributes:
        lower, upper: Bounds on the optimum at the start belief, rounding included.
        actions, successors: A graph that earns `lower` from node 0. With a horizon, by step too.
        alphas: What each node is sure to earn. With a horizon, those of the first step.
        rounding: About how much of the gap is due to rounding.
        reward: The mean size of the reward of one step.
        losses: How much of the gap each successor would close, if it were stored.
    """

    lower: Scalar
    upper: Scalar
    actions: Int[Array, "*step n"]
    successors: Int[Array, "*step n o"]
    alphas: Vectors
    rounding: Scalar
    reward: Scalar
    losses: Float[Array, "n a o"]

    @property
    def gap(self) -> Scalar:
        return self.upper - self.lower


def best_backups(
    tables: Tables, beliefs: Beliefs, ahead: Float[Array, "n a o s"], alphas: Vectors
) -> PolicyGraph:
    """For each belief the best action, and the best vector after each of its observations."""

    def best(rewards: Array, ahead: Array) -> tuple[Array, Array]:
        action = (rewards + scores(ahead, alphas).max(-1).sum(-1)).argmax().astype(jnp.int32)
        return action, scores(ahead[action], alphas).argmax(-1).astype(jnp.int32)

    return PolicyGraph(*beliefs.map(best, dot(beliefs.rows, tables.model.R), ahead))


def scores(points: Float[Array, "*rows s"], vectors: Vectors) -> Float[Array, "*rows n"]:
    """The product of each point with each vector."""
    if vectors.shape[1] > 4:
        return dot(points, vectors.T)
    # So short a sum fuses with whatever reads it, and a matrix product would not.
    columns = jnp.expand_dims(vectors.T, range(1, points.ndim))
    terms = (x[..., None] * y for x, y in zip(jnp.unstack(points, axis=-1), columns, strict=True))
    return functools.reduce(jnp.add, terms)


def faint(dtype: Any) -> float:
    """Stored beliefs leave out shares this small, and so fit under points that lack them."""
    return unit_roundoff(dtype) ** 2


def at_start(tables: Tables, alpha: Float[Array, " s"], bound: Scalar) -> tuple[Scalar, Scalar]:
    """Both bounds, from node 0 and from the upper bound at a start that may not sum to 1."""
    start = tables.model.start
    lower = dot(start, alpha - tables.share * abs(alpha))
    return lower / start.sum(), (bound + tables.share * abs(bound)) / start.sum()
