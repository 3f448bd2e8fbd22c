"""Any finite problem as the solvers see it: a Bellman backup and its rounding error."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import float_dtype, stop_gradients, take, unit_roundoff
from .._numerics.control import run_if
from .._numerics.reductions import midrange
from .._numerics.summation import accurate_sum, miss_from_one, roundings, row_sum
from .._numerics.xla.barriers import prevent_folding
from ..core import FiniteProblem
from ..core._errors import ROW_TOLERANCE, is_distribution
from ..core._interfaces import Lattice, listed_outcomes, start_distribution
from ..models import DiscreteMDP
from ..models._mdp import is_stored, outcome_shape, outcome_tables, state_flags
from ._kernels import (
    Actions,
    Dense,
    Kernel,
    Listed,
    Padded,
    Scalar,
    Table,
    Values,
    by_chunks,
    by_state,
    rows_of,
)
from ._shards import by_states, from_split_states, from_split_tables
from ._verdict import Code, Verdict, verdict

States = Bool[Array, " s"]
PolicyTable = Actions | Table

# The default tolerance, as a share of the largest value.
DEFAULT_ACCURACY = 5e-9
# By default, an answer that rounding may have moved by more than this share is refused.
LOOSEST_ACCURACY = 0.02
# A table-free problem with at most this many outcomes is tabulated for the length of a solve.
_MOST_TABULATED = 2**22


class Process(eqx.Module):
    """An MDP, or with one action the chain of a policy. Terminal states are worth exactly 0.

    Attributes:
        R: Expected rewards; minus infinity where an action is not available.
        own_rewards: Whether the process was made with the problem's own rewards.
    """

    kernel: Kernel
    R: Table
    gamma: Scalar
    terminal: States
    start: Values
    own_rewards: bool = eqx.field(static=True)
    # Whether `lookahead` is the expectation that `kernel` takes.
    linear: ClassVar[bool] = True

    @property
    def n_actions(self) -> int:
        return self.R.shape[1]

    @property
    def available(self) -> Bool[Array, "s a"]:
        return ~jnp.isneginf(self.R)

    def expect(self, U: Values) -> Table:
        """The expected `U` at the next state; 0 from a terminal state."""
        return jnp.where(self.terminal[:, None], 0, self.kernel.expect(U))

    def lookahead(self, U: Values) -> Table:
        """`Q = R + gamma T U`."""
        discounts = jnp.where(self.terminal, 0, self.gamma)
        return self.R + discounts[:, None] * self.kernel.expect(U)

    def prepared_lookahead(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        """A shape for the states, and `lookahead` from that shape to `[action, *shape]`."""
        if not (isinstance(self.kernel, Listed) and (lattice := self.kernel.lattice())):
            return self.terminal.shape, lambda U: self.lookahead(U).T
        shape = self.R.shape[1], *lattice.shape
        R = lattice.rewards if self.own_rewards else None
        R = self.R.T.reshape(shape) if R is None else R
        return lattice.shape, lambda U: jnp.broadcast_to(R + self.gamma * lattice.expect(U), shape)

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

    def under(self, policy: PolicyTable) -> "Process":
        """The chain of `actions[s]` or `probabilities[s, a]`."""
        if policy.ndim == 1:
            return self.changed(kernel=self.kernel.follow(policy), R=rows_of(self.R, policy))
        rewards = row_sum(jnp.multiply, policy, jnp.where(self.available, self.R, 0))
        return self.changed(kernel=self.kernel.mix(policy), R=rewards[:, None])

    def stopping(self, states: States) -> "Process":
        """The same process with these states terminal too."""
        R = jnp.where(states[:, None] & self.available, 0, self.R)
        return self.changed(R=R, terminal=self.terminal | states)

    def without(self, pairs: Bool[Array, "s a"]) -> "Process":
        """The same process with these actions unavailable too."""
        return self.changed(R=jnp.where(pairs, -jnp.inf, self.R))

    def changed(self, **fields: Any) -> "Process":
        return dataclasses.replace(self, **fields)


class Rounding(NamedTuple):
    """What bounds the rounding error of a backup.

    Attributes:
        miss: How far a row's sum may be from 1.
        terms: The most roundings that a term of an expectation suffers.
        reward_terms: The same for an expected reward, counting the rounding of the input.
        reward_size: The largest expected reward, in magnitude.
        cancelled: The most that cancels between the outcomes of an expected reward.
        cancelled_at: The same for each state and action.
    """

    miss: Scalar
    terms: Scalar
    reward_terms: Scalar
    reward_size: Scalar
    cancelled: Scalar
    cancelled_at: Table

    def of_backup(self, before: Scalar, after: Scalar) -> Scalar:
        """The most that a backup errs, given the largest magnitudes that go in and come out.

        A huge penalty does not count: an action that attains the maximum has a reward no larger
        than the two together.
        """
        reward = jnp.minimum(self.reward_size, before + after) + self.cancelled
        count = (self.terms + 1) * before + after + self.reward_terms * reward
        underflow = jnp.where(count > 0, (self.terms + 3) * jnp.finfo(before.dtype).tiny, 0)
        return 1.01 * unit_roundoff(before.dtype) * count + underflow

    def of_rewards(self, process: Process) -> Table:
        """The most that each expected reward errs."""
        sizes = jnp.where(process.available, abs(process.R), 0) + self.cancelled_at
        return 1.01 * unit_roundoff(sizes.dtype) * self.reward_terms * sizes

    def of_entries(self, process: Process, sizes: Table) -> Table:
        """The most that each entry of a lookahead errs, given its `term_sizes`."""
        each = 1.01 * unit_roundoff(sizes.dtype) * sizes + jnp.finfo(sizes.dtype).tiny
        return jnp.where(sizes > 0, (self.terms + 2) * each, 0) + self.of_rewards(process)

    def under(self, process: Process, policy: PolicyTable) -> "Rounding":
        """The same for the chain of a policy."""
        if policy.ndim == 1:
            return self._replace(cancelled_at=rows_of(self.cancelled_at, policy))
        extra = policy.shape[1] + 1
        between = _cancelled(policy, jnp.where(process.available, process.R, 0))
        within = row_sum(jnp.multiply, policy, self.cancelled_at)
        return self._replace(
            miss=self.miss + extra * unit_roundoff(policy.dtype),
            terms=self.terms + extra,
            reward_terms=self.reward_terms + extra,
            cancelled=self.cancelled + between.max(),
            cancelled_at=(between + within)[:, None],
        )


def compile_problem(
    problem: FiniteProblem,
    rewards: Table | None = None,
    tol: Scalar | None = None,
    checked: Array | bool = False,
    mesh: Mesh | None = None,
) -> tuple[Process, Rounding, Verdict]:
    """The problem's process, its rounding, and a verdict if it is not valid.

    Args:
        rewards: Stand in for the problem's own.
        tol: The accuracy that the rounding must allow.
        checked: Whether a dense table is known to be valid.
        mesh: Devices to share the states among. The problem comes from `with_split_tables`.
    """
    kernel, R, cancelled = _rows(problem, mesh)
    terminal, mask = _flags(problem)
    gamma, start = jnp.asarray(problem.gamma, R.dtype), start_distribution(problem).astype(R.dtype)
    if mesh is not None:
        # Where these are constants, XLA would take seconds to fold each device's part of them.
        terminal, mask, start = by_states(prevent_folding((terminal, mask, start)), mesh)
    R = jnp.where(terminal[:, None], 0, R if rewards is None else rewards)
    process = Process(kernel, jnp.where(mask, R, -jnp.inf), gamma, terminal, start, rewards is None)

    kernel, R, cancelled, gamma, start = stop_gradients((kernel, R, cancelled, gamma, start))
    used = mask & ~terminal[:, None]
    # NaN becomes infinity, since a vectorised maximum need not pass NaN on.
    reward_size = jnp.where(used, jnp.where(jnp.isnan(R), jnp.inf, abs(R)), 0).max()
    accuracy = DEFAULT_ACCURACY if tol is None else stop_gradients(tol) * (1 - gamma) / reward_size
    if isinstance(kernel, Dense):
        kernel = Dense(kernel.rows, checked)
    miss, terms = kernel.audit(accuracy * (1 - gamma) / 10, problem.n_states)
    miss = jnp.where(used, jnp.where(miss <= ROW_TOLERANCE, miss, jnp.inf), 0)
    terms = jnp.asarray(terms, R.dtype)
    cancelled_at = jnp.zeros_like(R) if cancelled is None else jnp.where(used, cancelled, 0)
    rounding = Rounding(
        miss.max(),
        terms,
        jnp.ones_like(terms) if cancelled is None else terms + 1,
        reward_size,
        jnp.zeros_like(terms) if cancelled is None else cancelled_at.max(),
        cancelled_at,
    )

    def locate(outcome: Verdict) -> Verdict:
        outcome = outcome.unless_decided(~gamma_is_valid, Code.BAD_GAMMA, number=gamma)
        outcome = outcome.unless_decided(~is_distribution(start), Code.BAD_START)
        stranded = ~mask.any(1, keepdims=True) & ~mask
        faults = jnp.stack([jnp.isinf(miss), used & ~jnp.isfinite(R), stranded])
        kind, state, action = jnp.unravel_index(jnp.argmax(faults), faults.shape)
        located = verdict(Code.BAD_ROW, state, action)
        located = located._replace(code=located.code + kind.astype(jnp.int32))
        return Verdict(
            *(jnp.where(outcome.running, a, b) for a, b in zip(located, outcome, strict=True))
        )

    gamma_is_valid = (gamma >= 0) & (gamma <= 1)
    valid = gamma_is_valid & is_distribution(start) & mask.any(1).all()
    valid &= jnp.isfinite(rounding.miss) & jnp.isfinite(rounding.reward_size)
    return process, rounding, run_if(~valid, locate, verdict())


def _rows(problem: Any, mesh: Mesh | None) -> tuple[Kernel, Table, Table | None]:
    """The kernel, the expected rewards, and how much cancels in them."""
    if mesh is None:
        return _from_tables(problem) if is_stored(problem) else _from_outcomes(problem)
    if is_stored(problem):
        return from_split_tables(_from_tables, problem, mesh)
    return from_split_states(_from_outcomes, problem, mesh)


def _flags(problem: Any) -> tuple[States, Bool[Array, "s a"]]:
    return (problem.terminal, problem.mask) if is_stored(problem) else state_flags(problem)


def _from_tables(model: Any) -> tuple[Kernel, Table, Table | None]:
    dense = isinstance(model, DiscreteMDP)
    if dense:
        kernel = Dense(lax.collapse(model.T, 0, 2))
    else:
        kernel = Padded(model.successors, model.probs, model.overflow)
    R, cancelled = model.R, None
    if model.rewards.ndim == 3:
        cancelled = row_sum(
            lambda p, r: p * abs(r), model.T if dense else model.probs, model.rewards
        )
        if not dense and (more := model.overflow) is not None:
            cancelled += more.total(more.probs * abs(more.rewards), R.shape)
        cancelled -= abs(R)
    return kernel, R, cancelled


def _from_outcomes(
    problem: FiniteProblem, own: Int[Array, " n"] | None = None
) -> tuple[Kernel, Table, Table | None]:
    """The rows of all the states, or of one device's `own`."""
    row = outcome_shape(problem)
    width, dtype = row.shape[0], float_dtype(row)

    def summarise(states: Array) -> tuple[Any, ...]:
        probs, successors, rewards = outcome_tables(problem, states)
        sums = lax.stop_gradient(row_sum(lambda p: p, probs))
        scales = jnp.where(abs(sums - 1) <= ROW_TOLERANCE, 1 / sums, 1).astype(dtype)
        R = scales * row_sum(jnp.multiply, probs, rewards)
        return R, _cancelled(probs, rewards), scales, probs, successors

    outcomes = problem.n_actions * width
    if own is None and (lattice := problem._lattice()):
        R, cancelled = None, None
        if lattice.rewards is None:
            R, cancelled = by_chunks(lambda s: summarise(s)[:2], problem.n_states, outcomes)
        kernel, R = _on_lattice(problem, lattice, R)
        return kernel, R, cancelled
    if problem.n_states * outcomes <= _MOST_TABULATED:
        states = jnp.arange(problem.n_states, dtype=jnp.int32) if own is None else own
        R, cancelled, scales, probs, successors = summarise(states)
        return Padded(successors, probs * scales[..., None]), R, cancelled

    def chunk(rows: Array) -> tuple[Any, ...]:
        R, cancelled, scales, probs, successors = summarise(
            rows if own is None else take(own, rows)
        )

        def faulty(p: Array, successor: Array) -> Array:
            return jnp.where(
                (p >= 0) & (successor >= 0) & (successor < problem.n_states), p, jnp.inf
            )

        miss = abs(scales * row_sum(faulty, probs, successors) - 1)
        return R, cancelled, scales, miss + (roundings(width) + 1) * unit_roundoff(dtype)

    R, cancelled, scales, miss = by_chunks(
        chunk, problem.n_states if own is None else len(own), outcomes
    )
    return Listed(problem, scales, stop_gradients(miss), width, states=own), R, cancelled


def _on_lattice(problem: FiniteProblem, lattice: Lattice, R: Table | None) -> tuple[Kernel, Table]:
    """The kernel and rewards of a lattice, in which one row speaks for all."""
    pairs = problem.n_states, problem.n_actions
    probs = stop_gradients(listed_outcomes(problem, jnp.int32(0), jnp.int32(0))[0])
    miss = jnp.where(probs.min() >= 0, miss_from_one(probs, tight=False), jnp.inf)
    if R is None:
        R = by_state(jnp.broadcast_to(lattice.rewards, (pairs[1], *lattice.shape)))  # pyright: ignore[reportArgumentType]
    return Listed(problem, jnp.ones(pairs, probs.dtype), jnp.full(pairs, miss), len(probs)), R


def _cancelled(probs: Array, rewards: Array) -> Array:
    return row_sum(lambda p, r: p * abs(r), probs, rewards) - abs(
        row_sum(jnp.multiply, probs, rewards)
    )
