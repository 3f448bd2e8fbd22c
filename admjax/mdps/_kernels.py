"""Expectations over next states, in the fastest form for each way of storing them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import dot, take, unit_roundoff
from .._numerics.control import run_if
from .._numerics.reductions import extremes, totals
from .._numerics.summation import miss_from_one, roundings, row_sum
from .._numerics.xla.barriers import prevent_hoisting
from ..core import FiniteProblem
from ..core._interfaces import Lattice, Outcomes, settled_outcomes
from ..models._mdp import Overflow, outcome_tables

Scalar = Float[Array, ""]
Values = Float[Array, " s"]
Table = Float[Array, "s a"]
Actions = Int[Array, " s"]

# The roundoffs by which a constructor lets a row miss 1, beyond those of adding it up.
_CHECKED_MISS = 33
# A table-free problem lists about this many outcomes at a time, which stay in cache.
_CHUNK_OUTCOMES = 2**20
# One policy's outcomes are stored if there are at most this many, and else listed every sweep.
_MOST_STORED_OUTCOMES = 2**25


class Kernel(eqx.Module):
    """Transition probabilities as a linear map. With one action, it is a Markov chain."""

    @abc.abstractmethod
    def expect(self, U: Values) -> Table:
        """The expected `U` at the next state, for every state and action."""

    @abc.abstractmethod
    def follow(self, actions: Actions) -> "Kernel":
        """The chain that takes these actions."""

    def mix(self, probabilities: Table) -> "Kernel":
        """The chain that draws its actions."""
        return Mixed(self, probabilities)

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        """One row of `expect`."""
        return self.expect(U)[state]

    @property
    def stored_outcomes(self) -> int:
        """How many probabilities are held in memory."""
        return 0

    def audit(self, needed: Scalar, n_states: int) -> tuple[Table, Array | int]:
        """How far each row's sum may be from 1, and the most roundings in a term of `expect`.

        The first is infinite or NaN for a row with a negative entry or an unknown successor.
        Both may be generous while they come to less than the relative accuracy `needed`.
        """
        raise NotImplementedError


class Dense(Kernel):
    """`T[s, a, s']`. If a constructor has `checked` it, the audit need not read it.

    It is held as a matrix: XLA would fuse a reshape into each product, and then use one core.
    """

    rows: Float[Array, "s*a s"]
    checked: Bool[Array, ""] | bool = False

    @property
    def T(self) -> Float[Array, "s a s"]:
        return self.rows.reshape(self.rows.shape[1], -1, self.rows.shape[1])

    def expect(self, U: Values) -> Table:
        return dot(self.rows, U).reshape(len(U), -1)

    def follow(self, actions: Actions) -> Kernel:
        return Dense(rows_of(self.T, actions)[:, 0])

    def mix(self, probabilities: Table) -> Kernel:
        return Dense(dot(probabilities[:, None, :], self.T)[:, 0])

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        return dot(self.T[state], U)

    @property
    def stored_outcomes(self) -> int:
        return self.rows.size

    def audit(self, needed: Scalar, n_states: int) -> tuple[Table, Array | int]:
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

        rough_will_do = (width + _CHECKED_MISS) * u <= needed
        miss = jnp.full(self.T.shape[:2], (width + _CHECKED_MISS) * u, self.T.dtype)
        miss = run_if(rough_will_do & ~jnp.asarray(self.checked), rough, miss)
        return run_if(~rough_will_do, tight, (miss, jnp.int32(width)))


class Padded(Kernel):
    """Lists of successors."""

    successors: Int[Array, "s a k"]
    probs: Float[Array, "s a k"]
    overflow: Overflow | None = None

    def expect(self, U: Values) -> Table:
        expected = row_sum(lambda p, i: p * take(U, i), self.probs, self.successors)
        if (more := self.overflow) is None:
            return expected
        return expected + more.total(more.probs * take(U, more.successors), expected.shape)

    def follow(self, actions: Actions) -> Kernel:
        if (more := self.overflow) is not None:
            state, action = jnp.divmod(more.rows, self.probs.shape[1])
            probs = jnp.where(actions[state] == action, more.probs, 0)
            more = Overflow(state, more.successors, probs, None, more.width)
        return Padded(rows_of(self.successors, actions), rows_of(self.probs, actions), more)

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
    def stored_outcomes(self) -> int:
        return self.probs.size

    def audit(self, needed: Scalar, n_states: int) -> tuple[Table, Array | int]:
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


class Listed(Kernel):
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

    def follow(self, actions: Actions) -> Kernel:
        if self.actions is not None:
            return self
        chain = dataclasses.replace(self, scales=rows_of(self.scales, actions), actions=actions)
        if self.problem.n_states * self.width > _MOST_STORED_OUTCOMES:
            return chain

        def chunk(states: Int[Array, " n"]) -> tuple[Array, Array]:
            probs, successors, _ = chain._outcomes(states)
            return successors, probs * chain.scales[states, :, None]

        return Padded(*by_chunks(chunk, len(actions), self.width))

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        probs, successors, _ = self._outcomes(state[None])
        return self.scales[state] * (probs[0] * take(U, successors[0])).sum(-1)

    def audit(self, needed: Scalar, n_states: int) -> tuple[Table, Array | int]:
        # A lattice may add the outcomes in any order.
        return self.miss, (self.width if self.lattice() else roundings(self.width)) + 1

    def lattice(self) -> Lattice | None:
        """The problem's faster form, which takes all the states at once."""
        return self.problem._lattice() if self.states is None else None

    def _outcomes(self, rows: Int[Array, " n"]) -> Outcomes:
        states = rows if self.states is None else take(self.states, rows)
        if self.actions is None:
            return outcome_tables(self.problem, states)
        listed = jax.vmap(lambda s, a: settled_outcomes(self.problem, s, a))(
            states, self.actions[rows]
        )
        return jax.tree.map(lambda table: table[:, None], listed)


class Mixed(Kernel):
    """The chain of a stochastic policy, without merging its actions' successors."""

    kernel: Kernel
    probabilities: Table

    def expect(self, U: Values) -> Table:
        return row_sum(jnp.multiply, self.probabilities, self.kernel.expect(U))[:, None]

    def follow(self, actions: Actions) -> Kernel:
        return self


def by_chunks(function: Callable[[Int[Array, " n"]], Any], n_states: int, outcomes: int) -> Any:
    """`function(arange(n_states))`, a few states at a time; each state has so many `outcomes`."""
    chunks = -(-n_states * outcomes // _CHUNK_OUTCOMES)
    size = -(-n_states // chunks)
    states = jnp.arange(size, dtype=jnp.int32)
    # The checkpoint keeps reverse mode from storing every chunk's outcomes.
    one = jax.checkpoint(
        lambda first: function(jnp.minimum(first + states, n_states - 1)), prevent_cse=False
    )  # pyright: ignore[reportPrivateImportUsage]
    parts = lax.map(one, jnp.arange(0, n_states, size, dtype=jnp.int32))
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2)[:n_states], parts)


def by_state(by_action: Float[Array, "a ..."]) -> Table:
    """An array with the action first and the states in any shape, as a table."""
    return by_action.reshape(len(by_action), -1).T


def chosen(actions: Actions, n_actions: int) -> Bool[Array, "s a"]:
    """Flags for the one action that each state takes."""
    return actions[:, None] == jnp.arange(n_actions)[None]


def rows_of(table: Array, actions: Actions) -> Array:
    """`table[s, actions[s]]` for every `s`, keeping an action axis of length 1."""
    n_states, n_actions = table.shape[:2]
    if n_actions == 1:
        return table
    if jax.typeof(table).sharding.mesh.auto_axes:
        # On a mesh, flat indices would have every device fetch the whole table.
        picked = actions.reshape(-1, *[1] * (table.ndim - 1))
        return jnp.take_along_axis(table, picked, 1, mode="promise_in_bounds")
    rows = jnp.arange(n_states, dtype=jnp.int32) * n_actions + actions
    return take(lax.collapse(table, 0, 2), rows)[:, None]
