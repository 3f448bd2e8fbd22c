"""Undiscounted total reward, where episodes end or come to rest.

A state is *resting* if it can go on for ever at no reward; there the agent may stop and take 0.
Free cycles give the Bellman equation many solutions, and the right one is the least that is not
negative at resting states. The policy methods start below it and rise. Value iteration starts
where the book does, so its answer is accepted only if some policy earns it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import select, when
from ._graph import Pairs, chosen, reaching, resting_states, route
from ._kernels import Actions, Scalar, Table, Values, rows_of
from ._loop import Answer, Settings, is_checkpoint, iterate
from ._methods import (
    Exact,
    GaussSeidel,
    Method,
    Modified,
    Soft,
    best_actions,
    can_factorise,
    factorise,
    is_slow,
    magnitude,
    near_best,
)
from ._process import Process, Rounding, States
from ._solution import Trace
from ._verdict import Code, Verdict

_MOST_ITERATIONS = 10**6
# The error is about the residual times the episode's length, so the residual aims well below tol.
_DEFAULT_RESIDUAL, _MARGIN = 1e-12, 1e-4
_FIRST_DAMPED = 64


class _Backup(NamedTuple):
    """The loop's state.

    Attributes:
        actions, stopped: The policy to evaluate next.
        earlier: The residual at the last checkpoint.
        damped: Whether to take half steps, which tell a drift from an oscillation.
    """

    before: Values
    Q: Table
    after: Values
    actions: Actions
    stopped: States
    residual: Scalar
    noise: Scalar
    earlier: Scalar
    damped: Bool[Array, ""]
    slow: Bool[Array, ""]
    distance: Scalar
    verdict: Verdict
    row: Trace | None


def solve_total(
    process: Process, rounding: Rounding, method: Method, settings: Settings, outcome: Verdict
) -> Answer:
    """Iterate until the residual is small. Does nothing if `outcome` is decided."""
    # The loops below would not end on an invalid model, or one that `vmap` brought here unasked.
    process = process.stopping(jnp.broadcast_to(~outcome.running, process.terminal.shape))
    resting, idle_actions = resting_states(process)
    if isinstance(method, Soft):
        # Lingering in a free cycle earns entropy without limit, if only as the log of the time.
        lingering, _ = resting_states(process, avoiding=process.terminal)
        outcome = outcome.unless_decided(lingering.any(), Code.UNBOUNDED, jnp.argmax(lingering))
        resting = process.terminal
    before = jnp.zeros_like(process.start) if settings.initial is None else settings.initial
    before = jnp.where(process.terminal, 0, before)
    Q = process.R if settings.initial is None else process.lookahead(before)

    preferred = near_best(Q, _DEFAULT_RESIDUAL * magnitude(before))
    if settings.initial_policy is not None:
        preferred = chosen(settings.initial_policy, process)
    stages = [(preferred, resting & (before <= 0)), (process.available, resting)]
    actions, can_end, stopped = route(process, stages, best_actions(Q))
    outcome = outcome.unless_decided(~can_end.all(), Code.ENDLESS, state=jnp.argmin(can_end))
    if isinstance(method, Modified):
        chain = process.under(actions).stopping(stopped | ~can_end)
        before = jnp.minimum(chain.R.min(), 0) * _steps_to_end(chain)

    zero, no = jnp.zeros_like(process.gamma), jnp.bool_(False)
    row = Trace(before, actions, zero) if settings.trace_rows else None
    far = jnp.inf + zero
    first = _Backup(before, Q, before, actions, stopped, far, zero, far, no, no, far, outcome, row)
    last, outcome, iterations, trace = iterate(
        lambda old, iteration: _step(process, rounding, method, settings, resting, old, iteration),
        first,
        settings,
        counted=False,
        default_iterations=_MOST_ITERATIONS,
    )
    U = last.before if isinstance(method, GaussSeidel) else last.after
    if isinstance(method, Soft):
        policy = method.policy(last.Q)
        return Answer(U, last.Q, policy, resting, far, last.residual, iterations, outcome, trace)

    slack = 2 * last.noise + _DEFAULT_RESIDUAL * magnitude(U)
    tied = near_best(last.Q, slack)
    # Stopping early may leave the way out a little behind a free cycle, so look wider if need be.
    slack += jnp.where(outcome.converged, last.residual, 0)
    nearly = near_best(last.Q, slack)
    if isinstance(method, Modified):
        nearly |= chosen(last.actions, process) & ~last.stopped[:, None]
    at_rest = resting & (slack >= U)
    stages = [(tied, process.terminal), (nearly, process.terminal), (nearly, at_rest)]
    policy, earned, stopped = route(process, stages, method.policy(last.Q, slack))
    policy = jnp.where(stopped, idle_actions, policy)
    unearned = outcome.converged & ~earned.all()
    outcome = outcome._replace(
        code=jnp.where(unearned, Code.UNEARNED.value, outcome.code),
        state=jnp.where(unearned, jnp.argmin(earned).astype(jnp.int32), outcome.state),
    )

    def certify(_: Scalar) -> Scalar:
        return _error_bound(process, rounding, last, policy, stopped | ~earned, resting)

    bound = when(outcome.converged, certify, far)
    if settings.tol is not None:
        bound = jnp.where(bound <= settings.tol, bound, jnp.inf)
    return Answer(U, last.Q, policy, stopped, bound, last.residual, iterations, outcome, trace)


def _step(
    process: Process,
    rounding: Rounding,
    method: Method,
    settings: Settings,
    resting: States,
    old: _Backup,
    iteration: Int[Array, ""],
) -> _Backup:
    floor = jnp.where(resting, 0, -jnp.inf).astype(old.after.dtype)
    before, slow = old.after, old.slow
    if isinstance(method, Modified):
        before, slow = _evaluate(process, method, old)
    else:
        if isinstance(method, GaussSeidel):
            before = method.sweep(process, old.before, floor)
        before = jnp.where(old.damped, (old.before + before) / 2, before)

    Q = process.lookahead(before)
    after = jnp.maximum(method.combine(Q, process), floor)
    change, size = after - before, magnitude(after)
    noise = rounding.of_backup(magnitude(before), size) + method.extra_rounding(process, size)
    residual = magnitude(before - old.before if isinstance(method, GaussSeidel) else change)
    actions, stopped = best_actions(Q), resting & (after <= 0)
    if isinstance(method, Modified):
        # Only a clear gain changes the policy; so it keeps ending unless a cycle pays.
        current = jnp.where(old.stopped, 0, rows_of(Q, old.actions)[:, 0])
        gains = after > current + 2 * noise
        actions, stopped = select(gains, (actions, stopped), (old.actions, old.stopped))

    # A soft policy all but drops the actions that would leave a cycle whose values run away.
    likely = method.policy(Q) > 1e-12 if isinstance(method, Soft) else chosen(actions, process)
    pays = (process.R > 0) | isinstance(method, Soft)
    outcome = old.verdict.unless_decided(~jnp.isfinite(size + residual), Code.OVERFLOW)
    outcome = when(
        outcome.running & is_checkpoint(iteration) & (likely & pays).any(),
        lambda outcome: _check_for_growth(process, likely, pays, stopped, change, noise, outcome),
        outcome,
    )

    at_floor = (residual <= 2 * unit_roundoff(size.dtype) * size) | (
        (residual <= 4 * noise) & (residual >= old.residual)
    )
    if settings.residual_tol is not None:
        goal, met = settings.residual_tol, residual < settings.residual_tol
        at_floor = (residual <= 4 * noise) & is_checkpoint(iteration) & (residual >= old.earlier)
    elif settings.tol is not None:
        goal = _MARGIN * settings.tol
        met = (residual <= goal) | (at_floor & (residual <= settings.tol))
    else:
        goal = _DEFAULT_RESIDUAL * size
        met = (residual <= goal) | at_floor
    outcome = outcome.unless_decided(met, Code.CONVERGED)
    outcome = outcome.unless_decided(at_floor, Code.IMPRECISE, number=residual)

    checkpoint = is_checkpoint(iteration)
    oscillates = (residual > 0.99 * old.earlier) & (change.max() > 0) & (iteration >= _FIRST_DAMPED)
    shown = old.actions if isinstance(method, Exact) else actions
    row = Trace(before if method.shows_input else after, shown, residual)
    return _Backup(
        before=before,
        Q=Q,
        after=after,
        actions=actions,
        stopped=stopped,
        residual=residual,
        noise=noise,
        earlier=jnp.where(checkpoint, residual, old.earlier),
        damped=old.damped | (checkpoint & oscillates),
        slow=slow,
        distance=residual / goal,
        verdict=outcome,
        row=row if settings.trace_rows else None,
    )


def _evaluate(process: Process, method: Modified, old: _Backup) -> tuple[Values, Array]:
    chain = process.under(old.actions).stopping(old.stopped)
    solvable = jnp.bool_(True)
    if isinstance(method, Exact) or (method.sweeps is None and can_factorise(chain)):
        solvable = reaching(chain, chain.available, chain.terminal).all()

    # A policy that never ends has no values to solve for; plain backups then expose its cycle.
    def evaluate(carry: tuple[Values, Array]) -> tuple[Values, Array]:
        U = jnp.where(old.stopped, 0, carry[0])
        span = jnp.where(jnp.isfinite(old.residual), old.residual, magnitude(U))
        U, work = method.evaluate(chain, U, span, old.noise, old.slow)
        return U, is_slow(work)

    return when(solvable, evaluate, (old.after, old.slow))


def _check_for_growth(
    process: Process,
    likely: Pairs,
    pays: Pairs,
    stopped: States,
    change: Values,
    noise: Scalar,
    outcome: Verdict,
) -> Verdict:
    """Look for a set that the policy never leaves, in which no value falls and some keep rising."""
    rises = reaching(process, likely, change > 4 * noise)
    is_paid = reaching(process, likely, (likely & pays).any(1))
    escapes = reaching(process, likely, stopped | (change < -noise) | ~rises | ~is_paid)
    return outcome.unless_decided(~escapes.all(), Code.UNBOUNDED, state=jnp.argmin(escapes))


def _steps_to_end(chain: Process) -> Values:
    """`N` with `N >= 1 + T N`, up to rounding: at least the expected length of an episode."""
    ones = (~chain.terminal).astype(chain.R.dtype)
    if can_factorise(chain):
        return jnp.where(chain.terminal, 0, factorise(chain)(ones, False))

    def extend(carry: tuple[Values, Scalar, Array]) -> tuple[Values, Scalar, Array]:
        steps = ones + chain.expect(carry[0])[:, 0]
        return steps, (steps - carry[0]).max(), carry[2] + 1

    steps, surviving, _ = lax.while_loop(
        lambda carry: (carry[1] > 0.5) & (carry[2] < 10 * _MOST_ITERATIONS),
        extend,
        (ones, ones.max(), jnp.int32(0)),
    )
    return steps / (1 - surviving)


def _error_bound(
    process: Process,
    rounding: Rounding,
    last: _Backup,
    policy: Actions,
    stopped: States,
    resting: States,
) -> Scalar:
    """Find `e` such that `U - e N` and `U + e N` enclose the optimum; infinite if there is none.

    `N` bounds the policy's steps to the end. The lower side needs a backup of the policy not to
    lower it, and the upper side a backup of any action not to raise it. That fails where an
    action ties with the best and brings the end no nearer.
    """
    U, u = last.before, unit_roundoff(last.before.dtype)
    steps = _steps_to_end(process.under(policy).stopping(stopped))
    later = process.expect(steps)
    nearer = steps[:, None] - later - (rounding.terms + 2) * u * steps.max()
    noise = last.noise + u * magnitude(U)
    gain = last.Q - U[:, None]

    # Among stopped states the values are exactly 0, so a free action is not in doubt.
    in_doubt = process.available & ~(stopped[:, None] & (later == 0) & (process.R <= 0))
    rate = jnp.where(in_doubt & (nearer > 0), (gain + noise) / nearer, 0).max()
    above = jnp.all(~in_doubt | (nearer > 0) | (gain + noise <= rate * nearer))
    gain, nearer = rows_of(gain, policy)[:, 0], rows_of(nearer, policy)[:, 0]
    rate = jnp.maximum(rate, jnp.where(stopped, 0, (noise - gain) / nearer).max())
    below = jnp.all(stopped | (nearer > 0))
    exact_at_rest = jnp.all(jnp.where(stopped, U == 0, ~resting | (U + rate * steps >= 0)))
    return jnp.where(above & below & exact_at_rest, rate * steps.max() + noise, jnp.inf)
