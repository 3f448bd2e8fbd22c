"""Optimal values without a certificate, for solves inside other algorithms."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.ties import best_index, tie_share
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models._operators import Actions, DenseOperator, Scalar, Table, Values
from .._backups.base import Backup
from .._backups.expected import ExpectedBackup
from .._model.model import Model


def fixed_point(backup: Backup, U: Values, budget: Budget) -> tuple[Values, Actions, Status]:
    """The discounted values of a valid model, from `U`, with their actions and a status.

    It compiles in a fraction of the time that a certified solve takes, and has no derivative.
    Where policies can be evaluated by a linear solve it is policy iteration, and exact. Otherwise
    it sweeps until no value changes by more than a share `budget.tol` of itself.
    """
    backup, U = stop_gradients((backup, U))
    model = backup.model

    def improve(state: tuple[Values, Actions], status: Status, _: Array) -> Any:
        highest, actions = state
        chain = model.under(actions)
        U = chain.operator.factorise(chain.discounts)(chain.R[:, 0], False)
        greedy = best_index(model.lookahead(U))
        # Each state's own record counts: a total would lose small gains beside a large one.
        better = (highest < U).any() & (greedy != actions).any()
        return (jnp.maximum(U, highest), greedy), status.unless_decided(~better, CONVERGED)

    def sweep(state: tuple[Values, Actions], status: Status, iteration: Array) -> Any:
        Q = backup.lookahead(state[0])
        U, tol = backup.combine(Q), tie_share(Q.dtype) if budget.tol is None else budget.tol
        moving = (abs(U - state[0]) > tol * abs(U)).any()
        # Rounding can hold values in a cycle for ever, long after the discount has done its work.
        moving &= model.gamma**iteration > tol * unit_roundoff(U.dtype)
        return (U, best_index(Q)), status.unless_decided(~moving, CONVERGED)

    direct = backup.affine and backup.greedy and model.operator.can_factorise
    first = jnp.full_like(U, -jnp.inf) if direct else U, best_index(backup.lookahead(U))
    (U, actions), status, _ = iterate(improve if direct else sweep, first, budget)
    return U, actions, status


def dense_backup(T: Float[Array, "s a s"], R: Table, gamma: Scalar) -> Backup:
    """The expected backup of bare tables. What a row lacks to 1 ends the episode."""
    never, start = jnp.zeros(len(R), bool), jnp.zeros(len(R), R.dtype)
    operator = DenseOperator(lax.collapse(T, 0, 2))
    return ExpectedBackup(model=Model(operator, R, jnp.asarray(gamma, R.dtype), never, start))
