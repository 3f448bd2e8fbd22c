"""Undiscounted total reward, where episodes end or come to rest.

A state is *resting* if it can go on for ever at no reward; there the agent may stop and take 0.
Free cycles give the Bellman equation many solutions, and the right one is the least that is not
negative at resting states. The policy methods start below it and rise. Value iteration starts
where the book does, so its answer is accepted only if some policy earns it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.anchors import anchored
from .._numerics.arrays import unit_roundoff
from .._numerics.control import select, when
from .._numerics.reductions import magnitude
from ._graph import Pairs, reaching, resting_states, route, route_to_an_end
from ._kernels import Actions, Scalar, Table, Values, chosen, rows_of
from ._lengths import error_bound, longest_episode, prompt_policy
from ._loop import Answer, Settings, is_checkpoint, iterate
from ._methods import (
    Exact,
    GaussSeidel,
    Method,
    Modified,
    Soft,
    best_actions,
    can_factorise,
    is_slow,
    near_best,
)
from ._process import Process, Rounding, States
from ._solution import Trace
from ._verdict import Code, Verdict

_MOST_ITERATIONS = 10**6
# The error is about the residual times the episode's length, so the residual aims well below tol.
_DEFAULT_RESIDUAL, _MARGIN = 1e-12, 1e-8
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
        # Where there is a choice, lingering in a free cycle earns entropy without limit.
        resting, _ = resting_states(process, (process.available.sum(1) > 1) & ~process.terminal)
        lingering, _ = resting_states(process, avoiding=resting)
        outcome = outcome.unless_decided(lingering.any(), Code.UNBOUNDED, jnp.argmax(lingering))
    before = jnp.zeros_like(process.start) if settings.initial is None else settings.initial
    before = jnp.where(process.terminal, 0, before)
    Q = process.R if settings.initial is None else process.lookahead(before)

    stages = [(process.available, resting)]
    if settings.initial_policy is not None:
        stages.insert(0, (chosen(settings.initial_policy, process.n_actions), resting))
    elif settings.initial is not None:
        stages.insert(
            0, (near_best(Q, _DEFAULT_RESIDUAL * magnitude(before)), resting & (before <= 0))
        )
    actions, can_end, stopped = route(process, stages, best_actions(Q))
    outcome = outcome.unless_decided(~can_end.all(), Code.ENDLESS, state=jnp.argmin(can_end))
    if isinstance(method, Modified):
        actions, stopped, steps = prompt_policy(
            process, actions, stopped | ~can_end, resting | ~can_end
        )
        outcome = outcome.unless_decided(jnp.isinf(steps).any(), Code.TOO_LONG)
        before = jnp.where(stopped, 0, rows_of(process.R, actions)[:, 0]).min(initial=0) * steps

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

    tied = near_best(last.Q, (_DEFAULT_RESIDUAL + 8 * unit_roundoff(U.dtype)) * abs(U))
    # Rounding or an early stop may leave the way out a little behind a free cycle.
    slack = 2 * last.noise + _DEFAULT_RESIDUAL * magnitude(U)
    slack += jnp.where(outcome.converged, last.residual, 0)
    kept = chosen(last.actions, process.n_actions) & ~last.stopped[:, None]
    policy, earned, stopped = route_to_an_end(
        process,
        last.Q,
        U,
        tied,
        slack,
        (resting, idle_actions),
        isinstance(method, Modified) & kept,
    )
    outcome = outcome.revoked_if(~earned.all(), Code.UNEARNED, state=jnp.argmin(earned))

    def certify(_: Scalar) -> Scalar:
        backup = last.before, last.Q, last.noise
        return error_bound(process, rounding, *backup, policy, stopped | ~earned, resting)

    bound = when(outcome.converged, certify, far) if process.linear else far
    if settings.tol is not None:
        outcome = outcome.revoked_if(
            jnp.isfinite(bound) & (bound > settings.tol), Code.IMPRECISE, number=bound
        )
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
    greedy = actions, stopped
    if isinstance(method, Modified):
        # Only a clear gain changes the policy; so it keeps ending unless a cycle pays.
        current = jnp.where(old.stopped, 0, rows_of(Q, old.actions)[:, 0])
        gains = after > current + 2 * noise
        actions, stopped = select(gains, (actions, stopped), (old.actions, old.stopped))

    checkpoint = is_checkpoint(iteration)
    # A few sweeps may lower the residual by less than rounding, so it is judged over many.
    level = (
        residual >= old.residual
        if isinstance(method, Exact)
        else checkpoint & (residual >= old.earlier)
    )
    stalled = level & (residual <= 4 * noise)
    if settings.residual_tol is not None:
        goal, met, at_floor = settings.residual_tol, residual < settings.residual_tol, stalled
    else:
        tol = jnp.inf if settings.tol is None else settings.tol
        goal = jnp.minimum(_DEFAULT_RESIDUAL * size, _MARGIN * tol)
        at_floor = stalled | (residual <= 2 * unit_roundoff(size.dtype) * size)
        met = (residual <= goal) | (at_floor & (residual <= tol))

    # The kept policy does not stray down a tie; the greedy one shows a gain too small to switch to.
    followed, rests = select(met, greedy, (actions, stopped))
    # A soft policy all but drops the actions that would leave a cycle whose values run away.
    likely = method.policy(Q) > 1e-12 if isinstance(method, Soft) else chosen(followed, Q.shape[1])
    likely, pays = likely & ~rests[:, None], (process.R > 0) | isinstance(method, Soft)
    outcome = old.verdict.unless_decided(~jnp.isfinite(size + residual), Code.OVERFLOW)
    outcome = when(
        outcome.running & (checkpoint | met) & (likely & pays).any(),
        lambda outcome: _check_for_growth(
            anchored(process, outcome), rounding, likely, pays, before, after, outcome
        ),
        outcome,
    )
    if not isinstance(method, Soft):
        drowned = size > longest_episode(size.dtype) * rounding.reward_size + goal
        outcome = outcome.unless_decided(met & drowned, Code.TOO_LONG)
    outcome = outcome.unless_decided(met, Code.CONVERGED)
    outcome = outcome.unless_decided(at_floor, Code.IMPRECISE, number=residual)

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
        U, work = method.evaluate(lambda: chain, U, span, old.noise, old.slow)
        return U, is_slow(work)

    return when(solvable, evaluate, (old.after, old.slow))


def _check_for_growth(
    process: Process,
    rounding: Rounding,
    likely: Pairs,
    pays: Pairs,
    before: Values,
    after: Values,
    outcome: Verdict,
) -> Verdict:
    """Look for a set that the policy never leaves, in which no value falls and some keep rising."""
    # Each state's own rounding, so that a large value elsewhere does not hide a small drift.
    inputs = jnp.where(likely, process.expect(abs(before)), 0).max(1) + abs(before)
    noise, change = rounding.of_backup(inputs, abs(after)), after - before
    rises = reaching(process, likely, change > 4 * noise)
    is_paid = reaching(process, likely, (likely & pays).any(1))
    ends = process.terminal | ~likely.any(1)
    escapes = reaching(process, likely, ends | (change < -noise) | ~rises | ~is_paid)
    return outcome.unless_decided(~escapes.all(), Code.UNBOUNDED, state=jnp.argmin(escapes))
