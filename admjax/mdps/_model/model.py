"""A finite problem as arrays and an operator, with the changes that solvers make to it."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.reductions import midrange
from ..._numerics.shapes import chex
from ..._numerics.summation import accurate_sum, row_sum
from ...models._operators import (
    Actions,
    Pairs,
    Scalar,
    States,
    Table,
    TransitionOperator,
    Values,
    rows_of,
)
from .rounding import Rounding

PolicyTable = Actions | Table


class Model(eqx.Module):
    """An MDP, or with one action the chain of a policy. Terminal states are worth exactly 0.

    Attributes:
        R: What each action is worth before any later value; minus infinity if it is not available.
        rounding: What bounds the error of a backup. A chain made between backups needs none.
        own_rewards: Whether it was made with the problem's own rewards.
    """

    operator: TransitionOperator
    R: Table
    gamma: Scalar
    terminal: States
    start: Values
    rounding: Rounding = None  # pyright: ignore[reportAssignmentType]
    own_rewards: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        chex.assert_rank([self.R, self.gamma], [2, 0])
        chex.assert_shape([self.terminal, self.start], self.R.shape[:1])

    @property
    def n_actions(self) -> int:
        return self.R.shape[1]

    @property
    def available(self) -> Pairs:
        return ~jnp.isneginf(self.R)

    @property
    def discounts(self) -> Values:
        """`gamma`, or 0 at a terminal state."""
        return jnp.where(self.terminal, 0, self.gamma)

    def expect(self, U: Values) -> Table:
        """The expected `U` at the next state; 0 from a terminal state."""
        return jnp.where(self.terminal[:, None], 0, self.operator.expect(U))

    def lookahead(self, U: Values) -> Table:
        """`Q = R + gamma T U`."""
        return self.R + self.discounts[:, None] * self.operator.expect(U)

    def sweep(self, U: Values) -> Values:
        """`lookahead` for a chain."""
        return self.lookahead(U)[:, 0]

    def at_start(self, U: Values) -> Scalar:
        """The mean of `U` at the start, whose probabilities need not add up to exactly 1."""
        total, weight = accurate_sum(jnp.stack([self.start * U, self.start]))
        return total / stop_gradients(weight)

    @property
    def start_rounding(self) -> float:
        """The most that `at_start` errs, as a share of the largest value."""
        return (2 * math.ceil(math.log2(len(self.start))) + 4) * unit_roundoff(self.start.dtype)

    def centre(self, U: Values) -> Scalar:
        """The constant to take off `U` to bring it to about 0; none if some state must stay 0."""
        return jnp.where(self.terminal.any(), 0, midrange(U))

    def under(self, policy: PolicyTable, *, with_rounding: bool = False) -> "Model":
        """The chain of `actions[s]` or `probabilities[s, a]`."""
        rounding = self.rounding.under(*stop_gradients((self.R, policy))) if with_rounding else None
        if policy.ndim == 1:
            operator, R = self.operator.follow(policy), rows_of(self.R, policy)
        else:
            operator = self.operator.mix(policy)
            R = row_sum(jnp.multiply, policy, jnp.where(self.available, self.R, 0))[:, None]
        return self.changed(operator=operator, R=R, rounding=rounding)

    def stopping(self, states: States) -> "Model":
        """The same model with these states terminal too."""
        R = jnp.where(states[:, None] & self.available, 0, self.R)
        return self.changed(R=R, terminal=self.terminal | states)

    def without(self, pairs: Pairs) -> "Model":
        """The same model with these actions unavailable too."""
        return self.changed(R=jnp.where(pairs, -jnp.inf, self.R))

    def changed(self, **fields: Any) -> "Model":
        return dataclasses.replace(self, **fields)
