"""Rows that many actions share, each of whose expectations is taken once."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import take
from ..._numerics.control import run_if
from ..._numerics.xla.barriers import prevent_hoisting
from ...core._errors import ROW_TOLERANCE
from .base import Actions, Pairs, Scalar, Table, TransitionOperator, Values, rows_of
from .sparse import SparseOperator


class SharedOperator(TransitionOperator):
    """The tables of a `PostDecisionMDP`."""

    post: Int[Array, "s a"]
    successors: Int[Array, "p k"]
    probs: Float[Array, "p k"]

    def expect(self, U: Values) -> Table:
        return take(self.by_row(U), self.post)

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        rows = self.post[state]
        return (take(self.probs, rows) * take(U, take(self.successors, rows))).sum(-1)

    def follow(self, actions: Actions) -> TransitionOperator:
        post = rows_of(self.post, actions)
        if 2 * len(self.probs) <= len(post):
            return SharedOperator(post, self.successors, self.probs)
        return SparseOperator(take(self.successors, post), take(self.probs, post))

    @property
    def stored_outcomes(self) -> int:
        return self.probs.size

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        rows = SparseOperator(self.successors[:, None], self.probs[:, None])
        miss = rows.audit(needed, n_states, checked)[0][:, 0]
        sound, unknown = miss <= ROW_TOLERANCE, (self.post < 0) | (self.post >= len(miss))

        def locate(unknown: Pairs) -> Pairs:
            return unknown | ~prevent_hoisting(sound, unknown)[self.post]

        # The worst sound row speaks for all, which spares a pass over the pairs.
        faulty = run_if(~sound.all(), locate, unknown)
        return jnp.where(faulty, jnp.inf, jnp.where(sound, miss, 0).max()), self.probs.shape[1]

    def by_row(self, U: Values) -> Float[Array, " p"]:
        """The expected `U` after each post-decision state."""
        # XLA would fuse a sum by columns into the gather that reads it, and redo it for each pair.
        return (self.probs * take(U, self.successors)).sum(-1)
