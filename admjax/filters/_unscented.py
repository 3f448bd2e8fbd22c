"""The unscented Kalman filter."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._numerics.arrays import dot, stop_gradients
from ..core._errors import as_real
from ._kalman import GaussianBelief, GaussianFilter, Image, cholesky_factor


class Unscented(GaussianFilter):
    """The Kalman filter on `2n + 1` sigma points, with no derivative (book, section 19.5).

    The points are the mean, with weight `spread / (n + spread)`, and the mean plus and minus each
    column of the Cholesky factor of `(n + spread) cov`. They are placed anew after the prediction.
    Beliefs and missing readings are as in `Kalman`.

    Args:
        model: A `GaussianPOMDP` or a `LinearGaussianPOMDP`.
        spread: The book's lambda. It cannot be negative, as a covariance then could be.
    """

    _: dataclasses.KW_ONLY
    spread: ArrayLike = 2.0

    _roundings = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.spread = as_real("spread", self.spread, least=0)

    def _image(self, function: Callable[[Array], Array], belief: GaussianBelief) -> Image:
        n, spread = len(belief.D), jnp.asarray(self.spread, belief.D.dtype)
        steps = jnp.sqrt(n + spread) * cholesky_factor(belief)
        moves = jnp.hstack([jnp.zeros_like(steps[:, :1]), steps, -steps])
        weights = jnp.hstack([spread, jnp.full(2 * n, 0.5, spread.dtype)]) / (n + spread)
        points = belief.mean[:, None] + moves
        values = jax.vmap(function, 1, 1)(points)
        # Measured from the middle point, a large mean loses nothing to the weights' rounding.
        changes = values - values[:, :1]
        if values.shape == points.shape:
            # A part that stands still keeps its spread, which the points' rounding would change.
            still = (values == points).all(1, keepdims=True)
            changes += stop_gradients(jnp.where(still, moves - changes, 0))
        shift = dot(changes, weights)
        return values[:, 0] + shift, moves, changes - shift[:, None], weights
