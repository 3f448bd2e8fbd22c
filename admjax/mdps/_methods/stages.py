"""The values at one step of a horizon, held so that a long one in float32 keeps its digits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.reductions import extremes, magnitude
from ..._numerics.summation import two_sum
from ..._numerics.xla.barriers import prevent_folding
from ...models._operators import Scalar, Values
from .._backups.base import Backup
from .._model.model import Model
from .._model.rounding import LOOSEST_ACCURACY

# Past this many steps in float32, what all the values share is kept apart from them.
_LONG = 1000


class Stage(NamedTuple):
    """The values with some steps left, their magnitude, and a bound on their error.

    Attributes:
        level: What is to be added to every value, as a sum and what that lost to rounding.
        drift: For each state, how many steps have moved it the same way as the one before.
    """

    U: Float[Array, "*state"]
    size: Scalar
    bound: Scalar
    level: tuple[Scalar, Scalar] | None = None
    drift: Int[Array, "*state"] | None = None

    @property
    def values(self) -> Float[Array, "*state"]:
        return self.U if self.level is None else self.U + sum(self.level)

    def levelled(self, model: Model, later: "Stage") -> "Stage":
        """Discount the level, and move it to the value nearest 0, so that none loses digits."""
        if self.level is None:
            return self
        (level, lost), gamma, u = self.level, model.gamma, unit_roundoff(self.U.dtype)
        [(least, greatest)] = extremes(self.U)
        shift, decay = jnp.clip(-gamma * level, least, greatest), (1 - gamma) * level
        # Unless it is 1, gamma was rounded too.
        noise = u * (self.size + 3 * (abs(shift) + abs(decay)) + (gamma < 1) * abs(level))
        return self._replace(
            U=self.U - shift,
            size=jnp.maximum(greatest - shift, shift - least),
            bound=self.bound + noise + model.rounding.miss * later.size,
            level=two_sum(level, shift - decay + gamma * lost),
        )

    def drifted(self, later: "Stage", latest: "Stage") -> "Stage":
        """With this step counted in `drift`."""
        if later.drift is None:
            return self
        moves = jnp.sign(self.U - later.U) * jnp.sign(later.U - latest.U)
        return self._replace(drift=later.drift + (moves > 0))


def first_stage(
    backup: Backup, final: Values, horizon: int
) -> tuple[Stage, Callable[[Stage], Array]]:
    """The stage with no steps left, and the lookahead of any stage, by action and with no level."""
    model, (shape, lookahead) = backup.model, backup.by_action()
    final, zero = final.astype(model.R.dtype).reshape(shape), jnp.zeros_like(model.gamma)
    first = Stage(final, magnitude(prevent_folding(stop_gradients(final))), zero)
    if horizon * unit_roundoff(zero.dtype) > LOOSEST_ACCURACY:
        first = first._replace(drift=jnp.zeros(shape, jnp.int32))
    if horizon <= _LONG or zero.dtype != jnp.float32:
        return first, lambda stage: lookahead(stage.U)

    # The level passes through a backup as it is, but has a part in the derivatives.
    passed = model.gamma * model.expect(jnp.ones_like(model.start))
    slopes = (passed - stop_gradients(passed)).T.reshape(-1, *shape)

    def without_level(stage: Any) -> Array:
        Q = lookahead(stage.U)
        if backup.affine:
            return Q + stage.level[0] * slopes
        whole = jnp.where(jnp.isfinite(Q), lookahead(stage.values), 0)
        return stop_gradients(Q) + (whole - stop_gradients(whole))

    return first._replace(level=(zero, zero)), without_level
