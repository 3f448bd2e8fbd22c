"""The sets that actions and observations come from."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import array_module, float_dtype, is_traced, to_device
from ..._numerics.random import sampling
from .._errors.arguments import as_count
from .._pytrees.summaries import summary
from .noise import Normal, Uniform, from_key


class Discrete(eqx.Module):
    """The integers from 0 to `n - 1`."""

    n: int = eqx.field(static=True)

    def __init__(self, n: int) -> None:
        self.n = as_count("n", n)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member."""
        return ()

    def sample(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """A uniformly drawn member."""
        # `jax.random.randint` favours low numbers by as much as a half when there are billions.
        return sampling.below(self.n, from_key(Uniform(2), key))

    def contains(self, value: ArrayLike) -> Bool[Array, ""]:
        """Whether `value` is a member."""
        value = jnp.asarray(value)
        if value.shape != () or not jnp.issubdtype(value.dtype, jnp.integer):
            return jnp.bool_(False)
        return (value >= 0) & (value <= min(self.n - 1, jnp.iinfo(value.dtype).max))


class Box(eqx.Module):
    """Real arrays between `low` and `high`, which broadcast to `shape` and may be infinite."""

    low: Float[Array, "*shape"]
    high: Float[Array, "*shape"]

    __repr__ = summary

    def __init__(
        self,
        low: ArrayLike | Sequence[float],
        high: ArrayLike | Sequence[float],
        shape: tuple[int, ...] | None = None,
    ) -> None:
        xp, dtype = array_module(low, high), float_dtype(low, high)
        bounds = xp.broadcast_arrays(xp.asarray(low), xp.asarray(high))
        if shape is not None:
            bounds = [xp.broadcast_to(bound, shape) for bound in bounds]
        if not is_traced(bounds) and not np.all(bounds[0] <= bounds[1]):
            raise ValueError(f"A Box needs low <= high, but low is {low} and high is {high}.")
        self.low, self.high = (to_device(bound, dtype) for bound in bounds)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one member."""
        return self.low.shape

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*shape"]:
        """A member: uniform between two bounds, half-normal from one, and normal with none."""
        return self._from_normal(from_key(Normal(self.shape), key, self.low.dtype))

    def contains(self, value: ArrayLike) -> Bool[Array, ""]:
        """Whether `value` is a member."""
        value = jnp.asarray(value)
        if value.shape != self.shape:
            return jnp.bool_(False)
        return jnp.all((value >= self.low) & (value <= self.high))

    def _log_density(self, value: ArrayLike) -> Float[Array, ""]:
        """That of `sample`. An axis of no width is certain."""
        value = jnp.asarray(value)
        if value.shape != self.shape:
            raise ValueError(f"A member must have shape {self.shape}, not {value.shape}.")
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        uniform = -jnp.log(jnp.where(low < high, high / 2 - low / 2, 0.5)) - math.log(2)
        normal = jax.scipy.stats.norm.logpdf(value - low - high)
        normal = jnp.where(has_low | has_high, normal + math.log(2), normal)
        density = jnp.where(has_low & has_high, uniform, normal).sum()
        return jnp.where(self.contains(value), density, -jnp.inf)

    def _from_normal(self, normal: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        # `high - low` would overflow where the bounds are the largest floats.
        share = jax.scipy.special.ndtr(normal)
        between = jnp.clip(low * (1 - share) + high * share, low, high)
        return jnp.select(
            [has_low & has_high, has_low, has_high],
            [between, low + abs(normal), high - abs(normal)],
            normal,
        ).astype(self.low.dtype)


Space = Discrete | Box


def per_player(function: Callable[..., Any], space: Any, *values: Any) -> Any:
    """`function(space, *values)` or, in a game, a tuple of that for each player's parts."""
    if not isinstance(space, tuple):
        return function(space, *values)
    values = tuple((None,) * len(space) if value is None else value for value in values)
    for value in values:
        if not isinstance(value, tuple) or len(value) != len(space):
            raise ValueError(
                f"In a game of {len(space)} players, actions, observations and masks are tuples "
                f"with one entry per player, not {type(value).__name__} {value}."
            )
    return tuple(map(function, space, *values))


def as_mask(space: Space, mask: Any) -> Bool[Array, " a"] | None:
    """What `available` returned, as one flag for each discrete action."""
    if not isinstance(space, Discrete):
        return None
    mask = jnp.ones(space.n, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != (space.n,):
        raise ValueError(f"available must have shape ({space.n},), not {mask.shape}.")
    return mask


def blank(space: Space) -> Array:
    """A zero in the shape and type of a member."""
    return jnp.int32(0) if isinstance(space, Discrete) else jnp.zeros_like(space.low)
