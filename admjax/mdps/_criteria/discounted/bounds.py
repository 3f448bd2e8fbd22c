"""When discounted values are close enough, by the bounds of MacQueen and Porteus.

If one backup changes every value by between `low` and `high`, the fixed point lies between
`c * low` and `c * high` above the result, with `c = gamma / (1 - gamma)`. That holds for any
input, so a solver may take any shortcut between backups.

Those bounds are shared by all the states, so they say little of a value far below the largest.
Where there is one, the default tolerance goes on *by state*, until each has settled on its own
scale.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ...._numerics.arrays import unit_roundoff
from ...._numerics.control import run_if
from ...._numerics.reductions import extremes
from ....core._iteration import Status
from ....models._operators import Actions, Scalar, rows_of
from ..._backups.base import Backup
from ..._model.failures import Code
from ..._model.model import Model
from ..._model.rounding import DEFAULT_ACCURACY, LOOSEST_ACCURACY
from ..._model.scales import least_scale, relative_change, term_sizes
from ..base import Settings, Sweep

# The share of its own size to which the default tolerance finds even the smallest value.
_ACCURACY_BY_STATE = 1e-6


class Bounds(NamedTuple):
    """The fixed point is within `bound` of the backup's output plus `shift`.

    Attributes:
        low, high: The least and the greatest change.
        noise: The rounding error of one change.
        size: The magnitude of the input.
        scale: The magnitude of the fixed point.
        tol: The bound to reach.
        error: The likely error, where `bound` is the worst.
        smallest: The least magnitude of the fixed point at a state that is not terminal.
        allowed: The error that this can bear.
    """

    shift: Scalar
    bound: Scalar
    low: Scalar
    high: Scalar
    noise: Scalar
    size: Scalar
    scale: Scalar
    tol: Scalar
    error: Scalar
    smallest: Scalar
    allowed: Scalar

    @property
    def span(self) -> Scalar:
        return self.high - self.low


def bounds_of(backup: Backup, tol: Scalar | None, sweep: Sweep) -> Bounds:
    """What one backup proves of the fixed point."""
    model, rounding, (before, _, after) = backup.model, backup.model.rounding, sweep
    gamma, u = model.gamma, unit_roundoff(before.dtype)
    (low, high), (least, greatest), (_, size) = extremes(after - before, after, abs(before))
    largest_change = jnp.maximum(high, -low)
    out = jnp.maximum(greatest, -least)
    noise = backup.rounding(size, out) + u * largest_change

    c = gamma / (1 - gamma)
    shift = c * (low + high) / 2
    scale = jnp.maximum(greatest + shift, -least - shift)
    # Rows that miss 1 contract at a slightly different rate.
    gap = (1 - gamma) - gamma * rounding.miss
    # The model's own numbers were rounded too: its probabilities and gamma move the values.
    per_step = noise + c * rounding.miss * largest_change + 1.5 * u * scale
    bound = c * (high - low) / 2 + per_step / gap + u * (scale + 4 * abs(shift))
    bound = jnp.where(gap > 0, bound + model.start_rounding * scale, jnp.inf)
    error = c * (high - low) / 2 + 4 * u * scale / (1 - gamma)
    smallest = jnp.zeros_like(scale)
    if tol is None:
        tol = DEFAULT_ACCURACY * scale
        [(smallest, _)] = extremes(jnp.where(model.terminal, jnp.inf, abs(after + shift)))
    allowed = jnp.maximum(_ACCURACY_BY_STATE, 64 * u / (1 - gamma)) * smallest
    return Bounds(shift, bound, low, high, noise, size, scale, tol, error, smallest, allowed)


def judge(
    status: Status,
    settings: Settings,
    model: Model,
    bounds: Bounds,
    residual: Scalar,
    stuck: Bool[Array, ""],
    given_up: Bool[Array, ""],
) -> Status:
    """Whether the shared bounds meet the tolerance, or never will."""
    gamma, rounding, u = model.gamma, model.rounding, unit_roundoff(model.gamma.dtype)
    at_floor = (bounds.span <= 2 * u * bounds.scale) | (stuck & (bounds.span <= 4 * bounds.noise))
    # A warm start far above the answer has rounding of its own, which further sweeps remove.
    at_floor &= bounds.size <= 2 * bounds.scale
    if settings.residual_tol is not None:
        met, hopeless = residual < settings.residual_tol, given_up
    elif settings.budget.tol is not None:
        met = bounds.bound <= bounds.tol
        hopeless = given_up | (at_floor & (1.5 * u * bounds.scale > bounds.tol * (1 - gamma)))
    else:
        hopeless = given_up | at_floor
        says_something = bounds.bound <= bounds.scale + rounding.reward_size + rounding.cancelled
        # Rounding adds up over 1 / (1 - gamma) steps, unless episodes end far sooner.
        may_end = (bounds.smallest <= bounds.error) | model.terminal.any()
        is_short = may_end & (2 * u * bounds.scale <= LOOSEST_ACCURACY * rounding.reward_size)
        is_close = is_short | (2 * u <= LOOSEST_ACCURACY * (1 - gamma))
        met = (bounds.bound <= bounds.tol) | (hopeless & says_something & is_close)
    status = status.unless_decided(~jnp.isfinite(bounds.scale + bounds.span), Code.OVERFLOW)
    status = status.unless_decided(met, Code.CONVERGED)
    return status.unless_decided(hopeless, Code.IMPRECISE, number=bounds.bound)


def change_by_state(
    backup: Backup, sweep: Sweep, actions: Actions, needed: Bool[Array, ""]
) -> Scalar:
    """The largest change as a share of its state's scale, if it is `needed`."""
    model, (before, Q, after) = backup.model, sweep

    def measure(one: Scalar) -> Scalar:
        # Unless it depends on what `run_if` passes through, XLA may do all this in any case.
        U = one * before
        scales = rows_of(term_sizes(model, U, Q), actions)[:, 0] + backup.bonus()
        return relative_change(after - U, scales, least_scale(model))

    return run_if(needed, measure, jnp.ones_like(model.gamma))


def judge_by_state(
    status: Status,
    gamma: Scalar,
    bounds: Bounds,
    change: Scalar,
    at_floor: Bool[Array, ""],
    rounds: Int[Array, ""],
) -> Status:
    """Whether every state has settled, after so many `rounds` by state."""
    met = change <= _ACCURACY_BY_STATE / 4 * (1 - gamma)
    met &= jnp.maximum(bounds.high, -bounds.low) <= 2 * bounds.tol * (1 - gamma)
    status = status.unless_decided(~jnp.isfinite(bounds.scale + bounds.span), Code.OVERFLOW)
    status = status.unless_decided(met | at_floor, Code.CONVERGED)
    # By now the discount alone has shrunk any error through the whole range of the numbers.
    too_many = rounds * (1 - gamma) > 4 * jnp.log(jnp.finfo(gamma.dtype).max)
    return status.unless_decided(too_many, Code.IMPRECISE, number=bounds.bound)
