"""Transition probabilities as a linear map, whatever way they are stored."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import take
from ..._numerics.implicit import Linear, LinearSolver, series_solve, span_of_sizes
from ..._numerics.summation import row_sum
from ...core import FiniteProblem
from ...core._interfaces import Lattice

Scalar = Float[Array, ""]
Values = Float[Array, " s"]
Table = Float[Array, "s a"]
Actions = Int[Array, " s"]
States = Bool[Array, " s"]
Pairs = Bool[Array, "s a"]
# From the probabilities, rewards and next values along a last axis, to one number for each row.
RowFunction = Callable[[Array, Array, Array], Array]

# A table-free problem lists about this many outcomes at a time, which stay in cache.
_CHUNK_OUTCOMES = 2**20


class TransitionOperator(eqx.Module):
    """A row of outcomes for each state and action. With one action, it is a Markov chain.

    A new way to store a model gives `expect`, `follow` and `audit`, and `map_rows` if backups that
    are not linear should work on it. The rest have defaults.
    """

    # Whether rows reach every state. Those often mix at once, round much, and are slow to copy.
    wide_rows: ClassVar[bool] = False

    @abc.abstractmethod
    def expect(self, U: Values) -> Table:
        """The expected `U` at the next state, for every state and action."""

    @abc.abstractmethod
    def follow(self, actions: Actions) -> "TransitionOperator":
        """The chain that takes these actions. It keeps no rewards."""

    def mix(self, probabilities: Table) -> "TransitionOperator":
        """The chain that draws its actions."""
        return MixedOperator(self, probabilities)

    def map_rows(self, function: RowFunction, U: Values) -> Table:
        """`function(probs, rewards, U[next states])` of each row, if built with `keep_rewards`.

        The three arrays share a shape. Rows may be padded with outcomes of probability 0.
        """
        raise NotImplementedError

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        """How far each row's sum may be from 1, and the most roundings in a term of `expect`.

        The first is infinite or NaN for a row with a negative entry or an unknown successor.
        Both may be generous while they come to less than the relative accuracy `needed`. A table
        that a constructor has `checked` need not be read.
        """
        raise NotImplementedError

    def highest(self, U: Values) -> Table | Scalar:
        """At least the greatest `U` among each row's possible outcomes, with no rounding."""
        return U.max()

    def expect_from(self, U: Values, state: Int[Array, ""]) -> Float[Array, " a"]:
        """One state's part of `expect`."""
        return self.expect(U)[state]

    @property
    def picks_rows(self) -> bool:
        """Whether it has `pick_rows`."""
        return False

    def pick_rows(self, rows: Int[Array, " n"]) -> Callable[[Values], Array]:
        """Some entries of `expect`, by `state * n_actions + action`, from a copy in float32."""
        raise NotImplementedError

    @property
    def can_factorise(self) -> bool:
        """Whether its chains have `factorise`. A sparse model is never made dense for that."""
        return False

    def factorise(self, discounts: Values) -> Callable[[Values, bool], Values]:
        """A function of `b` and `transposed` that solves a chain's `(I - discounts T) x = b`."""
        raise NotImplementedError

    def tangent_solver(self, discounts: Values, U: Values) -> LinearSolver:
        """A solver of that system for the derivatives of the values `U`."""
        return series_solver(U)

    @property
    def stored_outcomes(self) -> int:
        """How many probabilities are held in memory."""
        return 0

    @property
    def fits_one_kernel(self) -> bool:
        """Whether a solve is small and plain enough to be compiled whole."""
        return False

    def lattice(self) -> Lattice | None:
        """The problem's faster form, which takes all the states at once."""
        return None

    def split_problem(self) -> tuple["TransitionOperator", FiniteProblem | None]:
        """The arrays with a row for each state, and the problem that all the rows read."""
        return self, None

    def with_problem(self, problem: FiniteProblem | None) -> "TransitionOperator":
        """The reverse of `split_problem`."""
        return self


class MixedOperator(TransitionOperator):
    """The chain of a stochastic policy, without merging its actions' successors."""

    operator: TransitionOperator
    probabilities: Table

    def expect(self, U: Values) -> Table:
        return row_sum(jnp.multiply, self.probabilities, self.operator.expect(U))[:, None]

    def follow(self, actions: Actions) -> TransitionOperator:
        return self


def series_solver(U: Values) -> LinearSolver:
    """Sums the series of any contraction, deep enough for the derivatives of `U`."""

    def solve(A: Linear, b: Values, transposed: bool) -> Values:
        # A state that is seldom visited still counts if its value is far larger than others.
        return series_solve(A, b, transposed, depth=span_of_sizes(U) if transposed else 1)

    return solve


def by_chunks(function: Callable[[Int[Array, " n"]], Any], n_states: int, outcomes: int) -> Any:
    """`function(arange(n_states))`, a few states at a time; each state has so many `outcomes`."""
    chunks = -(-n_states * outcomes // _CHUNK_OUTCOMES)
    size = -(-n_states // chunks)
    states = jnp.arange(size, dtype=jnp.int32)
    # The checkpoint keeps reverse mode from storing every chunk's outcomes.
    one = jax.checkpoint(
        lambda first: function(jnp.minimum(first + states, n_states - 1)), prevent_cse=False
    )
    parts = lax.map(one, jnp.arange(0, n_states, size, dtype=jnp.int32))
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2)[:n_states], parts)


def by_state(by_action: Float[Array, "a ..."]) -> Table:
    """An array with the action first and the states in any shape, as a table."""
    return by_action.reshape(len(by_action), -1).T


def chosen(actions: Actions, n_actions: int) -> Pairs:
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


def by_outcome(rewards: Array | None, shape: tuple[int, ...]) -> Float[Array, "s a k"]:
    """Rewards by pair or by outcome, in the shape of the probabilities."""
    assert rewards is not None, "A backup that calls map_rows must set maps_rows = True."
    return jnp.broadcast_to(rewards.reshape(*shape[:2], -1), shape)
