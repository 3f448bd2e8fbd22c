"""Gauss-Seidel value iteration (book, section 7.6).

The states are backed up one after another, so each sees the new values of those before it.
"""

from typing import ClassVar, Unpack

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from ...core import FiniteProblem
from ...models._operators import Values
from .._criteria.base import Certificate, Criterion, Iterates
from .._solution import Solution
from .._solve.method import Method
from .._solve.options import Options, checked
from .._solve.running import run


def gauss_seidel_value_iteration(
    mdp: FiniteProblem, *, residual_tol: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """`value_iteration` that updates states in order and in place (book, section 7.6).

    It takes fewer sweeps, but they cannot be vectorised, so it is for teaching and not for speed.
    """
    return run(mdp, GaussSeidel(), residual_tol=residual_tol, **checked(options))


class GaussSeidel(Method):
    """Sweeps in place. The full backup that follows each sweep only certifies it."""

    iterates: ClassVar[Iterates] = Iterates(in_place=True)
    can_shard: ClassVar[bool] = False

    def step(
        self, criterion: Criterion, last: Certificate, carry: None
    ) -> tuple[Values, int, None]:
        backup, U = criterion.backup, last.sweep.before
        floor = jnp.broadcast_to(criterion.floor, U.shape)

        def update(state: Int[Array, ""], U: Values) -> Values:
            best = jnp.maximum(backup.at_state(U, state), floor[state])
            return U.at[state].set(jnp.where(backup.model.terminal[state], 0, best))

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(U)), update, U), 0, carry
