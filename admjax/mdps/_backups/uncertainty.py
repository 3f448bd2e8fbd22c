"""Sets of distributions over the outcomes of each row, and the member with the least mean.

In both kinds, that member favours the outcomes below some threshold at the cost of those above.
Outcomes that tie are treated alike, so listing one twice changes nothing.
"""

import abc
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..._numerics.arrays import stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.barriers import prevent_fusion
from ...core._errors import ROW_TOLERANCE
from .thresholds import ByOutcome, ByRow, falling, fold, is_shared, lowest, threshold, total


class UncertaintySet(eqx.Module):
    """A set of distributions for each row.

    Attributes:
        valid: Whether the row's parameters make a set that is not empty.
    """

    valid: Bool[Array, " row"]

    def least_mean(self, values: ByOutcome) -> ByRow:
        """The least expectation of `values`. Its derivative is that of the worst distribution's."""
        fixed, numbers = stop_gradients((self, values))
        if is_shared(values, len(self.valid)):
            mean = fixed._mean_in_order(numbers)
        else:
            mean = prevent_fusion(lambda x: fixed._mean(x, fixed._threshold(x)), numbers)
        return with_derivatives((self, values), mean, None, jnp.bool_(True), expression=_worst_mean)

    def worst(self, values: ByOutcome) -> ByOutcome:
        """The distribution that attains `least_mean`."""
        values = lax.stop_gradient(values)
        return self._distribution(values, stop_gradients(self)._threshold(values))

    @abc.abstractmethod
    def widest(self) -> ByOutcome:
        """A member that allows every outcome that any member does."""

    @abc.abstractmethod
    def _threshold(self, values: ByOutcome) -> ByRow: ...

    @abc.abstractmethod
    def _mean(self, values: ByOutcome, threshold: ByRow) -> ByRow:
        """The mean under `_distribution`, which writes no table."""

    @abc.abstractmethod
    def _mean_in_order(self, values: ByOutcome) -> ByRow:
        """The same for values that the rows share, in one pass from one end to the other."""

    @abc.abstractmethod
    def _distribution(self, values: ByOutcome, threshold: ByRow) -> ByOutcome: ...


class Ball(UncertaintySet):
    """An L1 ball on the support of `probs`. So much is `moved` from the best to the worst."""

    probs: ByOutcome
    moved: ByRow

    @classmethod
    def of(cls, probs: ByOutcome, radius: ByRow) -> Self:
        valid = radius >= 0
        return cls(valid, probs, jnp.where(radius < 2, jnp.where(valid, radius, 0), 2) / 2)

    def widest(self) -> ByOutcome:
        return self.probs

    def _threshold(self, values: ByOutcome) -> ByRow:
        return threshold(values, self.probs, self.moved)

    def _mean(self, values: ByOutcome, threshold: ByRow) -> ByRow:
        capped = total(lambda p, x, t: p * jnp.minimum(x, t), self.probs, values, threshold[None])
        return capped - self.moved * (threshold - lowest(values, self.probs))

    def _mean_in_order(self, values: ByOutcome) -> ByRow:
        def add(carry: tuple[ByRow, ...], at: Array) -> tuple[ByRow, ...]:
            (mean, left, least), p, x = carry, self.probs[at], values[at]
            return mean + jnp.clip(p - left, 0, p) * x, left - p, jnp.where(p > 0, x, least)

        zero = jnp.zeros_like(self.moved)
        mean, _, least = fold(add, (zero, self.moved, zero), falling(values))
        return mean + self.moved * least

    def _distribution(self, values: ByOutcome, threshold: ByRow) -> ByOutcome:
        probs, below = self.probs, values < threshold[None]
        upper = total(lambda p, x, t: jnp.where(x < t, 0, p), probs, values, threshold[None])
        left = _shared(upper - self.moved, probs, values, threshold)
        added = _shared(self.moved, probs, values, lowest(values, lax.stop_gradient(probs)))
        return jnp.where(below, probs, 0) + left + added


class Intervals(UncertaintySet):
    """Probabilities from `lower` to `lower + spare`. What is `free` goes to the worst first."""

    lower: ByOutcome
    spare: ByOutcome
    free: ByRow

    @classmethod
    def of(cls, lower: ByOutcome, upper: ByOutcome) -> Self:
        """Bounds that miss a sum of 1 only as rounded probabilities do are scaled to meet it."""
        lower, upper = (jnp.where(x < 0, 0, jnp.where(x > 1, 1, x)) for x in (lower, upper))
        least, most = (total(lambda x: x, lax.stop_gradient(x)) for x in (lower, upper))
        crossed = total(lambda x, y: ~(x <= y), *lax.stop_gradient((lower, upper)))
        valid = (crossed == 0) & (least <= 1 + ROW_TOLERANCE) & (most >= 1 - ROW_TOLERANCE)
        scale = jnp.where(valid, jnp.clip(1, least, most), 1)[None]
        lower, spare = lower / scale, (upper - lower) / scale
        return cls(valid, lower, spare, _not_negative(1 - total(lambda x: x, lower)))

    def widest(self) -> ByOutcome:
        room = total(lambda x: x, self.spare)
        return self.lower + self.spare * (self.free / jnp.where(room > 0, room, 1))[None]

    def _threshold(self, values: ByOutcome) -> ByRow:
        return -threshold(-values, self.spare, self.free)

    def _mean(self, values: ByOutcome, threshold: ByRow) -> ByRow:
        def add(carry: tuple[ByRow, ByRow], at: Array) -> tuple[ByRow, ByRow]:
            filled = jnp.where(values[at] < threshold, self.spare[at], 0)
            return carry[0] + (self.lower[at] + filled) * values[at], carry[1] - filled

        mean, left = fold(add, (jnp.zeros_like(threshold), self.free), len(values))
        return mean + jnp.maximum(left, 0) * threshold

    def _mean_in_order(self, values: ByOutcome) -> ByRow:
        def add(carry: tuple[ByRow, ByRow], at: Array) -> tuple[ByRow, ByRow]:
            (mean, left), spare = carry, self.spare[at]
            return mean + (self.lower[at] + jnp.clip(left, 0, spare)) * values[at], left - spare

        return fold(add, (jnp.zeros_like(self.free), self.free), falling(-values))[0]

    def _distribution(self, values: ByOutcome, threshold: ByRow) -> ByOutcome:
        def filled(spare: Array, values: Array, threshold: Array) -> Array:
            return jnp.where(values < threshold, spare, 0)

        tables = self.spare, values, threshold[None]
        rest = _shared(self.free - total(filled, *tables), self.spare, values, threshold)
        return self.lower + filled(*tables) + rest


def _worst_mean(inputs: tuple[UncertaintySet, ByOutcome], *_: object) -> ByRow:
    rows, values = inputs
    return (rows.worst(values) * values).sum(0)


def _shared(amount: ByRow, weights: ByOutcome, values: ByOutcome, level: ByRow) -> ByOutcome:
    """`amount`, divided among the outcomes at `level` in proportion to their weights.

    The shares are held fixed. They are among equal values, and their derivative could overflow.
    """

    def counted(weights: Array, values: Array, level: Array) -> Array:
        return jnp.where(values == level, weights, 0)

    tables = lax.stop_gradient(weights), values, level[None]
    whole = total(counted, *tables)[None]
    return _not_negative(amount)[None] * (counted(*tables) / jnp.where(whole > 0, whole, 1))


def _not_negative(amount: ByRow) -> ByRow:
    """Only rounding takes it below 0, so its derivative is kept."""
    return amount - lax.stop_gradient(jnp.minimum(amount, 0))
