"""Beliefs made of sampled states, and how a model moves them.

A discrete draw has no derivative. Each particle's log weight therefore carries that of the log
probability of the draws which made it, in a term whose value is 0 (Scibior and Wood, 2021). With
it, the derivative of the estimated log-likelihood tends to the true one as the particles grow.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.bins import sums_by_index
from ..._numerics.summation import accurate_sum, summed_products
from ...core import FiniteProblem, Problem
from ...core._errors import as_count, refuse_large
from ...core._interfaces import settled_outcomes, start_distribution, state_type
from ...core._pytrees import Module, like, overrides
from ...models import DiscretePOMDP
from .filter import Filter, draw_indices, split


class Particles(Module):
    """States that stand for a belief.

    Attributes:
        states: The states, along a first axis of each leaf.
        log_weights: Their log probabilities. They are equal by default, and after each correction.
    """

    states: PyTree
    log_weights: Float[Array, "*batch particle"] = None  # pyright: ignore[reportAssignmentType]

    @property
    def weights(self) -> Float[Array, "*batch particle"]:
        """The probability of each particle."""
        if self.log_weights is None:
            count = len(jax.tree.leaves(self.states)[0])
            return jnp.full(count, 1 / count)
        return jax.nn.softmax(self.log_weights)

    @property
    def mean(self) -> PyTree:
        """The mean state."""
        weights = self.weights

        def average(leaf: Array) -> Array:
            spread = jnp.expand_dims(weights, range(weights.ndim, leaf.ndim))
            return accurate_sum(spread * leaf, weights.ndim - 1)

        return jax.tree.map(average, self.states)

    @property
    def cov(self) -> Float[Array, "*batch n n"]:
        """The covariance of a state's numbers, flattened in the order of its leaves."""
        weights = self.weights
        parts = [leaf.reshape(*weights.shape, -1) for leaf in jax.tree.leaves(self.states)]
        numbers = jnp.concatenate(parts, -1)
        offsets = numbers - accurate_sum(weights[..., None] * numbers, -2)[..., None, :]
        return summed_products(weights[..., None] * offsets, offsets)

    def histogram(self, n_states: int) -> Float[Array, "*batch s"]:
        """The probability of each integer state."""
        kind = getattr(getattr(self.states, "dtype", None), "kind", None)
        if kind not in ("b", "i", "u") or self.states.shape != self.weights.shape:
            raise TypeError(
                "histogram needs states that are single integers. For one part of a state, use "
                "Particles(part, belief.log_weights).histogram(n)."
            )
        count = jnp.vectorize(
            lambda states, weights: sums_by_index(states, weights, n_states),
            signature="(n),(n)->(s)",
        )
        return count(self.states.astype(jnp.int32), self.weights)


class SampledFilter(Filter):
    """A filter whose belief is `Particles`."""

    _: dataclasses.KW_ONLY
    particles: int = eqx.field(static=True, default=1000)

    _is_random = True
    _remedy = " If the model allows it, use more particles or inject some."

    def __post_init__(self) -> None:
        super().__post_init__()
        self.particles = as_count("particles", self.particles)
        parts = jax.tree.leaves(state_type(self.model))
        size = self.particles * (32 + sum(part.size * part.dtype.itemsize for part in parts))
        refuse_large(f"{self.particles:,} particles", size)

    def _start(self, key: PRNGKeyArray) -> Particles:
        states = jax.vmap(self.model.reset)(split(key, self.particles))
        belief, finite = self._as_belief(Particles(states)), _finite_part(self.model)
        if finite is None or overrides(finite, FiniteProblem, "reset"):
            return belief
        scores = only_derivative(jnp.log(start_distribution(finite)[states]))
        return dataclasses.replace(belief, log_weights=belief.log_weights + scores)

    def _as_belief(self, given: Any) -> Particles:
        if not isinstance(given, Particles):
            raise TypeError(
                f"A belief of {type(self).__name__} is admjax.filters.Particles(states), not "
                f"{type(given).__name__}."
            )
        types, structure = jax.tree.flatten(state_type(self.model))
        parts = [jnp.asarray(part) for part in structure.flatten_up_to(given.states)]
        count, dtype = (*parts[0].shape, 0)[0], float_dtype(self.model.gamma)
        log_weights = jnp.zeros(count) if given.log_weights is None else given.log_weights
        log_weights = jnp.asarray(log_weights, dtype)
        wanted = [(count, *kind.shape) for kind in types] + [(count,)]
        found = [part.shape for part in (*parts, log_weights)]
        if not count or wanted != found:
            raise ValueError(
                "The particles' states and weights must share a first axis, with states of shape "
                f"{[kind.shape for kind in types]} along it, but their shapes are {found}."
            )
        states = structure.unflatten(like(parts, types))
        log_weights = jax.nn.log_softmax(log_weights)
        return dataclasses.replace(given, states=states, log_weights=log_weights)

    def _is_valid_belief(self, belief: Particles) -> Bool[Array, ""]:
        reals = jax.tree.leaves(eqx.filter(belief.states, eqx.is_inexact_array))
        faults = [jnp.isnan(part).any() for part in (belief.log_weights, *reals)]
        if (finite := _finite_part(self.model)) is not None:
            faults.append(((belief.states < 0) | (belief.states >= finite.n_states)).any())
        return ~jnp.stack(faults).any()

    def _sample(self, key: PRNGKeyArray, belief: Particles, count: int, stratified: bool) -> PyTree:
        return take_states(belief.states, draw_indices(key, belief.weights, count, stratified))

    def _predict(self, key: PRNGKeyArray, belief: Particles, action: Array) -> Particles:
        keys = split(key, len(belief.log_weights))
        states, scores = jax.vmap(self._move, (0, 0, None))(keys, belief.states, action)
        return dataclasses.replace(belief, states=states, log_weights=belief.log_weights + scores)

    def _move(self, key: PRNGKeyArray, state: PyTree, action: Array) -> tuple[PyTree, Array]:
        """A next state, and what its log weight gains: 0, or NaN after a step that is not valid."""
        reached, reward, _ = self.model.step(key, state, action)
        score = jnp.where(jnp.isnan(reward), jnp.nan, 0).astype(float_dtype(self.model.gamma))
        if (finite := _finite_part(self.model)) is not None:
            probs, states, _ = settled_outcomes(finite, state, action)
            score += only_derivative(jnp.log(probs.sum(where=states == reached)))
        return like(jax.tree.map(jnp.asarray, reached), state), score


def only_derivative(value: Array) -> Array:
    """0, with the derivative of `value` where that is finite."""
    return jnp.where(jnp.isfinite(value), value - lax.stop_gradient(value), 0)


def equal_weights(scores: Float[Array, " n"]) -> Float[Array, " n"]:
    """Log weights that are all the same, with the derivatives of `scores` once normalised."""
    scores = only_derivative(scores)
    return scores - scores.mean() - math.log(len(scores))


def take_states(states: PyTree, indices: Any) -> PyTree:
    """Some of the states."""
    return jax.tree.map(lambda part: part[indices], states)


def _finite_part(model: Problem) -> FiniteProblem | None:
    """What lists the probabilities of the hidden state, if anything does."""
    hidden = model.mdp if isinstance(model, DiscretePOMDP) else model
    return hidden if isinstance(hidden, FiniteProblem) else None
