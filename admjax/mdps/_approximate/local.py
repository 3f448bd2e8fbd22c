"""Approximators whose value is a weighted mean of the values at their points (sections 8.2-8.5).

A mean never amplifies an error, so with `gamma < 1` value iteration on them always converges.
"""

import abc
import math
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..._numerics.arrays import dot, take, to_device, unit_roundoff
from ..._numerics.control import in_blocks
from ..._numerics.summation import row_sum
from ...core import Box
from ...core._errors import as_count, as_real, suggestion
from ...core._pytrees import overrides
from .approximator import (
    Approximator,
    Expectation,
    Points,
    Targets,
    as_points,
    as_targets,
    grid_points,
    grid_shape,
    refuse_huge,
)
from .features import as_member, coordinates

Blend = tuple[Int[Array, " k"], Float[Array, " k"]]

_KERNELS = "gaussian", "inverse"
# The default bandwidth, as a share of the spacing of an even grid.
_SPACING_SHARE = 0.6
_MOST_VIEWS = 16
# A state this many roundings from a grid line is on it, if that is at most this share of a cell.
_POINT_ROUNDINGS, _MOST_BLUR = 4, 1e-3


class Local(Approximator):
    """A weighted mean of `values`, which start at zero."""

    space: Box
    values: Float[Array, " point"]

    @abc.abstractmethod
    def weights(self, state: Any) -> Blend:
        """The indices of the points that make up the value of `state`, and their weights."""

    def __call__(self, state: Any) -> Float[Array, ""]:
        indices, weights = self.weights(state)
        return row_sum(lambda i, w: w * take(self.values, i), indices, weights)

    def fit(self, values: Targets) -> Self:
        values = as_targets(values, len(self.values), self.values.dtype)
        return eqx.tree_at(lambda old: old.values, self, values)

    @property
    def _work(self) -> int:
        """About how many numbers `weights` goes through."""
        return len(self.values) * self.space.low.size

    def _blend(self, states: PyTree, weights: Float[Array, "row k"]) -> tuple[Array, Array]:
        """For each row, the points behind all of its states, and their share of its weights."""

        def row(states: PyTree, weights: Float[Array, " k"]) -> Blend:
            indices, shares = jax.vmap(self.weights)(states)
            shares = jnp.where(weights[:, None] == 0, 0, weights[:, None] * shares)
            if indices.size < len(self.values):
                return indices.ravel(), shares.ravel()
            merged = jnp.zeros(len(self.values), shares.dtype).at[indices].add(shares)
            return jnp.arange(len(self.values), dtype=jnp.int32), merged

        width = len(jax.eval_shape(self.weights, self.space.low)[0]) * weights.shape[1]
        refuse_huge("The successors' weights", len(weights) * min(width, len(self.values)))
        return in_blocks(row, weights.shape[1] * self._work, states, weights)

    def _prepared_expectation(self, states: PyTree, weights: Float[Array, "row k"]) -> Expectation:
        if overrides(self, Local, "__call__", "fit"):
            return super()._prepared_expectation(states, weights)
        indices, shares = self._blend(states, weights)
        if shares.shape[1] == len(self.values):
            return lambda U: dot(shares, U.values)
        return self._gather(indices, shares)

    def _gather(self, indices: Int[Array, "row k"], shares: Float[Array, "row k"]) -> Expectation:
        return lambda U: row_sum(lambda i, w: w * take(U.values, i), indices, shares)


class _Scattered(Local):
    """Values at any points. Distances are measured with each bounded axis scaled to [0, 1]."""

    points: Float[Array, "point ..."]

    def __init__(self, space: Box, points: Points) -> None:
        self.space, self.points = space, as_points(space, points)
        self.values = to_device(np.zeros(len(self.points)), self.points.dtype)

    def _squared_distances(self, state: Any) -> Float[Array, " point"]:
        places = jax.vmap(coordinates, (None, 0))(self.space, self.points)
        return row_sum(jnp.square, places - coordinates(self.space, state)[None]) / 4


class NearestNeighbors(_Scattered):
    """The mean value of the `k` nearest points (book, section 8.2).

    A step too short to leave a point's neighbourhood goes nowhere, so at `gamma=1` the values may
    drift for ever.

    Args:
        space: Distances are Euclidean, with each of its bounded axes scaled to [0, 1].
        points: The size of an even grid along every axis or along each, or else the states.
        k: How many points to average. Ties go to the earlier point.

    Example:
        >>> import admjax as adm
        >>> U = adm.mdps.NearestNeighbors(adm.Box(0.0, 1.0), 3, k=2).fit([1, 2, 4])
        >>> float(U(0.9))
        3.0
    """

    k: int = eqx.field(static=True)

    def __init__(self, space: Box, points: Points, *, k: int = 1) -> None:
        super().__init__(space, points)
        self.k = as_count("k", k)
        if len(self.points) < self.k:
            raise ValueError(f"k is {k}, but there are only {len(self.points)} points.")

    def weights(self, state: Any) -> Blend:
        distances = self._squared_distances(state)
        nearest = jnp.argmin(distances)[None] if self.k == 1 else lax.top_k(-distances, self.k)[1]
        # A state that is not a number has no neighbours.
        return nearest.astype(jnp.int32), 1 / self.k + 0 * distances[nearest]


class KernelSmoothing(_Scattered):
    """A mean over all the points, weighted by their distance `d` (book, section 8.3).

    Args:
        space, points: As for `NearestNeighbors`.
        kernel: `"gaussian"` for weights `exp(-d**2 / (2 * bandwidth**2))`, or `"inverse"` for
            `1 / d`.
        bandwidth: By default 0.6 of the spacing that the points would have on an even grid.

    Example:
        >>> import admjax as adm
        >>> U = adm.mdps.KernelSmoothing(adm.Box(0.0, 1.0), 2, kernel="inverse").fit([0, 8])
        >>> round(float(U(0.25)), 4)
        2.0
    """

    kernel: str = eqx.field(static=True)
    bandwidth: Float[Array, ""] | None

    def __init__(
        self,
        space: Box,
        points: Points,
        *,
        kernel: Literal["gaussian", "inverse"] = "gaussian",
        bandwidth: ArrayLike | None = None,
    ) -> None:
        super().__init__(space, points)
        if kernel not in _KERNELS:
            raise ValueError(f"There is no kernel {kernel!r}. {suggestion(str(kernel), _KERNELS)}")
        if kernel == "inverse" and bandwidth is not None:
            raise ValueError("The inverse kernel has no bandwidth.")
        self.kernel, self.bandwidth = kernel, None
        if kernel == "gaussian":
            default = _SPACING_SHARE / max(len(self.points) ** (1 / space.low.size) - 1, 1)
            width = as_real("bandwidth", default if bandwidth is None else bandwidth, above=0)
            self.bandwidth = to_device(width, self.points.dtype)

    def weights(self, state: Any) -> Blend:
        distances = self._squared_distances(state)
        if self.bandwidth is None:
            weights = lax.rsqrt(jnp.maximum(distances, jnp.finfo(distances.dtype).tiny))
        else:
            # Measured from the nearest point, the weights cannot all underflow.
            weights = jnp.exp((distances.min() - distances) / (2 * self.bandwidth**2))
        return jnp.arange(len(weights), dtype=jnp.int32), weights / weights.sum()


class _Gridded(Local):
    """Values on an even grid. A state outside it takes the value of the nearest state inside."""

    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, space: Box, points: int | tuple[int, ...]) -> None:
        self.space, self.shape = space, grid_shape(space, points)
        self.values = to_device(np.zeros(math.prod(self.shape)), space.low.dtype)

    @property
    def points(self) -> Float[Array, "point ..."]:
        """The grid, with the last axis varying fastest."""
        return grid_points(self.space, self.shape)

    @property
    def _strides(self) -> Int[np.ndarray, " d"]:
        return np.cumprod([1, *self.shape[:0:-1]], dtype=np.int32)[::-1]

    def _cell(self, state: Any) -> tuple[Int[Array, ""], Float[Array, " d"]]:
        """The index of the low corner of the cell, and how far the state is along each axis."""
        low, high, cells = self.space.low, self.space.high, np.array(self.shape, np.int32) - 1
        share = ((as_member(self.space, state) - low) / (high - low)).ravel()
        position = jnp.clip(share, 0, 1) * cells
        # Rounding must not give a grid point a share of its neighbour's value, which may be huge.
        miss = lax.stop_gradient(jnp.round(position) - position)
        reach = (abs(low) / (high - low)).ravel() * cells + position
        blur = jnp.minimum(_POINT_ROUNDINGS * unit_roundoff(position.dtype) * reach, _MOST_BLUR)
        position += jnp.where(abs(miss) <= blur, miss, 0)
        corner = jnp.clip(position.astype(jnp.int32), 0, cells - 1)
        return row_sum(jnp.multiply, corner, jnp.asarray(self._strides)), position - corner


class MultilinearInterpolation(_Gridded):
    """A blend of the `2**d` corners of the grid cell around a state (book, section 8.4).

    Args:
        space: The grid includes its bounds. A state outside takes the nearest value inside.
        points: The grid's size along every axis, or along each.

    Example:
        >>> import admjax as adm
        >>> U = adm.mdps.MultilinearInterpolation(adm.Box(0.0, 1.0, (2,)), 2).fit([0, 0, 0, 8])
        >>> float(U([0.5, 0.25]))
        1.0
    """

    def __init__(self, space: Box, points: int | tuple[int, ...]) -> None:
        super().__init__(space, points)

    @property
    def _work(self) -> int:
        return 2 ** len(self.shape)

    def weights(self, state: Any) -> Blend:
        corner, fractions = self._cell(state)
        sides = self._sides
        factors = (jnp.where(far, f, 1 - f) for far, f in zip(sides, fractions, strict=True))
        return corner + self._strides @ sides, jnp.asarray(math.prod(factors))

    @property
    def _sides(self) -> Int[np.ndarray, "d corner"]:
        return np.indices((2,) * len(self.shape), np.int8).reshape(len(self.shape), -1)

    def _gather(self, indices: Int[Array, "row k"], shares: Float[Array, "row k"]) -> Expectation:
        """One cell's corners share one index into shifted views, which saves reading the rest."""
        if indices.shape[1] != self._work or self._work > _MOST_VIEWS:
            return super()._gather(indices, shares)
        offsets, low, columns = self._strides @ self._sides, indices[:, 0], jnp.unstack(shares.T)
        length = len(self.values) - offsets[-1]
        return (
            lambda U: sum(  # pyright: ignore[reportReturnType]
                column * take(U.values[offset : offset + length], low)
                for column, offset in zip(columns, offsets, strict=True)
            )
        )


class SimplexInterpolation(_Gridded):
    """A blend of the `d + 1` corners of the simplex around a state (book, section 8.5).

    The corners lie on the walk from the cell's low corner along the axes in order of decreasing
    fraction, and the weights are the gaps between those fractions. The arguments are those of
    `MultilinearInterpolation`.

    Example:
        >>> import admjax as adm
        >>> U = adm.mdps.SimplexInterpolation(adm.Box(0.0, 1.0, (2,)), 2).fit([0, 0, 0, 8])
        >>> float(U([0.5, 0.25]))
        2.0
    """

    def __init__(self, space: Box, points: int | tuple[int, ...]) -> None:
        super().__init__(space, points)

    @property
    def _work(self) -> int:
        return len(self.shape) ** 2

    def weights(self, state: Any) -> Blend:
        corner, fractions = self._cell(state)
        # Comparing all pairs of a few axes is much faster than sorting them.
        column, axes = fractions[:, None], np.arange(len(fractions))
        earlier = axes[None] < axes[:, None]
        rank = jnp.where(earlier, fractions[None] >= column, fractions[None] > column).sum(1)
        steps = np.arange(len(fractions) + 1)[:, None]
        walked = jnp.where(rank[None] < steps, self._strides[None], 0).sum(1, dtype=jnp.int32)
        ordered = jnp.where(rank[None] == steps, fractions[None], 0).sum(1)
        return corner + walked, -jnp.diff(ordered, prepend=1)
