"""What every value approximator has in common, and the states at which it is fitted."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._numerics.arrays import array_module, is_traced, to_device
from ..._numerics.control import in_blocks
from ...core import Box
from ...core._errors import as_count
from ...models._checks import as_array, refuse, refuse_rounding, rounding
from .features import as_box

# A count for every axis, a count for each, or the states themselves.
Points = int | Sequence[Any] | Float[ArrayLike, "point ..."]
Targets = Float[ArrayLike, " point"] | Sequence[float]
# From an approximator to one weighted sum of its values for each row.
Expectation = Callable[[Any], Float[Array, " row"]]

_MOST_NUMBERS = 2**28
# The share of their range by which rounding may move the points.
_MOST_LOST = 1e-2


class Approximator(eqx.Module):
    """A value function `state -> value` that can be fitted to values at its `points`.

    A subclass gives `points`, `__call__` and `fit`. A state may be any pytree. The built-in
    approximators take one as a vector of its leaves, in the order of `jax.tree.leaves`.

    Attributes:
        points: The states at which values are backed up, along a first axis.

    Example:
        >>> import jax, jax.numpy as jnp, admjax as adm
        >>> class Polyline(adm.mdps.Approximator):
        ...     points: jax.Array
        ...     values: jax.Array
        ...     def __call__(self, state):
        ...         return jnp.interp(state, self.points, self.values)
        ...     def fit(self, values):
        ...         return Polyline(self.points, values)
        >>> float(Polyline(jnp.arange(2.0), jnp.zeros(2)).fit(jnp.array([1.0, 3.0]))(0.5))
        2.0
    """

    points: eqx.AbstractVar[PyTree]

    @abc.abstractmethod
    def __call__(self, state: Any) -> Float[Array, ""]:
        """The value of one state."""

    @abc.abstractmethod
    def fit(self, values: Targets) -> Self:
        """A copy, with arrays of the same shapes, that is fitted to one value for each point."""

    def _prepared_fit(self) -> Callable[[Any, Float[Array, " point"]], Any]:
        """`fit` for use in a loop, with whatever depends only on the points worked out."""
        return lambda old, values: old.fit(values)

    def _prepared_expectation(self, states: PyTree, weights: Float[Array, "row k"]) -> Expectation:
        """`(weights * U(states)).sum(-1)` for any `U` that `fit` may return."""

        def row(U: Approximator, states: PyTree, weights: Float[Array, " k"]) -> Array:
            return weighted_sum(weights, jax.vmap(U)(states))

        return lambda U: in_blocks(lambda *x: row(U, *x), 64 * weights.shape[1], states, weights)


def weighted_sum(weights: Float[Array, "... k"], values: Float[Array, "... k"]) -> Array:
    """A value need not be defined where its weight is 0."""
    if values.shape != weights.shape:
        raise ValueError("An approximator must return one number for a state.")
    return (weights * jnp.where(weights == 0, 0, values)).sum(-1)


def refuse_huge(what: str, numbers: int) -> None:
    """Refuse a table that could not reasonably fit."""
    if numbers > _MOST_NUMBERS:
        raise ValueError(
            f"{what} would hold {numbers:.3g} numbers, past the limit of {_MOST_NUMBERS:.3g}."
        )


def as_targets(values: Targets, count: int, dtype: Any) -> Float[Array, " point"]:
    """One value for each of `count` points."""
    array = as_array("values", values)
    if array.shape != (count,):
        raise ValueError(f"values must hold one number for each of {count} points: {array.shape}.")
    refuse(~(abs(array) < np.inf), lambda at: f"The value for point {at} is {array[at]}.")
    return to_device(array, dtype)


def grid_shape(space: Box, counts: Any) -> tuple[int, ...]:
    """The number of points along each axis of a bounded space."""
    axes = as_box(space, bounded=True).low.size
    if np.shape(counts) not in ((), (axes,)):
        raise ValueError(f"points must be one count, or one for each of {axes} axes: {counts!r}.")
    shape = tuple(as_count("points", n, least=2) for n in np.broadcast_to(counts, axes).tolist())
    refuse_huge(f"A grid of shape {shape}", math.prod(shape) * axes)
    if not is_traced(space):
        low, high = np.ravel(space.low), np.ravel(space.high)
        spacing = (high - low) / (np.array(shape) - 1)
        refuse_rounding(
            spacing < np.spacing(np.maximum(abs(low), abs(high))),
            low.dtype,
            lambda axis: f"{shape[axis]} points from {low[axis]} to {high[axis]} along axis {axis}",
        )
    return shape


def grid_points(space: Box, shape: tuple[int, ...]) -> Float[Array, "point ..."]:
    """An even grid that includes the bounds exactly. The last axis varies fastest."""
    xp = array_module(space)
    low, high = xp.asarray(space.low).ravel(), xp.asarray(space.high).ravel()
    axes = [xp.linspace(low[axis], high[axis], count) for axis, count in enumerate(shape)]
    points = xp.stack(xp.meshgrid(*axes, indexing="ij"), -1)
    return to_device(points.reshape(-1, *space.shape), space.low.dtype)


def as_points(space: Box, points: Points) -> Float[Array, "point ..."]:
    """The grid that whole counts stand for, or else the states given."""
    array = as_array("points", points)
    if array.dtype.kind in "iu" and array.shape in ((), (as_box(space).low.size,)):
        return grid_points(space, grid_shape(space, points))
    if array.ndim == 0 or array.shape[1:] != as_box(space).shape or not array.size:
        raise ValueError(
            f"points must be whole counts, or states of shape {space.shape} along a first axis, "
            f"but it has shape {array.shape}."
        )
    refuse(~(abs(array) < np.inf), lambda at, *_: f"Point {at} is not finite: {array[at]}.")
    if not is_traced(array) and (errors := rounding(array, space.low.dtype)).any():
        lost, spread = abs(errors).max(0).ravel(), np.ptp(array, axis=0).ravel()
        ruined = (spread > 0) & (lost > _MOST_LOST * spread)
        refuse_rounding(ruined, space.low.dtype, lambda axis: f"the points along axis {axis}")
    return to_device(array, space.low.dtype)
