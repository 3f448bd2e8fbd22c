"""Long-run reward per step, by relative value iteration.

Whatever `U` is, the best gain lies between the least and the greatest change that one backup
makes (Odoni, 1969). The changes tend to the gain of each state.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import run_if
from .._numerics.implicit import split_singular
from .._numerics.reductions import magnitude, midrange
from .._numerics.xla.barriers import prevent_hoisting
from ._graph import reaching
from ._kernels import Actions, Scalar, Table, Values, chosen, rows_of
from ._loop import Answer, Settings, is_checkpoint, iterate
from ._methods import Method, best_actions, tie_share
from ._process import DEFAULT_ACCURACY, LOOSEST_ACCURACY, Process, Rounding
from ._solution import Trace
from ._verdict import Code, Verdict

_MOST_ITERATIONS = 10**7
# Keeping a part of the old values makes every chain aperiodic and leaves the gain as it is.
_STEP = 0.75


class _Backup(NamedTuple):
    before: Values
    Q: Table
    after: Values
    residual: Scalar
    noise: Scalar
    tol: Scalar
    several_gains: Array
    # The changes at the last checkpoint.
    earlier: Values
    distance: Scalar
    verdict: Verdict
    row: Trace | None


def solve_average(
    process: Process, rounding: Rounding, settings: Settings, outcome: Verdict
) -> tuple[Answer, Values]:
    """The bias, with the error bound of the gain from the start, and each state's gain."""
    u = unit_roundoff(process.R.dtype)

    def back_up(before: Values, old: _Backup, iteration: Int[Array, ""]) -> _Backup:
        Q = process.lookahead(before)
        after, size = Q.max(1), magnitude(before)
        change = after - before
        out, span = magnitude(after), jnp.ptp(change)
        noise = rounding.of_backup(size, out) + (rounding.miss + u) * size + u * magnitude(change)
        scale = jnp.minimum(rounding.reward_size, size + out)
        tol = DEFAULT_ACCURACY * scale if settings.tol is None else settings.tol
        at_floor = (span <= 2 * u * out) | ((span <= 4 * noise) & (span >= old.residual))

        judged = outcome.unless_decided(~jnp.isfinite(span + out), Code.OVERFLOW)
        met = (span / 2 + noise <= tol) | (at_floor & (settings.tol is None))
        judged = judged.unless_decided(met, Code.CONVERGED)
        judged = judged.unless_decided(at_floor, Code.IMPRECISE, number=span / 2 + noise)
        # A slow leak barely shows in one step, so the changes must have held since half-way.
        drift, checkpoint = magnitude(change - old.earlier), is_checkpoint(iteration)
        spread = run_if(
            judged.running & checkpoint & (span > 64 * noise) & (drift <= 4 * noise),
            lambda x: _spread_within_classes(
                prevent_hoisting(process, x), change, best_actions(Q), noise
            ),
            jnp.inf + 0 * noise,
        )
        spread, earlier = jnp.maximum(spread, drift), jnp.where(checkpoint, change, old.earlier)
        several_gains = spread <= 4 * noise
        judged = judged.unless_decided(
            several_gains & ((spread <= tol) | (settings.tol is None)), Code.CONVERGED
        )
        judged = judged.unless_decided(several_gains, Code.IMPRECISE, number=spread)
        residual = jnp.where(several_gains, spread, span)
        row = (
            Trace(_relative(process, after), best_actions(Q), residual)
            if settings.trace_rows
            else None
        )
        return _Backup(
            before, Q, after, residual, noise, tol, several_gains, earlier, span / tol, judged, row
        )

    def step(old: _Backup, iteration: Int[Array, ""]) -> _Backup:
        U = old.before + _STEP * (old.after - old.before)
        return back_up(U - process.centre(U), old, iteration)

    U = jnp.zeros_like(process.start) if settings.initial is None else settings.initial
    U, far = jnp.where(process.terminal, 0, U), jnp.inf + jnp.zeros_like(process.gamma)
    row = Trace(U, best_actions(process.R), far) if settings.trace_rows else None
    first = _Backup(U, process.R, U, far, far, far, jnp.bool_(False), U + far, far, outcome, row)
    last, outcome, iterations, trace = iterate(
        step, first, settings, counted=False, default_iterations=_MOST_ITERATIONS
    )

    change = last.after - last.before
    slack = 2 * jnp.minimum(last.noise, 4 * u * magnitude(last.after))
    policy = Method().policy(last.Q, jnp.maximum(slack, tie_share(U.dtype) * abs(change)))

    def by_state(carry: object) -> tuple[Values, Scalar]:
        # `U` has grown with the gains, and its rounding too, so they are found from the rewards.
        model = prevent_hoisting(process, carry)
        chain = model.under(policy)
        gains, _ = split_singular(lambda x: x - chain.expect(x)[:, 0], chain.R[:, 0], False)
        return gains, _bound_at_start(model, last, policy, process.at_start(gains))

    # A terminal state's gain is exactly 0, so if all gains are equal they are all 0.
    middle = jnp.where(process.terminal.any() & outcome.converged, 0, midrange(change))
    one_gain = jnp.full_like(change, middle), magnitude(change - middle) + last.noise
    gains, bound = run_if(last.several_gains, by_state, one_gain)
    bound += process.start_rounding * process.at_start(abs(gains))
    if settings.tol is not None:
        outcome = outcome.revoked_if(
            jnp.isfinite(bound) & (bound > settings.tol), Code.IMPRECISE, number=bound
        )
    else:
        error = last.residual / 2 + 2 * u * magnitude(last.after)
        outcome = outcome.revoked_if(
            _is_coarse(process, policy, gains, error, iterations), Code.COARSE_GAIN, number=error
        )
    U = _relative(process, last.before)
    Q = last.Q - (last.after - U)[:, None]
    answer = Answer(
        U, Q, policy, process.terminal, bound, last.residual, iterations, outcome, trace
    )
    return answer, gains


def _is_coarse(
    process: Process, policy: Actions, gains: Values, error: Scalar, iterations: Int[Array, ""]
) -> Array:
    """Whether the error swamps a gain. One of about 0 is judged by the rewards that are lost."""
    paid = process.available & (process.R != 0)
    swamped = paid & (error > LOOSEST_ACCURACY * abs(process.R))
    # Positive on average where more than a quarter of the rewards are swamped.
    excess = (4 * swamped - paid).astype(gains.dtype)

    def in_the_long_run(carry: Array) -> Array:
        chain, own = prevent_hoisting(process, carry).under(policy), rows_of(excess, policy)[:, 0]
        # Looking much further ahead than the solve did could take for ever.
        sweeps = 4 * jnp.minimum(iterations, 10**6) + 256
        shares = lax.fori_loop(0, sweeps, lambda _, x: (x + chain.expect(x)[:, 0]) / 2, own)
        return (shares > 0.01).any() | (excess.sum() > 0)

    doubtful = (error > LOOSEST_ACCURACY * abs(gains).min()) & swamped.any()
    return run_if(doubtful, in_the_long_run, jnp.bool_(False))


def _relative(process: Process, U: Values) -> Values:
    return U - U[jnp.argmax(process.terminal)]


def _spread_within_classes(
    process: Process, gains: Values, actions: Actions, noise: Scalar
) -> Scalar:
    """How far these are from the gains of a model with several; infinite unless it has several.

    True gains are their own best expectation, and the policy attains it (Puterman, section 9.1).
    """
    ahead = jnp.where(process.available, process.expect(gains), -jnp.inf)
    spread = jnp.maximum(
        magnitude(ahead.max(1) - gains), magnitude(rows_of(ahead, actions)[:, 0] - gains)
    )

    # A slowly mixing chain passes that test too, so the gap must also be proved to last.
    def prove(spread: Scalar) -> Scalar:
        model, third = prevent_hoisting(process, spread), jnp.ptp(gains) / 3
        can_rise = reaching(model, model.available, gains > gains.min() + third)
        can_fall = reaching(model, chosen(actions, model.n_actions), gains < gains.max() - third)
        return jnp.where(can_rise.all() | can_fall.all(), jnp.inf, spread)

    return run_if(spread <= 4 * noise, prove, spread)


def _bound_at_start(process: Process, last: _Backup, policy: Actions, gain: Scalar) -> Scalar:
    """A bound on the gain from the start, if it can reach no better gain and risks no worse."""
    margin, excess = jnp.maximum(last.tol / 2, 16 * last.noise), last.after - last.before - gain
    can_rise = reaching(process, process.available, excess > margin)
    can_fall = reaching(process, chosen(policy, process.n_actions), excess < -margin)
    return jnp.where(
        ((can_rise | can_fall) & (process.start > 0)).any(), jnp.inf, margin + 3 * last.noise
    )
