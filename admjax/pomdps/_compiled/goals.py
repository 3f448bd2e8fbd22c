"""How narrow the gap between the bounds should become."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._numerics.arrays import unit_roundoff
from .._stakes import Stakes
from .tables import Found, Scalar, Tables

# With no `tol`, the search aims for the first share of the value, and fails short of the second.
_AIM, _CLOSE = 1e-4, 1e-2


class Goals(NamedTuple):
    """The user's `tol`, or the scales from which a default one follows.

    Attributes:
        least: The value of the smallest reward, if it were paid at every step.
    """

    tol: Scalar | None
    stakes: Stakes
    least: Scalar

    @classmethod
    def of(cls, tables: Tables, span: Scalar, tol: Scalar | None) -> "Goals":
        R = tables.model.R
        return cls(tol, Stakes.of(R, span), jnp.where(R != 0, abs(R), jnp.inf).min() * span)

    def gaps(self, best: Found, seen: Scalar) -> tuple[Scalar, Scalar]:
        """The gap to aim for, and the widest that counts as converged.

        `seen` is the upper bound of an agent that sees the state.
        """
        if self.tol is not None:
            tol = self.tol * (1 - 8 * unit_roundoff(self.tol.dtype))
            return tol, tol
        # A value near zero counts as the reward of one step, and an offset does not count.
        value = jnp.maximum(jnp.minimum(abs(best.lower), abs(best.upper)), best.reward)
        size = jnp.minimum(value, self.stakes.spread)
        size = jnp.minimum(size, self.stakes.cap(seen - best.lower))
        # Rounding is an excuse only while it is small beside the value, or beside every reward.
        rounding = jnp.minimum(2 * best.rounding, _CLOSE * jnp.maximum(value, self.least))
        aim, close = (jnp.maximum(share * size, rounding) for share in (_AIM, _CLOSE))
        return jnp.nan_to_num(aim, posinf=0), jnp.nan_to_num(close, posinf=0)
