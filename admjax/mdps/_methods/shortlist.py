"""Cheap backups of a large model that mixes fast, over only the actions that are close to the best.

Values then differ little in expectation, and few actions can overtake the best. A full backup
follows, so an action that is wrongly left out costs time but no accuracy.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ..._numerics.arrays import take
from ..._numerics.reductions import spread
from ..._numerics.summation import row_sum
from ..._numerics.ties import first_true
from ..._numerics.xla.backend import backend_of
from ...models._operators import Pairs, Scalar, Values, chosen
from .._criteria.base import Evaluation, Sweep
from .._model.model import Model

# There is room for one rival of the best action in this many states.
_STATES_PER_RIVAL = 4
# In a sparse model, an action seldom gains more than this share of the span on the best.
_GAIN = 1 / 6
_LEAST_ACTIONS, _LEAST_OUTCOMES = 4, 2**20
# Backups contract fast while each shrinks the span of the changes this much, by wide rows or not.
FAST_CONTRACTION, _FAST_SPARSE = 10, 1.25


def has_shortlist(model: Model) -> bool:
    """Whether a full backup costs much more than one over a shortlist."""
    large = model.operator.stored_outcomes >= _LEAST_OUTCOMES and model.operator.picks_rows
    return backend_of().shortlists and large and model.n_actions >= _LEAST_ACTIONS


def has_few_rivals(sweep: Sweep, task: Evaluation) -> Bool[Array, ""]:
    """Whether the shortlist has room for the actions that are likely to matter."""
    return _counts(_rivals(sweep, task, _GAIN * task.span)).sum() <= _room(sweep)


def back_up_shortlist(
    model: Model, sweep: Sweep, task: Evaluation, after: Values
) -> tuple[Values, Int[Array, ""]]:
    """Back up from `after` while that contracts fast, until the next span should meet the goal.

    `sweep` and `task` come from the backup that gave `after`. Also returns the number of backups.
    They work on what is added to the sweep's input, which is needed to a few digits only.
    """
    change, gamma = after - sweep.before, model.gamma
    level, unit = model.centre(change), jnp.maximum(task.span, jnp.finfo(after.dtype).tiny)
    states, actions = _shortlist(sweep, task)
    everywhere = jnp.arange(len(after), dtype=jnp.int32)
    dtype = after.dtype if model.operator.wide_rows else jnp.float32

    def lookahead(states: Array, actions: Array) -> Callable[[Values], Array]:
        pairs = states * model.n_actions + actions
        gaps = take(sweep.Q.ravel(), pairs) - take(sweep.before, states) - level
        gaps, discounts = (gaps / unit).astype(dtype), take(model.discounts, states).astype(dtype)
        expect = model.operator.pick_rows(pairs)
        return lambda added: gaps + discounts * expect(added)

    of_best, of_rivals = lookahead(everywhere, task.policy), lookahead(states, actions)
    fast = FAST_CONTRACTION if model.operator.wide_rows else _FAST_SPARSE
    goal = (task.goal / unit).astype(dtype)

    def back_up(carry: tuple[Values, Scalar, Array, Array]) -> tuple[Values, Scalar, Array, Array]:
        old, span, count, _ = carry
        added = of_best(old).at[states].max(of_rivals(old), mode="promise_in_bounds")
        new = spread(added - old)
        return added, new, count + 1, (fast * new < span) & (1.5 * new / span * new > goal)

    first = ((change - level) / unit).astype(dtype)
    carry = first, jnp.ones_like(goal), jnp.int32(0), jnp.bool_(True)
    added, _, count, _ = lax.while_loop(lambda carry: carry[3], back_up, carry)
    drift = level * (gamma - gamma ** (count + 1)) / (1 - gamma)
    return after + unit * (added - first) + drift, count


def _shortlist(sweep: Sweep, task: Evaluation) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """The states and actions of the nearest rivals. Spare room repeats a best action."""
    room = _room(sweep)

    def fitted(_: Array, gap: Scalar) -> Scalar:
        # Close to the best, the number of rivals grows in proportion to the gap.
        count = _counts(_rivals(sweep, task, gap)).sum()
        return gap * jnp.minimum(0.9 * room / (count + 1), 4).astype(gap.dtype)

    rivals = _rivals(sweep, task, lax.fori_loop(0, 2, fitted, _GAIN * task.span))
    counts, slots = _counts(rivals), jnp.arange(room, dtype=jnp.int32)
    states = jnp.repeat(jnp.arange(len(counts), dtype=jnp.int32), counts, total_repeat_length=room)
    ranks = slots - take(jnp.cumsum(counts) - counts, states)
    actions = first_true(jnp.cumsum(take(rivals, states), 1, jnp.int32) > ranks[:, None])
    return states, jnp.where(ranks < take(counts, states), actions, take(task.policy, states))


def _rivals(sweep: Sweep, task: Evaluation, gap: Scalar) -> Pairs:
    return (sweep.after[:, None] - sweep.Q <= gap) & ~chosen(task.policy, sweep.Q.shape[1])


def _counts(rivals: Pairs) -> Int[Array, " s"]:
    return row_sum(lambda flags: flags.astype(jnp.int32), rivals).astype(jnp.int32)


def _room(sweep: Sweep) -> int:
    return -(-len(sweep.Q) // _STATES_PER_RIVAL)
