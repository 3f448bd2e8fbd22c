"""Approximators that are fitted by least squares (book, sections 8.6 and 8.7).

A fit can amplify errors, so value iteration on them may diverge.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import dot, float_dtype, floats_as_arrays, stop_gradients, to_device
from ..._numerics.control import in_blocks
from ..._numerics.linear import pseudo_inverse
from ..._numerics.optimizers import descend
from ..._numerics.xla.programs import filter_jit
from ...core import Box, Network
from ...core._errors import as_count, as_real
from ...core._interfaces import split_parameters
from ...core._pytrees import as_function, overrides
from .approximator import (
    Approximator,
    Expectation,
    Points,
    Targets,
    as_points,
    as_targets,
    refuse_huge,
)
from .features import flattened

# Features are scaled up until they are within this factor of the largest.
_WIDEST_RATIO = 16
_GOLDEN_SHARE = 0.381966


class LinearRegression(Approximator):
    """`theta @ features(state)`, fitted by least squares (book, section 8.6).

    The features may be of any sizes. Where the points leave `theta` open, it is the shortest that
    fits, once those under a sixteenth of the largest are scaled up to that.

    Args:
        space, points: As for `NearestNeighbors`.
        features: From a state to a vector: `PolynomialFeatures`, `FourierFeatures` or any pure
            function.

    Example:
        >>> import admjax as adm
        >>> line = adm.Box(0.0, 2.0)
        >>> U = adm.mdps.LinearRegression(line, 3, adm.mdps.PolynomialFeatures(line, 2))
        >>> round(float(U.fit([0, 1, 4])(1.5)), 3)
        2.25
    """

    points: Float[Array, "point ..."]
    features: Callable[[Any], Float[Array, " feature"]]
    theta: Float[Array, " feature"]

    def __init__(self, space: Box, points: Points, features: Callable[[Any], Array]) -> None:
        self.points = as_points(space, points)
        self.features = floats_as_arrays(as_function("features", features))
        shape = eqx.filter_eval_shape(lambda f, x: jnp.asarray(f(x)), features, space.low).shape
        if len(shape) != 1:
            raise ValueError(f"features must return a vector, not an array of shape {shape}.")
        refuse_huge("The points' features", len(self.points) * shape[0])
        self.theta = to_device(np.zeros(shape), self.points.dtype)

    def __call__(self, state: Any) -> Float[Array, ""]:
        return dot(self.theta, self._features(state))

    def fit(self, values: Targets) -> Self:
        values = as_targets(values, len(self.points), self.theta.dtype)
        return eqx.tree_at(lambda old: old.theta, self, _least_squares(self, values))

    def _features(self, state: Any) -> Float[Array, " feature"]:
        state = flattened(state).astype(self.points.dtype)
        return jnp.asarray(self.features(state), self.theta.dtype)

    def _solver(self) -> Callable[[Float[Array, " point"]], Float[Array, " feature"]]:
        """The function from values to `theta`."""
        design = jax.vmap(self._features)(self.points)
        # A wave that is 0 at every point is rounding there, and shows its size between them.
        between = self.points + _GOLDEN_SHARE * (jnp.roll(self.points, 1, 0) - self.points)
        met = abs(stop_gradients(jnp.concatenate([design, jax.vmap(self._features)(between)])))
        sizes = jnp.where(met < jnp.inf, met, 0).max(0)
        units = jnp.where(sizes > 0, jnp.minimum(_WIDEST_RATIO * sizes / sizes.max(), 1), 1)
        # The default cut-off grows with the points, and in float32 would drop real directions.
        cut_off = len(self.theta) * float(jnp.finfo(design.dtype).eps)
        projection = pseudo_inverse(design / units[None], cut_off) / units[:, None]

        def solve(values: Float[Array, " point"]) -> Float[Array, " feature"]:
            # Fitting what is left takes the rounding of large values out of the small ones.
            theta = dot(projection, values)
            return theta + dot(projection, values - dot(design, theta))

        return solve

    def _prepared_fit(self) -> Callable[[Any, Float[Array, " point"]], Any]:
        if overrides(self, LinearRegression, "fit"):
            return super()._prepared_fit()
        solve = self._solver()
        return lambda old, values: eqx.tree_at(lambda x: x.theta, old, solve(values))

    def _prepared_expectation(self, states: PyTree, weights: Float[Array, "row k"]) -> Expectation:
        if overrides(self, LinearRegression, "__call__", "fit"):
            return super()._prepared_expectation(states, weights)

        def row(states: PyTree, weights: Float[Array, " k"]) -> Float[Array, " feature"]:
            features = jax.vmap(self._features)(states)
            return dot(weights, jnp.where(weights[:, None] == 0, 0, features))

        refuse_huge("The successors' features", len(weights) * len(self.theta))
        expected = in_blocks(row, weights.shape[1] * len(self.theta), states, weights)
        return lambda U: dot(expected, U.theta)


class NeuralRegression(Approximator):
    """A `Network`, trained on the squared error at all the points (book, section 8.7).

    Each `fit` goes on from the last one's weights. The network learns standardised values, so
    the settings do not depend on the size of the rewards. The value starts at zero.

    Args:
        space, points: As for `NearestNeighbors`.
        key: Draws the first weights.
        hidden: The width of each hidden layer.
        steps: The gradient steps in each `fit`.
        learning_rate: That of Adam, which falls to zero during each `fit`.
        optimizer: An optax optimizer to use in place of that.
    """

    points: Float[Array, "point ..."]
    network: Network
    mean: Float[Array, ""]
    scale: Float[Array, ""]
    learning_rate: Float[Array, ""]
    steps: int = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def __init__(
        self,
        space: Box,
        points: Points,
        *,
        key: PRNGKeyArray,
        hidden: Sequence[int] = (32, 32),
        steps: int = 100,
        learning_rate: ArrayLike = 1e-2,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self.points = as_points(space, points)
        self.network = Network(space, 1, hidden=hidden, key=key)
        dtype = float_dtype(self.points)
        self.mean = self.scale = to_device(0, dtype)
        self.learning_rate = to_device(as_real("learning_rate", learning_rate, above=0), dtype)
        self.steps, self.optimizer = as_count("steps", steps), optimizer

    def __call__(self, state: Any) -> Float[Array, ""]:
        return self.mean + self.scale * self.network(flattened(state).astype(self.points.dtype))[0]

    def fit(self, values: Targets) -> Self:
        fitted = _trained(self, as_targets(values, len(self.points), self.mean.dtype))
        return eqx.tree_at(lambda old: (old.network, old.mean, old.scale), self, fitted)


@filter_jit
def _least_squares(U: LinearRegression, values: Float[Array, " point"]) -> Array:
    return U._solver()(values)


@filter_jit
def _trained(U: NeuralRegression, values: Float[Array, " point"]) -> tuple[Network, Array, Array]:
    mean, scale = values.mean(), values.std()
    targets = (values - mean) / jnp.where(scale > 0, scale, 1)
    parameters, rebuild = split_parameters(U.network)
    optimizer = U.optimizer or optax.adam(lambda step: U.learning_rate * (1 - step / U.steps))

    def loss(parameters: Network) -> Float[Array, ""]:
        return jnp.mean((jax.vmap(rebuild(parameters))(U.points)[:, 0] - targets) ** 2)

    def step(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        return descend(optimizer, *carry, *jax.value_and_grad(loss)(carry[0]), loss)

    parameters, _ = lax.fori_loop(0, U.steps, step, (parameters, optimizer.init(parameters)))
    return rebuild(parameters), mean, scale
