"""Long-run reward per step.

Whatever `U` is, the best gain lies between the least and the greatest change that one backup
makes (Odoni, 1969). The changes tend to the gain of each state.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ...._numerics.arrays import unit_roundoff
from ...._numerics.control import run_if
from ...._numerics.implicit import Linear, nan_unless, root, split_singular, with_derivatives
from ...._numerics.reductions import magnitude, midrange
from ...._numerics.ties import best_index, first_best
from ...._numerics.xla.barriers import prevent_hoisting
from ....core._iteration import Stats, Status, is_checkpoint
from ....models._operators import Actions, Scalar, States, Table, Values, chosen, rows_of
from ..._backups.base import Backup
from ..._model.failures import Code, blank_if_invalid
from ..._model.graph import can_enter, reaching
from ..._model.model import Model
from ..._model.rounding import DEFAULT_ACCURACY, LOOSEST_ACCURACY
from ..._solution import AverageSolution, Solution
from ..base import Answer, Certificate, Criterion, Iterates, Sweep, report

# Keeping a part of the old values makes every chain aperiodic and leaves the gain as it is.
_STEP = 0.75
# The range of the gains is cut into so many levels, to find the moves from one gain to another.
_LEVELS = 32


class _Own(NamedTuple):
    """What the criterion keeps of a sweep. `earlier` holds the changes at the last checkpoint."""

    noise: Scalar
    tol: Scalar
    several_gains: Bool[Array, ""]
    earlier: Values


class Average(Criterion):
    """Finds the bias and each state's gain. The error bound is that of the gain from the start."""

    most_iterations = 10**7

    def prepare(self) -> None:
        if not (self.backup.affine and self.backup.greedy) or self.iterates != Iterates():
            raise ValueError("Average reward takes only plain sweeps of the expected backup.")
        self.backup = self.backup.changed(_undiscounted)

    def start(self) -> tuple[Certificate, Status]:
        U, R, far = self.initial()[0], self.model.R, jnp.inf + jnp.zeros_like(self.model.gamma)
        sweep, own = Sweep(U, R, U), _Own(far, far, jnp.bool_(False), U + far)
        row = self.row(sweep, best_index(R), None, far)
        return Certificate(sweep, None, far, far, row, own), self.status

    def certify(
        self, U: Values, old: Certificate, status: Status, iteration: Array, work: Array
    ) -> tuple[Certificate, Status]:
        model, given, u = self.model, self.settings.budget.tol, unit_roundoff(U.dtype)
        U = old.sweep.before + _STEP * (U - old.sweep.before)
        U -= model.centre(U)
        Q = model.lookahead(U)
        after, size = Q.max(1), magnitude(U)
        change = after - U
        out, span = magnitude(after), jnp.ptp(change)
        noise = self.backup.rounding(size, out) + (model.rounding.miss + u) * size
        noise += u * magnitude(change)
        scale = jnp.minimum(model.rounding.reward_size, size + out)
        tol = DEFAULT_ACCURACY * scale if given is None else given
        at_floor = (span <= 2 * u * out) | ((span <= 4 * noise) & (span >= old.residual))

        status = status.unless_decided(~jnp.isfinite(span + out), Code.OVERFLOW)
        met = (span / 2 + noise <= tol) | (at_floor & (given is None))
        status = status.unless_decided(met, Code.CONVERGED)
        status = status.unless_decided(at_floor, Code.IMPRECISE, number=span / 2 + noise)
        # A slow leak barely shows in one step, so the changes must have held since half-way.
        drift, checkpoint = magnitude(change - old.own.earlier), is_checkpoint(iteration)
        due = status.running & checkpoint & (span > 64 * noise) & (drift <= 4 * noise)

        def measure(carry: Scalar) -> Scalar:
            pinned = prevent_hoisting(model, carry)
            return _spread_within_classes(pinned, change, best_index(Q), noise)

        spread = jnp.maximum(run_if(due, measure, jnp.inf + 0 * noise), drift)
        several = spread <= 4 * noise
        met = several & ((spread <= tol) | (given is None))
        status = status.unless_decided(met, Code.CONVERGED)
        status = status.unless_decided(several, Code.IMPRECISE, number=spread)

        residual = jnp.where(several, spread, span)
        row = self.row(Sweep(U, Q, _relative(model, after)), best_index(Q), None, residual)
        own = _Own(noise, tol, several, jnp.where(checkpoint, change, old.own.earlier))
        return Certificate(Sweep(U, Q, after), None, residual, span / tol, row, own), status

    def finish(self, last: Certificate, status: Status, stats: Stats) -> Answer:
        model, (before, Q, after), noise = self.model, last.sweep, last.own.noise
        change, u = after - before, unit_roundoff(Q.dtype)
        # Ties are judged on the scale of the gain, not that of the bias.
        policy = first_best(Q - before[:, None], 2 * jnp.minimum(noise, 4 * u * magnitude(after)))

        def by_state(carry: object) -> tuple[Values, Scalar, Array]:
            # The bias has grown with the gains, and its rounding too, so the rewards are used.
            pinned = prevent_hoisting(model, carry)
            chain = pinned.under(policy)
            gains, _ = split_singular(lambda x: x - chain.expect(x)[:, 0], chain.R[:, 0], False)
            bound = _bound_at_start(pinned, change, last.own, policy, model.at_start(gains))
            return gains, bound, _hides_a_leak(chain, gains, noise)

        # A terminal state's gain is exactly 0, so if all gains are equal they are all 0.
        middle = jnp.where(model.terminal.any() & status.converged, 0, midrange(change))
        one_gain = jnp.full_like(change, middle), magnitude(change - middle) + noise
        gains, bound, leaks = run_if(last.own.several_gains, by_state, (*one_gain, jnp.bool_(0)))
        status = status.revoked_if(leaks, Code.COARSE_GAIN, number=jnp.ptp(gains))
        bound = jnp.where(leaks, jnp.inf, bound)
        bound += model.start_rounding * model.at_start(abs(gains))
        if (tol := self.settings.budget.tol) is not None:
            missed = jnp.isfinite(bound) & (bound > tol)
            status = status.revoked_if(missed, Code.IMPRECISE, number=bound)
        else:
            error = last.residual / 2 + 2 * u * magnitude(after)
            coarse = _is_coarse(model, policy, gains, error, stats.iterations)
            status = status.revoked_if(coarse, Code.COARSE_GAIN, number=error)
        U = _relative(model, before)
        Q -= (after - U)[:, None]
        return Answer(U, Q, policy, model.terminal, bound, last.residual, stats, status, gains)

    @classmethod
    def solution(cls, backup: Backup, answer: Answer) -> Solution:
        model, converged = _undiscounted(backup.model), answer.status.converged
        found = blank_if_invalid(answer.status, (answer.U, answer.Q, answer.gains))
        known = answer.policy, converged
        U, Q, gains = with_derivatives(model, found, known, converged, expression=_gains_and_bias)
        gain = model.at_start(gains)
        return AverageSolution(U, Q, answer.policy, gain, gain=gain, gains=gains, **report(answer))

    @classmethod
    def action_values(cls, model: Model, solution: Any) -> Table:
        return _undiscounted(model).lookahead(solution.U) - solution.gains[:, None]


def _undiscounted(model: Model) -> Model:
    return model.changed(gamma=jnp.ones_like(model.gamma))


def _is_coarse(
    model: Model, policy: Actions, gains: Values, error: Scalar, iterations: Int[Array, ""]
) -> Array:
    """Whether the error swamps a gain. One of about 0 is judged by the rewards that are lost."""
    paid = model.available & (model.R != 0)
    swamped = paid & (error > LOOSEST_ACCURACY * abs(model.R))
    # Positive on average where more than a quarter of the rewards are swamped.
    excess = (4 * swamped - paid).astype(gains.dtype)

    def in_the_long_run(carry: Array) -> Array:
        chain, own = prevent_hoisting(model, carry).under(policy), rows_of(excess, policy)[:, 0]
        # Looking much further ahead than the solve did could take for ever.
        sweeps = 4 * jnp.minimum(iterations, 10**6) + 256
        shares = lax.fori_loop(0, sweeps, lambda _, x: (x + chain.expect(x)[:, 0]) / 2, own)
        return (shares > 0.01).any() | (excess.sum() > 0)

    doubtful = (error > LOOSEST_ACCURACY * abs(gains).min()) & swamped.any()
    return run_if(doubtful, in_the_long_run, jnp.bool_(False))


def _hides_a_leak(chain: Model, gains: Values, noise: Scalar) -> Array:
    """Whether states pass for a closed class only because their way to another gain is rare.

    Each step before the gain is decided adds what the gains miss of their own expectation. In
    float64 that matters only after more steps than can be counted.
    """
    if gains.dtype.itemsize > 4:
        return jnp.bool_(False)
    gap = jnp.maximum(jnp.ptp(gains) / _LEVELS, 16 * noise)

    def across(level: Array, found: States) -> States:
        floor = gains.min() + level * gap
        low, high = gains <= floor, gains >= floor + gap
        return found | (high & can_enter(chain, low)[:, 0]) | (low & can_enter(chain, high)[:, 0])

    crossing = lax.fori_loop(0, _LEVELS, across, jnp.zeros_like(chain.terminal))
    undecided = reaching(chain, chain.available, crossing)
    size = magnitude(gains)
    missed = abs(chain.expect(gains)[:, 0] - gains) + unit_roundoff(gains.dtype) * size
    most = LOOSEST_ACCURACY * size / jnp.where(undecided, missed, 0).max()
    left, _ = lax.while_loop(
        lambda carry: (carry[0].max() > 0.5) & (carry[1] < most),
        lambda carry: (chain.expect(carry[0])[:, 0], carry[1] + 1),
        (undecided.astype(gains.dtype), jnp.int32(0)),
    )
    return left.max() > 0.5


def _relative(model: Model, U: Values) -> Values:
    return U - U[jnp.argmax(model.terminal)]


def _spread_within_classes(model: Model, gains: Values, actions: Actions, noise: Scalar) -> Scalar:
    """How far these are from the gains of a model with several; infinite unless it has several.

    True gains are their own best expectation, and the policy attains it (Puterman, section 9.1).
    """
    ahead = jnp.where(model.available, model.expect(gains), -jnp.inf)
    spread = jnp.maximum(
        magnitude(ahead.max(1) - gains), magnitude(rows_of(ahead, actions)[:, 0] - gains)
    )

    # A slowly mixing chain passes that test too, so the gap must also be proved to last.
    def prove(spread: Scalar) -> Scalar:
        pinned, third = prevent_hoisting(model, spread), jnp.ptp(gains) / 3
        can_rise = reaching(pinned, pinned.available, gains > gains.min() + third)
        can_fall = reaching(pinned, chosen(actions, model.n_actions), gains < gains.max() - third)
        return jnp.where(can_rise.all() | can_fall.all(), jnp.inf, spread)

    return run_if(spread <= 4 * noise, prove, spread)


def _bound_at_start(
    model: Model, change: Values, own: _Own, policy: Actions, gain: Scalar
) -> Scalar:
    """A bound on the gain from the start, if it can reach no better gain and risks no worse."""
    margin, excess = jnp.maximum(own.tol / 2, 16 * own.noise), change - gain
    can_rise = reaching(model, model.available, excess > margin)
    can_fall = reaching(model, chosen(policy, model.n_actions), excess < -margin)
    may_differ = ((can_rise | can_fall) & (model.start > 0)).any()
    return jnp.where(may_differ, jnp.inf, margin + 3 * own.noise)


def _gains_and_bias(
    model: Model, found: tuple[Values, Table, Values], known: tuple[Actions, Array]
) -> tuple[Values, Table, Values]:
    """The bias, its `Q` and the gains as differentiable functions of the model, at a fixed policy.

    Where the gains differ, the bias is not unique and its derivative is NaN.
    """
    (U, _, gains), (policy, converged) = found, known
    chain = model.stopping(model.terminal | ~converged).under(policy)
    equal = jnp.ptp(gains) == 0
    level = jnp.where(equal, gains[0], 0)

    def imbalance(pair: Array) -> Array:
        # Measured from their level, equal gains add nothing when a row's sum is varied.
        gains, U = pair
        drift = gains - level - chain.expect(gains - level)[:, 0]
        return jnp.stack([drift, gains + U - chain.sweep(U)])

    def solver(A: Linear, b: Array, transposed: bool) -> Array:
        """Solve `[[L, 0], [I, L]] x = b`, or its transpose, where `L = I - T` is singular."""

        def L(x: Values) -> Values:
            return A(jnp.stack([x, x]).at[int(not transposed)].set(0))[int(transposed)]

        first, second = b[::-1] if transposed else b
        _, particular = split_singular(L, first, transposed)
        limit, rest = split_singular(L, second - particular, transposed)
        x = jnp.stack([particular + limit, rest])
        return x[::-1] if transposed else x

    gains, U = root(imbalance, jnp.stack([gains, U]), solver)
    U = nan_unless(equal, _relative(model, U))
    return U, model.lookahead(U) - gains[:, None], gains
