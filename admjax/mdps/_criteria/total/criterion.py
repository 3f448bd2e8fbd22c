"""Undiscounted total reward, where episodes end or come to rest.

A state is *resting* if it can go on for ever at no reward; there the agent may stop and take 0.
Free cycles give the Bellman equation many solutions, and the right one is the least that is not
negative at resting states. The policy methods start below it and rise. Value iteration starts
where the book does, so its answer is accepted only if some policy earns it.

A state is *lost* if every policy risks losing reward for ever. It is worth minus infinity, and the
others are solved without the actions that may lead to it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from ...._numerics.arrays import stop_gradients, unit_roundoff
from ...._numerics.control import run_if, select
from ...._numerics.reductions import magnitude
from ...._numerics.ties import best_index, near_best
from ...._numerics.xla.barriers import prevent_hoisting
from ....core._iteration import Stats, Status, is_checkpoint
from ....models._operators import Actions, Scalar, States, Table, Values, chosen, rows_of
from ..._backups.base import Backup
from ..._model.failures import Code
from ..._model.graph import route_to_an_end, with_dead_ends
from ..._model.model import Model
from ..._model.scales import least_scale, relative_change, term_sizes
from ..._solution import Solution
from ..base import Answer, Certificate, Criterion, Evaluation, Sweep, differentiable, report
from .divergence import check_for_growth, check_for_hidden_cycles, check_for_runaway
from .lengths import error_bound, longest_episode, prompt_policy
from .structure import analyse, as_solved

# The error is about the residual times the episode's length, so the residual aims well below tol.
_DEFAULT_RESIDUAL, _MARGIN = 1e-12, 1e-8
_FIRST_DAMPED = 64


class _Own(NamedTuple):
    """What the criterion keeps of a sweep.

    Attributes:
        stopped: Where the improved policy rests.
        change: The largest change as a share of its state's scale.
        earlier: That and the residual at the last checkpoint.
        damped: Whether to take half steps, which tell a drift from an oscillation.
    """

    stopped: States
    change: Scalar
    noise: Scalar
    earlier: tuple[Scalar, Scalar]
    damped: Bool[Array, ""]


class Total(Criterion):
    """Stops when only rounding is left, and then looks for a bound."""

    most_iterations = 10**6

    def prepare(self) -> None:
        # The loops would not end on an invalid model, or one that `vmap` brought here unasked.
        unasked = jnp.broadcast_to(~self.status.running, self.model.terminal.shape)
        self.backup = self.whole = self.backup.changed(lambda model: model.stopping(unasked))
        self.first = self.initial()
        self.structure, self.status = analyse(self.whole, self.settings, *self.first, self.status)
        self.backup, self.least = self.structure.backup, least_scale(self.structure.backup.model)
        self.floor = jnp.where(self.structure.resting, 0, -jnp.inf).astype(self.model.R.dtype)

    def start(self) -> tuple[Certificate, Status]:
        (_, resting, _, lost, policy, stopped), status = self.structure, self.status
        U = jnp.where(lost, 0, self.first[0])
        if self.iterates.by_policies:
            policy, stopped, steps = prompt_policy(self.model, policy, stopped, resting)
            status = status.unless_decided(jnp.isinf(steps).any(), Code.TOO_LONG)
            U = jnp.where(stopped, 0, rows_of(self.model.R, policy)[:, 0]).min(initial=0) * steps
        sweep, zero = Sweep(U, self.first[1], U), jnp.zeros_like(self.model.gamma)
        far = jnp.inf + zero
        own = _Own(stopped, far, zero, (far, far), jnp.bool_(False))
        row = self.row(sweep, policy, None, zero)
        return Certificate(sweep, policy, far, far, row, own), status

    def improve(self, certificate: Certificate) -> Evaluation:
        sweep, policy, residual, *_, own = certificate
        size = magnitude(jnp.where(own.stopped, 0, sweep.after))
        span = jnp.where(jnp.isfinite(residual), residual, size)
        return Evaluation(policy, span, own.noise, stopped=own.stopped)  # pyright: ignore[reportArgumentType]

    def certify(
        self, U: Values, old: Certificate, status: Status, iteration: Array, work: Array
    ) -> tuple[Certificate, Status]:
        backup, model, u = self.backup, self.model, unit_roundoff(U.dtype)
        if not self.iterates.by_policies:
            U = jnp.where(old.own.damped, (old.sweep.before + U) / 2, U)
        Q = backup.lookahead(U)
        sweep = Sweep(U, Q, after := jnp.maximum(backup.combine(Q), self.floor))
        change, size = after - U, magnitude(after)
        moved = U - old.sweep.before if self.iterates.in_place else change
        greedy, residual = (best_index(Q), self.structure.resting & (after <= 0)), magnitude(moved)

        sizes, bonus = term_sizes(model, U, Q), backup.bonus()
        noises = model.rounding.of_entries(model.R, sizes)
        scales = jnp.maximum(rows_of(sizes, greedy[0])[:, 0] + bonus, self.least)
        own_noise = rows_of(noises, greedy[0])[:, 0] + 4 * (model.n_actions + 2) * u * bonus
        share, improved = relative_change(moved, scales, self.least), greedy
        if self.iterates.by_policies:
            # Only a clear gain changes the policy; so it keeps ending unless a cycle pays.
            kept: Any = old.policy, old.own.stopped
            current = jnp.where(kept[1], 0, rows_of(Q + noises, kept[0])[:, 0])
            improved = select(after > current + own_noise, greedy, kept)

        within_noise = relative_change(moved, own_noise, u * self.least) <= 4
        distance, met, at_floor = self._stopping(old, iteration, share, residual, within_noise)
        status = status.unless_decided(~jnp.isfinite(size + residual), Code.OVERFLOW)
        # The kept policy does not stray down a tie; the greedy one shows a gain too small to take.
        followed, checkpoint = select(met, greedy, improved), is_checkpoint(iteration)
        status = self._check_growth(sweep, followed, noises, own_noise, checkpoint | met, status)
        if backup.greedy:
            largest = longest_episode(size.dtype) * model.rounding.reward_size
            rewards_lost_to_rounding = size > largest + residual
            status = status.unless_decided(met & rewards_lost_to_rounding, Code.TOO_LONG)
        status = status.unless_decided(met, Code.CONVERGED)
        status = status.unless_decided(at_floor, Code.IMPRECISE, number=residual)

        oscillates = (residual > 0.99 * old.own.earlier[1]) & (change.max() > 0)
        own = _Own(
            stopped=improved[1],
            change=share,
            noise=backup.rounding(magnitude(U), size),
            earlier=select(checkpoint, (share, residual), old.own.earlier),
            damped=old.own.damped | (checkpoint & oscillates & (iteration >= _FIRST_DAMPED)),
        )
        row = self.row(sweep, improved[0], old, residual)
        return Certificate(sweep, improved[0], residual, distance, row, own), status

    def finish(self, last: Certificate, status: Status, stats: Stats) -> Answer:
        backup, model, (before, Q, after) = self.backup, self.model, last.sweep
        _, resting, idle, lost, *_ = self.structure
        U, slack = before if self.iterates.in_place else after, self._slack(last, status)
        policy, stopped = backup.policy(Q), resting
        if backup.greedy:
            kept = chosen(last.policy, model.n_actions) & ~last.own.stopped[:, None]  # pyright: ignore[reportArgumentType]
            kept &= self.iterates.by_policies
            policy, earned, stopped = route_to_an_end(model, Q, U, slack, (resting, idle), kept)
            status = status.revoked_if(~earned.all(), Code.UNEARNED, state=jnp.argmin(earned))

        steps = jnp.zeros_like(model.gamma)
        bound = jnp.inf + steps
        if backup.affine and backup.greedy:
            tol = self.settings.budget.tol
            found = model, last.sweep, last.own.noise, policy, stopped, resting, tol
            bound, steps = run_if(status.converged, lambda _: error_bound(*found), (bound, steps))

        # A finite bound proves that no cycle pays, but it does not look at the lost states.
        suspects = (near_best(Q, 16 * slack) & jnp.isinf(bound)) | lost[:, None]
        status = run_if(
            status.converged & (jnp.isinf(bound) | lost.any()),
            lambda x: check_for_hidden_cycles(prevent_hoisting(self.whole, x), suspects, lost, x),
            status,
        )
        if self.settings.residual_tol is None:
            # `steps` may be twice the truth.
            status = status.revoked_if(steps > 2 * longest_episode(U.dtype), Code.TOO_LONG)
        if (tol := self.settings.budget.tol) is not None:
            missed = jnp.isfinite(bound) & (bound > tol)
            status = status.revoked_if(missed, Code.IMPRECISE, number=bound)
        if (trace := stats.trace) is not None:
            shown = jnp.where(lost[None], -jnp.inf, trace.U)
            stats = stats._replace(trace=dataclasses.replace(trace, U=shown))
        U = jnp.where(lost, -jnp.inf, U)
        return Answer(U, Q, policy, stopped, bound, last.residual, stats, status)

    @classmethod
    def solution(cls, backup: Backup, answer: Answer) -> Solution:
        # Minus infinity stays out of the arithmetic, where it would make NaN.
        lost = jnp.isneginf(answer.U)
        known = answer.policy, answer.stopped, jnp.isneginf(answer.Q)
        found = jnp.where(lost, 0, answer.U), answer.Q
        U, Q = differentiable(backup, found, answer, as_solved, known)
        policy, model = answer.policy if backup.greedy else backup.policy(Q), backup.model
        value = jnp.where((lost & (model.start > 0)).any(), -jnp.inf, model.at_start(U))
        U, Q = jnp.where(lost, -jnp.inf, U), jnp.where(lost[:, None], -jnp.inf, Q)
        return Solution(U, Q, policy, value, **report(answer))

    @classmethod
    def action_values(cls, model: Model, solution: Solution) -> Table:
        lost = jnp.isneginf(solution.U)
        Q = model.lookahead(jnp.where(lost, 0, solution.U))
        return with_dead_ends(stop_gradients(model), Q, lost)

    def _stopping(
        self, old: Certificate, iteration: Array, share: Scalar, residual: Scalar, noisy: Array
    ) -> tuple[Scalar, Array, Array]:
        """The distance, whether the tolerance is met, and whether rounding allows no better."""
        # A few sweeps may lower the residual by less than rounding, so it is judged over many.
        level = is_checkpoint(iteration) & (share >= old.own.earlier[0])
        stalled = (share >= old.own.change if self.iterates.exact else level) & noisy
        if (residual_tol := self.settings.residual_tol) is not None:
            return residual / residual_tol, residual < residual_tol, stalled
        tol = jnp.inf if self.settings.budget.tol is None else self.settings.budget.tol
        distance = jnp.maximum(share / _DEFAULT_RESIDUAL, residual / (_MARGIN * tol))
        # In a slow solve even the last roundoffs add up, so it goes on until they end.
        tiny = share <= 2 * unit_roundoff(share.dtype)
        at_floor = stalled | (tiny & (iteration < _FIRST_DAMPED))
        return distance, (distance <= 1) | (at_floor & (residual <= tol)), at_floor

    def _check_growth(
        self,
        sweep: Sweep,
        followed: tuple[Actions, States],
        noises: Table,
        own_noise: Values,
        due: Array,
        status: Status,
    ) -> Status:
        model, greedy, (actions, rests) = self.model, self.backup.greedy, followed
        # A soft policy all but drops the actions that would leave a cycle whose values run away.
        likely = chosen(actions, model.n_actions) if greedy else self.backup.policy(sweep.Q) > 1e-12
        likely &= ~rests[:, None]
        pays = (model.rounding.of_rewards(model.R) < model.R) | (not greedy)

        def check(status: Status) -> Status:
            noise = jnp.where(likely, noises, 0).max(1) + own_noise
            pinned, change = prevent_hoisting(model, status), sweep.after - sweep.before
            return check_for_growth(pinned, likely, pays, change, noise, status)

        def check_runaway(status: Status) -> Status:
            pinned = prevent_hoisting(self.backup, status)
            return check_for_runaway(pinned, sweep, self.floor, own_noise, status)  # pyright: ignore[reportArgumentType]

        status = run_if(status.running & due & (likely & pays).any(), check, status)
        return status if self.backup.affine else run_if(status.running & due, check_runaway, status)

    def _slack(self, last: Certificate, status: Status) -> Values:
        """How far rounding or an early stop may leave the way out behind a free cycle."""
        model, (before, Q, _) = self.model, last.sweep
        sizes = term_sizes(model, before, Q)
        noises = model.rounding.of_entries(model.R, sizes) + _DEFAULT_RESIDUAL * sizes
        close = Q + 4 * noises >= Q.max(1, keepdims=True)
        early = jnp.where(status.converged, jnp.minimum(last.own.change * sizes, last.residual), 0)
        return jnp.where(close, 4 * noises + early, 0).max(1)
