"""No table at all: a problem lists its outcomes whenever they are needed."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import take
from ..._numerics.summation import roundings, row_sum
from ...core import FiniteProblem
from ...core._interfaces import Lattice, Outcomes, settled_outcomes
from .._mdp.entries import outcome_tables
from .base import (
    Actions,
    RowFunction,
    Scalar,
    Table,
    TransitionOperator,
    Values,
    by_chunks,
    by_state,
    rows_of,
)
from .sparse import SparseOperator

# One policy's outcomes are stored if there are at most this many, and else listed every sweep.
_MOST_STORED_OUTCOMES = 2**25


class ListedOperator(TransitionOperator):
    """A problem's own `outcomes`, listed afresh for a chunk of states at a time.

    Attributes:
        scales: What renormalises each row.
        actions: The one action of each state, if this is a chain.
        states: The state of each row, if this holds only some.
    """

    problem: FiniteProblem
    scales: Table
    miss: Table
    width: int = eqx.field(static=True)
    actions: Actions | None = None
    states: Int[Array, " s"] | None = None

    def expect(self, U: Values) -> Table:
        if self.actions is None and (lattice := self.lattice()):
            expected = lattice.expect(U.reshape(lattice.shape))
            return by_state(jnp.broadcast_to(expected, (self.scales.shape[1], *lattice.shape)))

        def chunk(states: Int[Array, " n"]) -> Table:
            probs, successors, _ = self._outcomes(states)
            return row_sum(lambda p, i: p * take(U, i), probs, successors)

        return self.scales * by_chunks(chunk, len(self.scales), self.scales.shape[1] * self.width)

    def follow(self, actions: Actions) -> TransitionOperator:
        if self.actions is not None:
            return self
        chain = dataclasses.replace(self, scales=rows_of(self.scales, actions), actions=actions)
        too_large = self.problem.n_states * self.width > _MOST_STORED_OUTCOMES
        return chain if too_large else chain.tabulated()

    def tabulated(self) -> SparseOperator:
        """The same rows, stored."""

        def chunk(states: Int[Array, " n"]) -> SparseOperator:
            probs, successors, _ = self._outcomes(states)
            return SparseOperator(successors, probs * self.scales[states, :, None])

        return by_chunks(chunk, len(self.scales), self.scales.shape[1] * self.width)

    def map_rows(self, function: RowFunction, U: Values) -> Table:
        def chunk(states: Int[Array, " n"]) -> Table:
            probs, successors, rewards = self._outcomes(states)
            return function(probs * self.scales[states, :, None], rewards, take(U, successors))

        return by_chunks(chunk, len(self.scales), self.scales.shape[1] * self.width)

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        probs, successors, _ = self._outcomes(state[None])
        return self.scales[state] * (probs[0] * take(U, successors[0])).sum(-1)

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        # A lattice may add the outcomes in any order.
        return self.miss, (self.width if self.lattice() else roundings(self.width)) + 1

    def lattice(self) -> Lattice | None:
        return self.problem._lattice() if self.states is None else None

    def split_problem(self) -> tuple[TransitionOperator, FiniteProblem | None]:
        return self.with_problem(None), self.problem

    def with_problem(self, problem: FiniteProblem | None) -> TransitionOperator:
        return dataclasses.replace(self, problem=problem)

    def _outcomes(self, rows: Int[Array, " n"]) -> Outcomes:
        states = rows if self.states is None else take(self.states, rows)
        if self.actions is None:
            return outcome_tables(self.problem, states)
        listed = jax.vmap(lambda s, a: settled_outcomes(self.problem, s, a))
        return jax.tree.map(lambda table: table[:, None], listed(states, self.actions[rows]))
