"""How narrow the gap between the bounds should become."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._numerics.arrays import unit_roundoff
from .._stakes import Stakes
from .tables import Found, Scalar, Tables

# With no `tol`, the search aims for the first share of the value, and fails short of the second.
_AIM, _CLOSE = 1e-4, 1e-2
# About the share of its worst case that rounding really takes.
_LIKELY = 0.02


class Gaps(NamedTuple):
    """The gap to aim for, the widest that counts as converged, and the precision to work to."""

    aim: Scalar
    close: Scalar
    grain: Scalar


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

    def gaps(self, best: Found, seen: Scalar) -> "Gaps":
        """`seen` is the upper bound of an agent that sees the state."""
        if self.tol is not None:
            tol = self.tol * (1 - 8 * unit_roundoff(self.tol.dtype))
            return Gaps(tol, tol, jnp.maximum(tol, best.rounding))
        # A value near zero counts as the reward of one step, and an offset does not count.
        value = jnp.maximum(jnp.minimum(abs(best.lower), abs(best.upper)), best.reward)
        cap = self.stakes.cap(seen - best.lower)
        size = jnp.minimum(jnp.minimum(value, self.stakes.spread), cap)
        # Rounding is an excuse only while it is small beside the value, or beside every reward.
        excuse = jnp.minimum(2 * best.rounding, _CLOSE * jnp.maximum(value, self.least))
        # The allowance for rounding is a worst case. Where it could hide small stakes, the policy
        # goes on improving well below it.
        heeded = jnp.where(cap < value, _LIKELY, 1).astype(value.dtype)
        aim = jnp.nan_to_num(jnp.maximum(_AIM * size, heeded * excuse), posinf=0)
        close = jnp.nan_to_num(jnp.maximum(_CLOSE * size, excuse), posinf=0)
        return Gaps(aim, close, jnp.maximum(aim, heeded * best.rounding))
