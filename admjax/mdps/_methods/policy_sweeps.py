"""Evaluating a policy by sweeps of its chain. A backup follows, so none of this needs a bound."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ..._numerics.arrays import unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.reductions import extremes, magnitude, spread, totals
from ..._numerics.xla import unrolling
from ..._numerics.xla.backend import backend_of
from ...models._operators import Scalar, Values
from .._criteria.base import Evaluation
from .._model.graph import reaching
from .._model.model import Model

# A chain with this many outcomes no longer fits the fast caches.
_LEAST_COARSE = 2**16
# How much the changes of a sweep may differ through rounding alone.
_ROUNDOFFS = 8


def evaluate_if_wanted(
    evaluate: Callable[[Callable[[], Model], Values], tuple[Values, Any]],
    model: Model,
    task: Evaluation,
    U: Values,
    must_end: bool,
) -> tuple[Values, Int[Array, ""]]:
    """`evaluate(follow, U)`, where `follow` makes the policy's chain, or else `U` and no work.

    With no discount, a policy that never ends has no values to solve for. If it `must_end`, it is
    skipped, and plain backups then expose its cycle.
    """
    wanted, follow = task.wanted, functools.partial(model.under, task.policy)
    if task.stopped is not None:
        chain = follow().stopping(task.stopped)
        follow = chain.changed
        if must_end:
            wanted &= reaching(chain, chain.available, chain.terminal).all()

    def evaluated(carry: tuple[Values, Array]) -> tuple[Values, Array]:
        U = carry[0] if task.stopped is None else jnp.where(task.stopped, 0, carry[0])
        U, work = evaluate(follow, U)
        return U, jnp.int32(work)

    return run_if(wanted, evaluated, (U, jnp.int32(0)))


def sweep_times(chain: Model, U: Values, count: Int[Array, ""] | int) -> Values:
    """Sweep a chain `count` times."""
    # One sweep a trip keeps each in a fusion of its own. Otherwise XLA computes it again for each
    # use, or fuses it into gathers of gathers.
    return lax.fori_loop(0, count, lambda _, U: chain.sweep(U), U)


def sweep_until(
    chain: Model, U: Values, span: Scalar, most: int, roundoffs: int = 0
) -> tuple[Values, Int[Array, ""]]:
    """Sweep a chain until its changes differ by at most `span` and so many `roundoffs`."""
    count = backend_of().sweeps_per_check

    def block(carry: tuple[Values, Array, Array]) -> tuple[Values, Array, Array]:
        before, after = _swept(chain, carry[0], count)
        (low, high), (_, size) = extremes(after - before, abs(after))
        floor = roundoffs * unit_roundoff(size.dtype) * size
        return after, carry[1] + count, high - low > span + floor

    U, sweeps, _ = lax.while_loop(
        lambda carry: carry[2] & (carry[1] < most), block, (U, jnp.int32(0), jnp.bool_(True))
    )
    return U, sweeps


def sweep_to_rounding(chain: Model, U: Values, most: int) -> Values:
    """Sweep a chain until its changes differ only by rounding."""
    return sweep_until(chain, U, jnp.zeros((), U.dtype), most, _ROUNDOFFS)[0]


def sweep_quickly(
    chain: Model,
    before: Values,
    after: Values,
    span: Scalar,
    limits: tuple[Scalar, int],
    may_extrapolate: Bool[Array, ""],
) -> tuple[Values, Int[Array, ""]]:
    """`sweep_until` for a discount, from `after`, the sweep of `before`.

    What further sweeps add depends linearly on the last change, and is needed to a few digits
    only. So for a large chain float32 finds it, with half the memory traffic.

    `limits` are the least and the most sweeps. A least is for small values, which `span` does not
    see. They then take no part in any shift that the states share.
    """
    if chain.operator.stored_outcomes < _LEAST_COARSE or after.dtype != jnp.float64:
        return _extrapolate(chain, after, span, limits, may_extrapolate)
    change = after - before
    level = jnp.where(limits[0] > 0, 0, chain.centre(change))
    unit = jnp.maximum(magnitude(change - level), jnp.finfo(change.dtype).tiny)
    coarse = chain.changed(R=((change - level) / unit)[:, None])
    coarse = jax.tree.map(lambda x: x.astype(jnp.float32) if eqx.is_inexact_array(x) else x, coarse)
    span = (span / unit).astype(jnp.float32)
    added, sweeps = _extrapolate(coarse, coarse.R[:, 0], span, limits, may_extrapolate)
    drift = level * (chain.gamma - chain.gamma ** (sweeps + 1)) / (1 - chain.gamma)
    # Added to `after`, a change too small for float32 still counts once.
    return after + unit * (added - coarse.R[:, 0]) + drift, sweeps


def _extrapolate(
    chain: Model,
    U: Values,
    span: Scalar,
    limits: tuple[Array, int],
    may_extrapolate: Bool[Array, ""],
) -> tuple[Values, Int[Array, ""]]:
    """Each block of sweeps is stretched to stand for the slow tail too, if that evens the changes.

    A sweep is affine, so the sweep of the stretched values is known without making it.
    """
    first, count = backend_of().first_sweeps, backend_of().sweeps_per_check
    (least, most), decay = limits, chain.gamma**count
    longest = jnp.where(may_extrapolate, decay / (1 - decay), 0)
    # The bounds do not mind a change that all the states share, unless some must stay at 0.
    shared = jnp.where(chain.terminal.any() | (least > 0), 0, 1 / len(chain.R)).astype(decay.dtype)

    def block(carry: tuple[Values, Values, Array, Array]) -> tuple[Values, Values, Array, Array]:
        old, old_change, sweeps, _ = carry
        before, U = _swept(chain, old, count)
        change = U - before
        fall = old_change - change
        both, square, all_change, all_fall = totals(change * fall, fall * fall, change, fall)
        fit = (both - shared * all_change * all_fall) / (square - shared * all_fall**2)
        fit = jnp.clip(fit, -0.5 * may_extrapolate, longest)
        rest = (1 + fit) * change - fit * old_change
        (low, high), (rest_low, rest_high), (_, size) = extremes(change, rest, abs(U))
        plain = high - low
        noise = _ROUNDOFFS * unit_roundoff(size.dtype) * size * abs(fit)
        stretched = rest_high - rest_low + noise
        stretch = jnp.where(stretched < plain, fit, 0)
        U, change = U + stretch * (U - old), (1 + stretch) * change - stretch * old_change
        return U, change, sweeps + count, jnp.fmin(plain, stretched) > span

    before, U = _swept(chain, U, first)
    carry = U, U - before, jnp.int32(first), spread(U - before) > span
    if unrolling.is_small(U) and not chain.operator.can_factorise:
        # One block, with no test, leaves a single wait in each round of the solve.
        U, _, sweeps, _ = block(carry)
        return U, sweeps
    U, _, sweeps, _ = lax.while_loop(
        lambda carry: (carry[3] | (carry[2] < least)) & (carry[2] < most), block, carry
    )
    return U, sweeps


def _swept(chain: Model, U: Values, count: int) -> tuple[Values, Values]:
    """The values before and after the last of `count` sweeps."""
    return unrolling.repeat(lambda last: (last[1], chain.sweep(last[1])), (U, U), count)
