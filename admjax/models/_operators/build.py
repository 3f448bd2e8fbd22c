"""The operator that suits a finite problem."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from ..._numerics.arrays import float_dtype, stop_gradients, take, unit_roundoff
from ..._numerics.summation import miss_from_one, roundings, row_sum
from ...core import FiniteProblem
from ...core._errors import ROW_TOLERANCE
from ...core._interfaces import listed_outcomes
from ...core._pytrees import overrides
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import is_stored, outcome_shape, outcome_tables
from .._mdp.post_decision import PostDecisionMDP
from .base import by_chunks, by_state
from .dense import DenseOperator
from .listed import ListedOperator
from .sharded import Rows, from_split_states, from_split_tables
from .shared import SharedOperator
from .sparse import SparseOperator

# A table-free problem with at most this many outcomes is tabulated for the length of a solve.
_MOST_TABULATED = 2**22


def operator_of(problem: Any, mesh: Mesh | None = None, keep_rewards: bool = False) -> Rows:
    """The problem's operator, its expected rewards, and how much cancels in them.

    Args:
        mesh: Devices to share the states among. The problem comes from `with_split_tables`.
        keep_rewards: Whether the operator holds each outcome's reward, as `map_rows` needs.
    """
    if mesh is None and not keep_rewards and _shares_rows(problem):
        return SharedOperator(problem.post, problem.successors, problem.probs), problem.R, None
    source = functools.partial(_from_tables if is_stored(problem) else _from_outcomes, keep_rewards)
    if mesh is None:
        return source(problem)
    return (from_split_tables if is_stored(problem) else from_split_states)(source, problem, mesh)


def cancelled_in_mean(probs: Array, rewards: Array) -> Array:
    """How much of the rewards' sizes cancels in each row's mean. Its rounding stays behind."""
    sizes = row_sum(lambda p, r: p * abs(r), probs, rewards)
    return sizes - abs(row_sum(jnp.multiply, probs, rewards))


def _shares_rows(problem: Any) -> bool:
    return isinstance(problem, PostDecisionMDP) and not overrides(
        problem, PostDecisionMDP, "outcomes"
    )


def _from_tables(keep_rewards: bool, model: Any) -> Rows:
    dense, kept = isinstance(model, DiscreteMDP), model.rewards if keep_rewards else None
    if dense:
        operator = DenseOperator(lax.collapse(model.T, 0, 2), kept)
    else:
        more = model.overflow
        if more is not None and not keep_rewards:
            more = dataclasses.replace(more, rewards=None)
        operator = SparseOperator(model.successors, model.probs, more, kept)
    R, cancelled = model.R, None
    if model.rewards.ndim == 3:
        probs = model.T if dense else model.probs
        cancelled = row_sum(lambda p, r: p * abs(r), probs, model.rewards)
        if not dense and (more := model.overflow) is not None:
            cancelled += more.total(more.probs * abs(more.rewards), R.shape)
        cancelled -= abs(R)
    return operator, R, cancelled


def _from_outcomes(
    keep_rewards: bool, problem: FiniteProblem, own: Int[Array, " n"] | None = None
) -> Rows:
    """The rows of all the states, or of one device's `own`."""
    row = outcome_shape(problem)
    width, dtype = row.shape[0], float_dtype(row)

    def summarise(states: Array) -> tuple[Any, ...]:
        probs, successors, rewards = outcome_tables(problem, states)
        sums = lax.stop_gradient(row_sum(lambda p: p, probs))
        scales = jnp.where(abs(sums - 1) <= ROW_TOLERANCE, 1 / sums, 1).astype(dtype)
        R = scales * row_sum(jnp.multiply, probs, rewards)
        return R, cancelled_in_mean(probs, rewards), scales, probs, successors, rewards

    outcomes = problem.n_actions * width
    if own is None and (lattice := problem._lattice()):
        if lattice.rewards is None:
            R, cancelled = by_chunks(lambda s: summarise(s)[:2], problem.n_states, outcomes)
        else:
            by_action = jnp.broadcast_to(lattice.rewards, (problem.n_actions, *lattice.shape))
            R, cancelled = by_state(by_action), None
        # In a lattice, one row speaks for all.
        probs = stop_gradients(listed_outcomes(problem, jnp.int32(0), jnp.int32(0))[0])
        miss = jnp.where(probs.min() >= 0, miss_from_one(probs, tight=False), jnp.inf)
        scales, miss = jnp.ones(R.shape, probs.dtype), jnp.full(R.shape, miss)
        return ListedOperator(problem, scales, miss, len(probs)), R, cancelled
    if problem.n_states * outcomes <= _MOST_TABULATED:
        states = jnp.arange(problem.n_states, dtype=jnp.int32) if own is None else own
        R, cancelled, scales, probs, successors, rewards = summarise(states)
        kept = rewards if keep_rewards else None
        return SparseOperator(successors, probs * scales[..., None], None, kept), R, cancelled

    def faulty(p: Array, successor: Array) -> Array:
        return jnp.where((p >= 0) & (successor >= 0) & (successor < problem.n_states), p, jnp.inf)

    def chunk(rows: Array) -> tuple[Any, ...]:
        states = rows if own is None else take(own, rows)
        R, cancelled, scales, probs, successors, _ = summarise(states)
        miss = abs(scales * row_sum(faulty, probs, successors) - 1)
        return R, cancelled, scales, miss + (roundings(width) + 1) * unit_roundoff(dtype)

    n_rows = problem.n_states if own is None else len(own)
    R, cancelled, scales, miss = by_chunks(chunk, n_rows, outcomes)
    return ListedOperator(problem, scales, stop_gradients(miss), width, states=own), R, cancelled
