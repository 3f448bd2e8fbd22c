"""A full table of probabilities."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import dot, take, unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.implicit import LinearSolver
from ..._numerics.linear import factorise_dominant
from ..._numerics.reductions import extremes, totals
from ..._numerics.summation import miss_from_one
from ..._numerics.xla.barriers import prevent_hoisting
from .._checks import CHECKED_MISS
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

# Up to the first size a linear solve beats slow sweeps; up to the second, a derivative's series.
_MOST_FACTORISED, _MOST_FACTORISED_FOR_TANGENTS = 4096, 1024


class DenseOperator(TransitionOperator):
    """`T[s, a, s']`.

    It is held as a matrix: XLA would fuse a reshape into each product, and then use one core.
    """

    rows: Float[Array, "s*a s"]
    rewards: Array | None = None
    wide_rows: ClassVar[bool] = True

    @property
    def T(self) -> Float[Array, "s a s"]:
        return self.rows.reshape(self.rows.shape[1], -1, self.rows.shape[1])

    def expect(self, U: Values) -> Table:
        return dot(self.rows, U).reshape(len(U), -1)

    def follow(self, actions: Actions) -> TransitionOperator:
        return DenseOperator(rows_of(self.T, actions)[:, 0])

    def mix(self, probabilities: Table) -> TransitionOperator:
        return DenseOperator(dot(probabilities[:, None, :], self.T)[:, 0])

    def map_rows(self, function: RowFunction, U: Values) -> Table:
        T = self.T
        return function(T, by_outcome(self.rewards, T.shape), jnp.broadcast_to(U, T.shape))

    def highest(self, U: Values) -> Table:
        return jnp.where(self.rows > 0, U[None], -jnp.inf).max(1).reshape(len(U), -1)

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        return dot(self.T[state], U)

    @property
    def picks_rows(self) -> bool:
        return True

    def pick_rows(self, rows: Int[Array, " n"]) -> Callable[[Values], Array]:
        picked = take(self.rows, rows).astype(jnp.float32)
        # About their mean, the terms and their roundings mostly cancel over a wide row.
        return lambda U: U.mean() + dot(picked, (U - U.mean()).astype(jnp.float32))

    @property
    def can_factorise(self) -> bool:
        return self.rows.shape[1] <= _MOST_FACTORISED

    def factorise(self, discounts: Values) -> Callable[[Values, bool], Values]:
        identity = jnp.eye(len(self.rows), dtype=self.rows.dtype)
        return factorise_dominant(identity - discounts[:, None] * self.rows)

    def tangent_solver(self, discounts: Values, U: Values) -> LinearSolver:
        if len(U) > _MOST_FACTORISED_FOR_TANGENTS:
            return series_solver(U)
        solve = self.factorise(discounts)
        return lambda _, b, transposed: solve(b, transposed)

    @property
    def stored_outcomes(self) -> int:
        return self.rows.size

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        width, u = self.T.shape[-1], unit_roundoff(self.T.dtype)

        def rough(carry: Table) -> Table:
            table = prevent_hoisting(self, carry)
            miss = abs(table.expect(jnp.ones(width, carry.dtype)) - 1) + width * u
            [(least, greatest)] = extremes(table.T, axis=2)
            return jnp.where((least >= 0) & (greatest < 2), miss, jnp.inf)

        def tight(carry: tuple[Table, Array]) -> tuple[Table, Array]:
            T = prevent_hoisting(self, carry).T
            # Adding a zero does not round.
            above, below = totals((T > 0).astype(jnp.int32), (T < 0).astype(jnp.int32), axis=2)
            return jnp.where(below > 0, jnp.inf, miss_from_one(T, tight=True)), above.max()

        rough_will_do = (width + CHECKED_MISS) * u <= needed
        miss = jnp.full(self.T.shape[:2], (width + CHECKED_MISS) * u, self.T.dtype)
        miss = run_if(rough_will_do & ~jnp.asarray(checked), rough, miss)
        return run_if(~rough_will_do, tight, (miss, jnp.int32(width)))
