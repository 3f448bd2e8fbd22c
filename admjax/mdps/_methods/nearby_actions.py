"""Cheap rounds of policy iteration for a model with many actions, such as amounts to save.

Such actions usually lie on a grid, over which `Q` has one peak. Halving steps from the present
action then find the best in a few looks. A full backup follows, so a peak that is missed costs
time but no accuracy.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..._numerics.arrays import take
from ..._numerics.reductions import spread
from ..._numerics.ties import least_tied
from ...models._operators import Actions, SharedOperator, Values
from .._criteria.base import Evaluation
from .._model.model import Model

# From a task, and the values before and after its backup, to better values and their sweeps.
Evaluate = Callable[[Evaluation, Values, Values], tuple[Values, Int[Array, ""]]]

_LEAST_ACTIONS, _MOST_ROUNDS = 64, 64


def has_nearby_actions(model: Model) -> bool:
    """Whether a search of nearby actions costs much less than a full backup."""
    return isinstance(model.operator, SharedOperator) and model.n_actions >= _LEAST_ACTIONS


def improve_nearby(
    evaluate: Evaluate, model: Model, task: Evaluation, before: Values, after: Values
) -> tuple[Values, Int[Array, ""]]:
    """Evaluate and improve in turn, until the task's goal is met or nothing more is gained."""
    # Small values, and a solve that rounding holds up, are left to plain rounds.
    searches = task.wanted & (task.least_sweeps == 0)

    def one_round(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        actions, span, before, after, work, rounds, reach, _ = carry
        U, sweeps = evaluate(task._replace(policy=actions, span=span), before, after)
        better, backed_up = _climb(model, U, actions, reach)
        new, moved = spread(backed_up - U), abs(better - actions).max()
        gains = (moved > 0) | (2 * new < span)
        goes_on = searches & gains & (new > task.goal) & (rounds < _MOST_ROUNDS)
        after = jnp.where(searches, backed_up, U)
        return better, new, U, after, work + sweeps, rounds + 1, moved, goes_on

    counts = jnp.int32(0), jnp.int32(1), jnp.int32(model.n_actions - 1)
    first = task.policy, task.span, before, after, *counts, jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[-1], one_round, first)[3:5]


def _climb(model: Model, U: Values, actions: Actions, reach: Array) -> tuple[Actions, Values]:
    """The best actions that steps halving from about `reach` lead to, and their values."""
    operator: Any = model.operator
    later, levels = operator.by_row(U), 32 - lax.clz(jnp.maximum(reach, 1))
    firsts = jnp.arange(len(U), dtype=jnp.int32) * model.n_actions

    def value(actions: Actions) -> Values:
        R, post = (take(table.ravel(), firsts + actions) for table in (model.R, operator.post))
        return R + model.discounts * take(later, post)

    def look(count: Array, best: tuple[Actions, Values]) -> tuple[Actions, Values]:
        step = jnp.where(count % 2, 1, -1) * (1 << (levels - 1 - count // 2))
        tried = jnp.clip(best[0] + step, 0, model.n_actions - 1).astype(jnp.int32)
        found = value(tried)
        is_better = least_tied(found) > best[1]
        return jnp.where(is_better, tried, best[0]), jnp.where(is_better, found, best[1])

    return lax.fori_loop(jnp.int32(0), 2 * levels, look, (actions, value(actions)))
