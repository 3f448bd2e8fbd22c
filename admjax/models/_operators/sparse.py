"""Lists of successors, padded to one width, with an overflow for a few wide rows."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import take, unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.implicit import LinearSolver
from ..._numerics.summation import miss_from_one, roundings, row_sum
from ..._numerics.xla.barriers import prevent_hoisting
from ..._numerics.xla.one_kernel import LARGEST_REDUCTION
from .._checks import CHECKED_MISS
from .._mdp.overflow import Overflow
from .base import (
    Actions,
    RowFunction,
    Scalar,
    Table,
    TransitionOperator,
    Values,
    by_outcome,
    rows_of,
    series_solver,
)

# Wide rows are read in groups whose widths differ by at most this factor.
_GROUP = 16
# A smaller table is audited in less time than it takes to compile the choice not to.
_LEAST_TRUSTED = 2**20


class SparseOperator(TransitionOperator):
    """The tables of a `SparseMDP`. `rewards` are by pair or by outcome, if they are kept."""

    successors: Int[Array, "s a k"]
    probs: Float[Array, "s a k"]
    overflow: Overflow | None = None
    rewards: Array | None = None

    def expect(self, U: Values) -> Table:
        expected = row_sum(lambda p, i: p * take(U, i), self.probs, self.successors)
        if (more := self.overflow) is None:
            return expected
        return expected + more.total(more.probs * take(U, more.successors), expected.shape)

    def follow(self, actions: Actions) -> TransitionOperator:
        if (more := self.overflow) is not None:
            state, action = jnp.divmod(more.rows, self.probs.shape[1])
            probs = jnp.where(actions[state] == action, more.probs, 0)
            more = Overflow(state, more.successors, probs, None, more.width)
        successors, probs = rows_of(self.successors, actions), rows_of(self.probs, actions)
        return SparseOperator(successors, probs, more)

    def map_rows(self, function: RowFunction, U: Values) -> Table:
        padded = self.probs, by_outcome(self.rewards, self.probs.shape), take(U, self.successors)
        mapped = function(*padded)
        if self.overflow is None:
            return mapped
        return _with_wide_rows(function, mapped, padded, self.overflow, U)

    def highest(self, U: Values) -> Table:
        highest = jnp.where(self.probs > 0, take(U, self.successors), -jnp.inf).max(2)
        if (more := self.overflow) is None:
            return highest
        spilled = jnp.where(more.probs > 0, take(U, more.successors), -jnp.inf)
        return highest.ravel().at[more.rows].max(spilled).reshape(highest.shape)

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        expected = (self.probs[state] * take(U, self.successors[state])).sum(-1)
        if (more := self.overflow) is None:
            return expected
        first_row = state * len(expected)
        begin, end = jnp.searchsorted(more.rows, first_row + jnp.array([0, len(expected)]))

        def add(entry: Array, expected: Array) -> Array:
            term = more.probs[entry] * U[more.successors[entry]]
            return expected.at[more.rows[entry] - first_row].add(term)

        return lax.fori_loop(begin, end, add, expected)

    @property
    def picks_rows(self) -> bool:
        return self.overflow is None

    def pick_rows(self, rows: Int[Array, " n"]) -> Callable[[Values], Array]:
        successors, probs = (
            take(lax.collapse(x, 0, 2), rows) for x in (self.successors, self.probs)
        )
        picked = SparseOperator(successors[:, None], probs[:, None].astype(jnp.float32))
        return lambda U: picked.expect(U)[:, 0]

    def tangent_solver(self, discounts: Values, U: Values) -> LinearSolver:
        series = series_solver(U)
        if self.overflow is not None:
            return series
        successors, weights = self.successors[:, 0], -discounts[:, None] * self.probs[:, 0]

        def backward(x: Values) -> Values:
            """One scatter, where the transpose of a sweep has one for each column of successors."""
            at, terms = x.at[successors], weights * x[:, None]
            return at.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

        return lambda A, b, transposed: series(backward if transposed else A, b, transposed)

    @property
    def fits_one_kernel(self) -> bool:
        return math.prod(self.probs.shape[:2]) <= LARGEST_REDUCTION

    @property
    def stored_outcomes(self) -> int:
        return self.probs.size

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        if self.overflow is not None or self.probs.size < _LEAST_TRUSTED:
            return self._audit(n_states)
        *pairs, width = self.probs.shape
        known = (width + CHECKED_MISS) * unit_roundoff(self.probs.dtype)
        miss = run_if(
            ~(jnp.asarray(checked) & (known <= needed)),
            lambda miss: prevent_hoisting(self, miss)._audit(n_states)[0],
            jnp.full(pairs, known, self.probs.dtype),
        )
        return miss, roundings(width)

    def _audit(self, n_states: int) -> tuple[Table, int]:
        def faulty(probs: Array, successors: Array) -> Array:
            fine = (probs >= 0) & (successors >= 0) & (successors < n_states)
            return jnp.where(fine, 0, jnp.inf).astype(probs.dtype)

        faults, terms = row_sum(faulty, self.probs, self.successors), roundings(self.probs.shape[2])
        spilled = 0
        if (more := self.overflow) is not None:
            faults += more.total(faulty(more.probs, more.successors), faults.shape)
            spilled, terms = more.total(more.probs, faults.shape), terms + more.width
        tight = self.probs.dtype == jnp.float32
        return miss_from_one(self.probs, spilled, tight=tight) + faults, terms


def _with_wide_rows(
    function: RowFunction, mapped: Table, padded: tuple[Array, ...], more: Overflow, U: Values
) -> Table:
    """`mapped`, with the rows that overflow done again in full.

    Few rows can be very wide, so taking them in groups by width keeps the work near the outcomes.
    """
    n_rows, size = mapped.size, len(more.rows)
    index, possible = jnp.arange(size, dtype=jnp.int32), more.probs != 0
    first = jnp.full(n_rows, size, jnp.int32).at[more.rows].min(jnp.where(possible, index, size))
    end = jnp.zeros(n_rows, jnp.int32).at[more.rows].max(jnp.where(possible, index + 1, 0))
    flat, least = mapped.ravel(), 1
    while least <= more.width:
        width = min(least * _GROUP - 1, more.width)
        members = (end - first >= least) & (end - first <= width)
        (rows,) = jnp.nonzero(members, size=min(size // least, n_rows), fill_value=n_rows)
        at = jnp.minimum(rows, n_rows - 1)
        own = [lax.collapse(table, 0, 2)[at] for table in padded]
        window = first[at, None] + jnp.arange(width, dtype=jnp.int32)[None]
        inside, window = window < end[at, None], jnp.minimum(window, size - 1)
        rewards = own[1][:, :1].repeat(width, 1) if more.rewards is None else more.rewards[window]
        extra = jnp.where(inside, more.probs[window], 0), rewards, U[more.successors[window]]
        whole = (jnp.concatenate(parts, 1) for parts in zip(own, extra, strict=True))
        flat, least = flat.at[rows].set(function(*whole), mode="drop"), least * _GROUP
    return flat.reshape(mapped.shape)
