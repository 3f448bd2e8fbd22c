"""The reward that a Markov chain expects in its first so many steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import dot, unit_roundoff
from ..._numerics.control import select
from ..._numerics.summation import absorbed, accurate_dot

Values = Float[Array, " s"]
Scalar = Float[Array, ""]
Totals = Float[Array, " checkpoint"]
Marks = Int[Array, " checkpoint"]

_MOST_DENSE_STATES = 512
# A cycle may gather the rounding of up to this many steps, and still count as closed.
_MOST_ROUNDED_STEPS = 1024


def running_totals(
    expect: Callable[[Values], Values], start: Values, rewards: Values, marks: Marks
) -> Totals:
    """The totals by each mark, where `expect` looks one step ahead."""
    if len(start) > _MOST_DENSE_STATES:
        # Rows that miss 1 by a rounding would otherwise compound from step to step.
        sums = expect(jnp.ones_like(start))
        return _by_cycles(lambda ahead: expect(ahead) / sums, start, rewards, marks)
    chain = jax.vmap(expect, out_axes=1)(jnp.eye(len(start), dtype=start.dtype))
    return _by_doubling(chain, start, rewards, marks)


def _by_doubling(
    chain: Float[Array, "s s"], start: Values, rewards: Values, marks: Marks
) -> Totals:
    """Squaring subtracts nothing, so it keeps the digits of a chain that mixes slowly."""

    def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        left, chain, earned, totals, shares = carry
        chain /= chain.sum(1, keepdims=True)
        odd = left % 2 == 1
        totals += jnp.where(odd, dot(shares, earned), 0)
        shares = jnp.where(odd[:, None], dot(shares, chain), shares)
        return left // 2, dot(chain, chain), earned + dot(chain, earned), totals, shares

    totals, shares = jnp.zeros(len(marks), start.dtype), jnp.tile(start, (len(marks), 1))
    first = marks, chain, rewards, totals, shares
    return lax.while_loop(lambda carry: carry[0].any(), double, first)[3]


class _Sum(NamedTuple):
    """A total over some steps, what rounding has kept out of it, and the state after them."""

    state: Array
    steps: Int[Array, ""]
    total: Scalar
    lost: Scalar


def _by_cycles(
    expect: Callable[[Values], Values], start: Values, rewards: Values, marks: Marks
) -> Totals:
    """Add up the rewards step by step, and skip whole cycles once their expectations repeat.

    Brent's method finds the cycle: each state is compared with one that is kept for twice as long
    as the last.
    """
    zero, u = jnp.zeros((), start.dtype), unit_roundoff(start.dtype)

    def advance(old: _Sum) -> _Sum:
        reward = accurate_dot(start, old.state) + old.lost
        return _Sum(expect(old.state), old.steps + 1, *absorbed(old.total, reward))

    def search(carry: tuple[_Sum, _Sum, Values, Array]) -> tuple[_Sum, _Sum, Values, Array]:
        # Each state is judged by the size of the rewards that it expects.
        kept, now, sizes = *carry[:2], expect(carry[2])
        kept, now = select(now.steps // 2 >= kept.steps, now, kept), advance(now)
        period = now.steps - kept.steps
        slack = 4 * u * jnp.minimum(period, _MOST_ROUNDED_STEPS)
        # Over a few steps, a chain that mixes slowly would pass for one that has settled.
        closed = (abs(now.state - kept.state) <= slack * sizes).all() & (2 * period >= kept.steps)
        return kept, now, sizes, closed

    first = _Sum(rewards, jnp.int32(0), zero, zero)
    kept, now, _, repeats = lax.while_loop(
        lambda carry: (carry[1].steps < marks[-1]) & ~carry[3],
        search,
        (first, first, abs(rewards), jnp.bool_(False)),
    )
    period, earned = now.steps - kept.steps, (now.total - kept.total) + (now.lost - kept.lost)
    # Each mark is moved back by whole cycles, so that one more pass meets them all.
    cycles = jnp.where(repeats, jnp.maximum(marks - kept.steps, 0) // period, 0)
    stops = marks - cycles * period
    order = jnp.argsort(stops)

    def until(old: _Sum, stop: Array) -> tuple[_Sum, Scalar]:
        new = lax.while_loop(lambda now: now.steps < stop, advance, old)
        return new, new.total

    totals = lax.scan(until, first, stops[order])[1]
    return jnp.zeros_like(totals).at[order].set(totals) + cycles * earned
