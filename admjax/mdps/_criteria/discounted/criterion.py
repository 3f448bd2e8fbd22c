"""Iterating towards discounted values, until the bounds accept a backup."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ...._numerics.arrays import unit_roundoff
from ...._numerics.control import select
from ...._numerics.reductions import magnitude
from ...._numerics.ties import best_index
from ....core._iteration import Stats, Status
from ....models._operators import Scalar, Values
from ..._model.rounding import DEFAULT_ACCURACY, LOOSEST_ACCURACY
from ..base import Answer, Certificate, Criterion, Evaluation, Sweep
from .bounds import Bounds, bounds_of, change_by_state, judge, judge_by_state

# The most sweeps to wait for a change that rounding could explain to shrink further.
_LONGEST_WAIT = 20_000


class _Stall(NamedTuple):
    """How long rounding has held the error up.

    Attributes:
        sweeps: Those since the error last fell, counted while rounding could be the cause.
        damped: Whether to take half steps, which break a cycle that rounding holds a chain in.
    """

    least_error: Scalar
    sweeps: Scalar
    damped: Bool[Array, ""]


class _Own(NamedTuple):
    """What the criterion keeps of a sweep.

    Attributes:
        offset: What was taken off the input to centre it.
        rounds: The rounds by state that have begun since the shared bounds were met.
    """

    bounds: Bounds
    offset: Scalar
    stall: _Stall
    rounds: Int[Array, ""]


class Discounted(Criterion):
    """Stops when the shared bounds meet `tol` and, by default, each state has settled too."""

    # The bounds shrink until rounding stops them, and that is noticed, so no cap is needed.
    most_iterations = 2**31 - 1
    whole_loop = True

    def prepare(self) -> None:
        self.done, self.zero = int(not self.iterates.shows_input), jnp.zeros_like(self.model.gamma)
        self.by_default = self.settings.budget.tol is None and self.settings.residual_tol is None
        self.patience = 20 + 8 / (1 - self.model.gamma)
        self.no_stall = _Stall(jnp.inf + self.zero, self.zero, jnp.bool_(False))

    def start(self) -> tuple[Certificate, Status]:
        U, Q = self.initial()
        sweep = Sweep(U, Q, self.backup.combine(Q))
        first, status = self._judge(sweep, None, self.status, jnp.int32(1), self.zero)
        if self.iterates.shows_input:
            own = first.own._replace(stall=self.no_stall, rounds=jnp.int32(0))
            first, status = first._replace(own=own), self.status
        if self.settings.initial_policy is not None:
            first = first._replace(policy=self.settings.initial_policy)
        return first, status

    def improve(self, certificate: Certificate) -> Evaluation:
        bounds, _, stall, rounds = certificate.own
        # Enough sweeps that their headway shows above rounding.
        least = jnp.where(rounds > 0, (2 << jnp.minimum(rounds, 8)) + self.patience / 50, 0)
        goal, wanted = bounds.tol * (1 - self.model.gamma), ~stall.damped & (rounds != 1)
        return Evaluation(certificate.policy, bounds.span, goal, wanted, least_sweeps=least)  # pyright: ignore[reportArgumentType]

    def certify(
        self, U: Values, old: Certificate, status: Status, iteration: Array, work: Array
    ) -> tuple[Certificate, Status]:
        own, offset = old.own, self.zero
        U = jnp.where(own.stall.damped, (old.sweep.before + U) / 2, U)
        if self.iterates.by_policies:
            if self.by_default:
                U = jnp.where(own.rounds == 1, self._uncentred(U, own), U)
            # Rounding scales with the input, so where there is much, that is shifted to about 0.
            rounds_much = U.dtype == jnp.float32 or self.model.operator.wide_rows
            if rounds_much and not self.settings.budget.trace:
                offset = jnp.where(own.rounds > 0, 0, self.model.centre(U))
        U -= offset
        Q = self.backup.lookahead(U)
        return self._judge(Sweep(U, Q, self.backup.combine(Q)), old, status, work, offset)

    def finish(self, last: Certificate, status: Status, stats: Stats) -> Answer:
        """The middle of the bounds, or the iterate as it is.

        The iterate is often far better than its bound, and keeps exact zeros exact, so it is
        preferred where it costs little. The book's methods also show it when they stop early.
        """
        (bounds, offset, _, rounds), model, gamma = last.own, self.model, self.model.gamma
        plain = gamma * offset
        plain_bound = bounds.bound + abs(bounds.shift - plain)
        as_in_book = ~status.converged | (self.settings.residual_tol is not None)
        as_in_book &= not self.iterates.by_policies
        affordable = bounds.tol
        if self.settings.budget.tol is None:
            affordable = jnp.maximum(2 * bounds.bound, bounds.tol)
            affordable = jnp.minimum(affordable, bounds.bound + bounds.allowed / 4)
        keeps = as_in_book | (plain_bound <= affordable) | (rounds > 1)
        shift = jnp.where(keeps, plain, bounds.shift)
        bound = jnp.where(keeps, plain_bound, bounds.bound)
        U = jnp.where(model.terminal, 0, last.sweep.after + shift)
        Q = jnp.where(model.terminal[:, None], last.sweep.Q, last.sweep.Q + shift)
        drift = (1 - gamma) * shift
        residual = jnp.maximum(gamma * bounds.high - drift, drift - gamma * bounds.low)
        residual = jnp.where(as_in_book, last.residual, residual)
        if self.iterates.in_place:
            U = jnp.where(as_in_book, last.sweep.before, U)
            bound += jnp.where(as_in_book, jnp.maximum(bounds.high, -bounds.low), 0)
        # By each state's own value, so that a huge one elsewhere makes no ties of small choices.
        slack = 2 * (1 - gamma) * jnp.minimum(DEFAULT_ACCURACY * abs(U), bounds.tol)
        policy = self.backup.policy(Q, slack)
        return Answer(U, Q, policy, model.terminal, bound, residual, stats, status)

    def _judge(
        self, sweep: Sweep, old: Certificate | None, status: Status, work: Array, offset: Scalar
    ) -> tuple[Certificate, Status]:
        model, settings, policy = self.model, self.settings, best_index(sweep.Q)
        bounds = bounds_of(self.backup, settings.budget.tol, sweep)
        stall, rounds = (self.no_stall, jnp.int32(0)) if old is None else old.own[2:]
        residual = jnp.maximum(bounds.high, -bounds.low)
        if self.iterates.in_place and old is not None:
            residual = magnitude(sweep.before - old.sweep.before)
        error, spread, noise, goal = bounds.bound, bounds.span, bounds.noise, bounds.tol
        if settings.residual_tol is not None:
            error, spread, goal = residual, residual, settings.residual_tol
        distance, may_stall = error / goal, True

        if by_state := self.by_default and old is not None:
            change = change_by_state(self.backup, sweep, policy, rounds > 0)
            own = change, change, (model.rounding.terms + 3) * unit_roundoff(change.dtype)
            error, spread, noise = select(rounds > 0, own, (error, spread, noise))
            # A new policy may well change more than the last did.
            may_stall = (rounds == 0) | (error <= 64 * noise) | (policy == old.policy).all()  # pyright: ignore[reportOptionalMemberAccess]
        stuck = (error >= stall.least_error) & (spread * (1 - model.gamma) <= 4 * noise) & may_stall
        sweeps = jnp.where(stuck, stall.sweeps + jnp.minimum(work, self.patience / 3), 0)
        damped = stall.damped | (sweeps > self.patience / 4)
        stall = _Stall(jnp.minimum(stall.least_error, error), sweeps, damped)

        judged = judge(status, settings, model, bounds, residual, stuck, sweeps > self.patience)
        if by_state:
            at_floor = self._is_at_floor(error, noise, sweeps)
            own = judge_by_state(status, model.gamma, bounds, error, at_floor, rounds)
            judged = select(rounds > 0, own, judged)
        if self.by_default:
            begins = status.running & judged.converged & (rounds == 0)
            begins &= bounds.error > bounds.allowed
            judged, stall = select(begins, (status, self.no_stall), (judged, stall))
            rounds += begins | (rounds > 0)
        row, own = self.row(sweep, policy, old, residual), _Own(bounds, offset, stall, rounds)
        return Certificate(sweep, policy, residual, distance, row, own), judged

    def _is_at_floor(self, change: Scalar, noise: Scalar, stalled: Scalar) -> Bool[Array, ""]:
        """Whether the change by state is as small as rounding lets it be."""
        u, patience = unit_roundoff(change.dtype), self.patience
        # Near a gamma of 1, even a change of a few roundoffs leaves a long way to go.
        floor = jnp.clip(LOOSEST_ACCURACY / 8 * (1 - self.model.gamma), 2 * u, 8 * u)
        wait = jnp.where(change <= 4 * noise, jnp.minimum(patience / 8, _LONGEST_WAIT), patience)
        return (change <= floor) | (stalled > wait)

    def _uncentred(self, U: Values, own: _Own) -> Values:
        """Where to go on from by state. What may be only the error of larger values becomes 0."""
        bounds, plain = own.bounds, self.model.gamma * own.offset
        U += jnp.where(abs(bounds.shift - plain) <= 2 * bounds.error, plain, bounds.shift)
        return jnp.where(self.model.terminal | (abs(U) <= 3 * bounds.error), 0, U)
