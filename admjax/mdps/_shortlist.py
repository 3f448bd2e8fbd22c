"""Cheap backups of a large dense model, over only the actions that are close to the best.

Where wide rows mix at once, values differ little in expectation and few actions can overtake the
best. A full backup follows, so an action that is wrongly left out costs time but no accuracy.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._numerics.arrays import dot, take
from .._numerics.reductions import spread
from .._numerics.xla.backend import backend_of
from ._kernels import Actions, Dense, Scalar, Table, Values, by_chunks, chosen
from ._process import Process

_PAIRS_PER_STATE = 1.5
_LEAST_ACTIONS, _LEAST_OUTCOMES = 4, 2**20
# Backups are brisk while each shrinks the span of the changes this much.
BRISK = 10


def has_shortlist(process: Process) -> bool:
    """Whether a full backup costs much more than one over a shortlist."""
    large = process.kernel.stored_outcomes >= _LEAST_OUTCOMES
    return backend_of().shortlists and large and process.n_actions >= _LEAST_ACTIONS


def back_up_shortlist(
    process: Process, Q: Table, actions: Actions, U: Values, span: Scalar, goal: Scalar
) -> tuple[Values, Int[Array, ""]]:
    """Back `U` up while that is brisk, until the next span should meet `goal`. Counts the backups.

    `Q`, `actions` and `span` are those of the backup that gave `U`.
    """
    assert isinstance(process.kernel, Dense)
    (n_states, n_actions), rows = Q.shape, process.kernel.rows
    merit = jnp.where(chosen(actions, n_actions), jnp.inf, Q - U[:, None])
    _, pairs = lax.top_k(merit.ravel().astype(jnp.float32), int(_PAIRS_PER_STATE * n_states))
    states, R = pairs // n_actions, take(process.R.ravel(), pairs)
    discounts = jnp.where(take(process.terminal, states), 0, process.gamma)

    def back_up(carry: tuple[Values, Scalar, Array, Array]) -> tuple[Values, Scalar, Array, Array]:
        U, span, count, _ = carry
        # In chunks, the rows are read where they lie. Copying them all would take longer.
        later = by_chunks(lambda at: dot(take(rows, take(pairs, at)), U), len(pairs), n_states)
        after = jnp.full_like(U, -jnp.inf).at[states].max(R + discounts * later)
        new = spread(after - U)
        return after, new, count + 1, (BRISK * new < span) & (new / span * new > goal)

    first = U, span, jnp.int32(0), jnp.bool_(True)
    U, _, count, _ = lax.while_loop(lambda carry: carry[3], back_up, first)
    return U, count
