"""Cheap backups of a large dense model, over only the actions that are close to the best.

Where wide rows mix at once, values differ little in expectation and few actions can overtake the
best. A full backup follows, so an action that is wrongly left out costs time but no accuracy.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..._numerics.arrays import take
from ..._numerics.reductions import spread
from ..._numerics.xla.backend import backend_of
from ...models._operators import Scalar, Table, Values, chosen
from .._criteria.base import Evaluation
from .._model.model import Model

_PAIRS_PER_STATE = 1.5
_LEAST_ACTIONS, _LEAST_OUTCOMES = 4, 2**20
# Backups contract fast while each shrinks the span of the changes this much.
FAST_CONTRACTION = 10


def has_shortlist(model: Model) -> bool:
    """Whether a full backup costs much more than one over a shortlist."""
    large = model.operator.stored_outcomes >= _LEAST_OUTCOMES
    return backend_of().shortlists and large and model.n_actions >= _LEAST_ACTIONS


def back_up_shortlist(
    model: Model, Q: Table, task: Evaluation, U: Values
) -> tuple[Values, Int[Array, ""]]:
    """Back `U` up while that contracts fast, until the next span should meet the goal.

    `Q` and `task` come from the backup that gave `U`. Also returns the number of backups.
    """
    (n_states, n_actions), (actions, span, goal, *_) = Q.shape, task
    merit = jnp.where(chosen(actions, n_actions), jnp.inf, Q - U[:, None])
    _, pairs = lax.top_k(merit.ravel().astype(jnp.float32), int(_PAIRS_PER_STATE * n_states))
    states, R = pairs // n_actions, take(model.R.ravel(), pairs)
    discounts = jnp.where(take(model.terminal, states), 0, model.gamma)

    def back_up(carry: tuple[Values, Scalar, Array, Array]) -> tuple[Values, Scalar, Array, Array]:
        U, span, count, _ = carry
        later = model.operator.expect_rows(U, pairs)
        after = jnp.full_like(U, -jnp.inf).at[states].max(R + discounts * later)
        new = spread(after - U)
        return after, new, count + 1, (FAST_CONTRACTION * new < span) & (new / span * new > goal)

    first = U, span, jnp.int32(0), jnp.bool_(True)
    U, _, count, _ = lax.while_loop(lambda carry: carry[3], back_up, first)
    return U, count
