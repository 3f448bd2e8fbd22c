"""Weighted quantiles of many rows at once, without sorting each row.

Tables here are by `[outcome, row]`, so that every operation runs along the rows. Values that all
the rows share have one column.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import Tree
from ..._numerics.implicit import with_derivatives

ByOutcome = Float[Array, "k #row"]
ByRow = Float[Array, " row"]

# So many outcomes are taken in one pass over the rows; a narrow row in one pass altogether.
_BLOCK, _NARROW = 8, 16
# Comparing every pair of outcomes beats bisection up to this width.
_MOST_COMPARED = 96


def fold(
    step: Callable[[Tree, Int[Array, ""]], Tree], first: Tree, order: int | Int[Array, " k"]
) -> Tree:
    """`step(carry, outcome)` for each outcome in `order`, or for so many in turn.

    On a CPU this is several times faster than a reduction of a computed table.
    """
    outcomes = np.arange(order, dtype=np.int32) if isinstance(order, int) else order
    looped = 0 if len(outcomes) <= _NARROW else len(outcomes) // _BLOCK * _BLOCK

    def block(carry: Tree, part: Any) -> tuple[Tree, None]:
        return functools.reduce(step, part, carry), None

    if looped:
        first, _ = lax.scan(block, first, outcomes[:looped].reshape(-1, _BLOCK))
    return block(first, outcomes[looped:])[0]


def total(term: Callable[..., Array], *tables: Array) -> ByRow:
    """`term(*tables).sum(0)` by a `fold`. The first table is full, and the others broadcast."""

    def add(before: ByRow, at: Array) -> ByRow:
        return before + term(*(table[at if len(table) > 1 else 0] for table in fixed))

    def plain(tables: tuple[Array, ...], *_: object) -> ByRow:
        return term(*tables).sum(0)

    fixed = stop_gradients(tables)
    found = fold(add, jnp.zeros_like(fixed[0][0]), len(fixed[0]))
    return with_derivatives(tables, found, None, jnp.bool_(True), expression=plain)


def is_shared(values: ByOutcome, n_rows: int) -> bool:
    """Whether several rows have the same values, so that one sort orders them all."""
    return values.shape[1] < n_rows


def falling(values: ByOutcome) -> Int[Array, " k"]:
    """The order of shared values, from the highest."""
    return jnp.argsort(-values[:, 0]).astype(jnp.int32)


def lowest(values: ByOutcome, weights: ByOutcome, at_least: ByRow | None = None) -> ByRow:
    """The lowest value of each row that has weight; infinite if there is none."""

    def step(least: ByRow, at: Array) -> ByRow:
        counts = weights[at] > 0
        counts &= True if at_least is None else values[at] >= at_least
        return jnp.where(counts & (values[at] < least), values[at], least)

    return fold(step, jnp.full_like(weights[0], jnp.inf), len(values))


def threshold(values: ByOutcome, weights: ByOutcome, budget: ByRow) -> ByRow:
    """The lowest value with weight above which a row weighs at most `budget`; 0 if it has none."""
    if is_shared(values, len(budget)):
        return _in_shared_order(values, weights, budget)
    find = _by_comparison if len(values) <= _MOST_COMPARED else _by_bisection
    found = find(values, weights, budget)
    return jnp.where(jnp.isinf(found), 0, found)


def _in_shared_order(values: ByOutcome, weights: ByOutcome, budget: ByRow) -> ByRow:
    def step(carry: tuple[ByRow, ByRow], at: Array) -> tuple[ByRow, ByRow]:
        above, found = carry
        within = (weights[at] > 0) & (above <= budget)
        return above + weights[at], jnp.where(within, values[at], found)

    zero = jnp.zeros_like(budget)
    return fold(step, (zero, zero), falling(values))[1]


def _by_comparison(values: ByOutcome, weights: ByOutcome, budget: ByRow) -> ByRow:
    def step(above: ByOutcome, at: Array) -> ByOutcome:
        return above + jnp.where(values[at][None] > values, weights[at][None], 0)

    above = fold(step, jnp.zeros_like(weights), len(values))
    return lowest(values, jnp.where(above <= budget[None], weights, 0))


def _by_bisection(values: ByOutcome, weights: ByOutcome, budget: ByRow) -> ByRow:
    """Halving the bits, and not the numbers, ends within as many passes as a number has bits."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")

    def ordered(bits: Array) -> Array:
        """From a float's bits to an integer in the same order, and back."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    def number(rank: Array) -> ByRow:
        return lax.bitcast_convert_type(ordered(rank), values.dtype)

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low & high) + ((low ^ high) >> 1)
        pivot = number(middle)
        above = total(lambda w, x, pivot: jnp.where(x > pivot, w, 0), weights, values, pivot[None])
        fits = (above <= budget) | (low >= high)
        return jnp.where(fits, low, middle + 1), jnp.where(fits, middle, high)

    ends = lowest(values, weights), -lowest(-values, weights)
    low, high = (ordered(lax.bitcast_convert_type(end, integer)) for end in ends)
    first = jnp.minimum(low, high), high
    _, high = lax.while_loop(lambda bracket: (bracket[0] < bracket[1]).any(), halve, first)
    return lowest(values, weights, number(high))
