"""What a hidden state would be worth to an agent that saw it: a default value for leaves.

It is found by backward induction. A model that has no tables gets a small one first, whose states
are landmarks: distinct states met on random walks from the belief. Any other state counts as the
nearest of them. So the values are exact for a model that moves without noise among few states.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import select
from ..._numerics.random import sampling
from ..._numerics.random.threefry import Words
from ...core import Discrete
from ...core._interfaces import choice_noise, draw, horizon_reward
from ...core._simulation import StepsLeft, substreams
from ...filters._interface import take_states
from ...models import DiscretePOMDP
from .._planner.dynamics import Children, SearchDynamics, entry
from .observations import grouped

# From a hidden state and its level in the tree to its value.
Estimate = Callable[[PyTree, Int[Array, ""]], Float[Array, ""]]

# The number of landmarks is a power of two.
_LANDMARKS, _WALKS = 256, 128
# How many actions of a `Box` a landmark tries, and how many outcomes of each.
_ACTIONS, _OUTCOMES = 16, 8


def tabular_values(pomdp: DiscretePOMDP, levels: int, left: StepsLeft) -> Estimate:
    """The exact values of the steps that remain below each level."""

    def backup(U: Float[Array, " s"]) -> Float[Array, " s"]:
        alphas = jnp.broadcast_to(U, (pomdp.n_observations, pomdp.n_states))
        return jax.vmap(pomdp.backup, (0, None))(jnp.arange(pomdp.n_actions), alphas).max(0)

    table = _induction(backup, jnp.zeros_like(pomdp.start), levels, left)
    return lambda state, level: take(table, level * pomdp.n_states + state)


def sampled_values(
    dynamics: SearchDynamics,
    starts: PyTree,
    propose: Callable[[PyTree, Array], Array],
    stream: Words,
    levels: int,
    left: StepsLeft,
) -> Estimate:
    """The values of the model on landmarks. `propose(state, number)` gives actions of a `Box`."""
    walking, stepping = (entry(substreams(stream, 2), part) for part in range(2))
    landmarks = _landmarks(dynamics, starts, propose, walking, levels)
    nearest, listed = _nearest_of(landmarks), isinstance(dynamics.space, Discrete)
    choices = jnp.arange(dynamics.space.n if listed else _ACTIONS, dtype=jnp.int32)
    draws = _OUTCOMES if dynamics.noise_bytes else 1

    def children_of(state: PyTree, noise: PyTree) -> Children:
        def outcome(choice: Array, noise: PyTree) -> tuple[Array, Array, Array]:
            step = dynamics.step(state, choice if listed else propose(state, choice), noise)
            return nearest(step.state), step.reward, step.terminated

        # All actions meet the same noise, so that luck favours none of them.
        steps = jax.vmap(jax.vmap(outcome, (None, 0), axis_size=draws), (0, None))(choices, noise)
        allowed = dynamics.available(state) if listed else jnp.ones(_ACTIONS, bool)
        return Children(jnp.full_like(steps[1], 1 / draws), *steps, allowed)

    noise = dynamics.draw(stepping, _LANDMARKS, draws)
    children = lax.map(lambda each: children_of(*each), (landmarks, noise))
    going = ~jax.vmap(dynamics.is_terminal)(landmarks)

    def backup(U: Float[Array, " landmark"]) -> Float[Array, " landmark"]:
        return jnp.where(going, dynamics.backup(children, take(U, children.states)).max(1), 0)

    final = jax.vmap(functools.partial(horizon_reward, dynamics.problem))(landmarks, going)
    table = _induction(backup, final, levels, left)
    return lambda state, level: take(table, level * _LANDMARKS + nearest(state))


def coordinates(state: PyTree) -> Float[Array, " number"]:
    """The numbers in a state, as one vector."""
    parts = (p for p in jax.tree.leaves(state) if not jnp.issubdtype(p.dtype, jax.dtypes.prng_key))
    return jnp.concatenate([part.ravel().astype(float) for part in parts])


def _induction(backup: Callable[[Array], Array], final: Array, levels: int, left: Any) -> Array:
    """The values at each level, one after another. `final` holds where the episode ends."""

    def settled(U: Array, level: Any) -> Array:
        return U if left is None else jnp.where(level == left, final, U)

    def step(later: Array, level: Array) -> tuple[Array, Array]:
        U = settled(backup(later), level)
        return U, U

    last = settled(jnp.zeros_like(final), levels)
    return jnp.append(lax.scan(step, last, jnp.arange(levels), reverse=True)[1], last)


def _landmarks(
    dynamics: SearchDynamics, starts: PyTree, propose: Any, stream: Words, levels: int
) -> PyTree:
    """Distinct states from random walks. If there are too many, early ones are preferred."""
    space, count = dynamics.space, len(jax.tree.leaves(starts)[0])
    listed = isinstance(space, Discrete)
    declared = choice_noise(space.n) if listed else None, dynamics.noise

    def move(state: PyTree, time: Array) -> PyTree:
        pick, noise = draw(declared, stream, time, dynamics.dtype)
        if listed:
            action = jnp.minimum(sampling.any_of(dynamics.available(state), pick), space.n - 1)
        else:
            action = propose(state, time)
        step = dynamics.step(state, action, noise)
        return select(step.terminated, state, step.state)

    # Neighbours among the starts are alike, so consecutive walks begin far apart.
    firsts = take_states(starts, np.int32(np.arange(_WALKS) * 0.618034 % 1 * count))
    times = jnp.arange((levels + 1) * _WALKS, dtype=jnp.int32).reshape(-1, _WALKS)
    met = lax.scan(lambda states, at: (jax.vmap(move)(states, at), states), firsts, times)[1]
    level, walk = np.indices(times.shape).reshape(2, -1)
    order = np.argsort((walk + 0.5) * np.sqrt(level + 1), kind="stable")
    met = take_states(met, (level[order], walk[order]))
    distinct = grouped(met) == jnp.arange(times.size)
    return take_states(met, jnp.flatnonzero(distinct, size=_LANDMARKS))


def _nearest_of(landmarks: PyTree) -> Callable[[PyTree], Int[Array, ""]]:
    """The nearest landmark to a state, with each number measured by its spread among them."""
    points = jax.vmap(coordinates, out_axes=1)(landmarks)
    spread = points.max(1) - points.min(1)
    scales, rows = jnp.where(spread > 0, 1 / spread, 0), jnp.arange(_LANDMARKS, dtype=jnp.int32)

    def nearest(state: PyTree) -> Int[Array, ""]:
        squares = jnp.square((points - coordinates(state)[:, None]) * scales[:, None])
        # Positive floats are in the order of their bits. With the row in the last of those, a
        # plain minimum finds it, which XLA vectorises as it does not `argmin`.
        bits = lax.bitcast_convert_type(squares.sum(0).astype(jnp.float32), jnp.int32)
        return (bits & -_LANDMARKS | rows).min() & (_LANDMARKS - 1)

    return nearest
