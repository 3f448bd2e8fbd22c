"""Features of a continuous state, for values that are linear in them (book, section 8.6)."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced
from ...core import Box
from ...core._errors import as_count
from ...core._interfaces import scaled

_MOST_FEATURES = 10**5


class PolynomialFeatures(eqx.Module):
    """Every product of powers of the coordinates, up to a total `degree`, lowest degree first.

    Each axis that has both bounds is first scaled to [-1, 1]. In `d` dimensions there are
    `comb(d + degree, d)` features.

    Example:
        >>> import admjax as adm
        >>> adm.mdps.PolynomialFeatures(adm.Box(-1.0, 1.0, (2,)), 2)([0.5, -1.0]).tolist()
        [1.0, 0.5, -1.0, 0.25, -0.5, 1.0]
    """

    space: Box
    degree: int = eqx.field(static=True)

    def __init__(self, space: Box, degree: int) -> None:
        self.space, self.degree = as_box(space), as_count("degree", degree, least=0)
        _require_few(math.comb(space.low.size + self.degree, self.degree))

    def __call__(self, state: Any) -> Float[Array, " feature"]:
        factors = jnp.pad(coordinates(self.space, state), (1, 0), constant_values=1)
        # Each feature is a product of `degree` factors, of which some are the 1 in front.
        choices = itertools.combinations_with_replacement(range(len(factors)), self.degree)
        columns = np.array(list(choices), np.int32).T
        return math.prod((factors[column] for column in columns), start=factors[:1])


class FourierFeatures(eqx.Module):
    """Products, over the axes, of 1/2 and the sines and cosines of 1 to `order` whole periods.

    In `d` dimensions there are `(2 * order + 1)**d` features. They repeat with the width of
    `space`, which must be bounded, so they cannot tell its opposite sides apart.

    Example:
        >>> import admjax as adm
        >>> adm.mdps.FourierFeatures(adm.Box(0.0, 1.0, (2,)), 3)([0.2, 0.7]).shape
        (49,)
    """

    space: Box
    order: int = eqx.field(static=True)

    def __init__(self, space: Box, order: int) -> None:
        self.space, self.order = as_box(space, bounded=True), as_count("order", order, least=0)
        _require_few((2 * self.order + 1) ** space.low.size)

    def __call__(self, state: Any) -> Float[Array, " feature"]:
        position = coordinates(self.space, state)
        periods = jnp.arange(1, self.order + 1, dtype=position.dtype)
        angles = jnp.outer(np.pi * (position + 1), periods)
        half = jnp.full((len(position), 1), 0.5, position.dtype)
        features, *others = jnp.concatenate([half, jnp.sin(angles), jnp.cos(angles)], 1)
        for waves in others:
            features = jnp.outer(features, waves).ravel()
        return features


def as_box(space: Any, *, bounded: bool = False) -> Box:
    """Refuse anything but a `Box` and, if it must be `bounded`, one with an open or empty axis."""
    if not isinstance(space, Box):
        raise TypeError(f"space must be a Box, not {type(space).__name__}.")
    if bounded and not is_traced(space):
        low, high = np.asarray(space.low).ravel(), np.asarray(space.high).ravel()
        for axis in np.flatnonzero(~((low > -1e30) & (low < high) & (high < 1e30)))[:1]:
            raise ValueError(
                f"space must be bounded and have some width, but axis {axis} runs from "
                f"{low[axis]:g} to {high[axis]:g}. Pass a Box around the states that matter."
            )
    return space


def flattened(state: Any) -> Array:
    """An array or nested lists of numbers as an array; any other pytree as one vector."""
    parts = jax.tree.leaves(state)
    if eqx.is_array_like(state) or (isinstance(state, list) and not any(map(jnp.ndim, parts))):
        return jnp.asarray(state)
    return jnp.concatenate([jnp.ravel(jnp.asarray(part)) for part in parts])


def as_member(space: Box, state: Any) -> Float[Array, "*shape"]:
    """`state` as an array in the type of `space`, whose shape it must have."""
    state = flattened(state).astype(space.low.dtype)
    if state.shape != space.shape:
        raise ValueError(f"A state must have shape {space.shape}, not {state.shape}.")
    return state


def coordinates(space: Box, state: Any) -> Float[Array, " d"]:
    """`state` as a vector, in [-1, 1] along each axis that has both bounds."""
    return scaled(space, as_member(space, state))


def _require_few(count: int) -> None:
    if count > _MOST_FEATURES:
        raise ValueError(f"That makes {count} features, past the limit of {_MOST_FEATURES}.")
