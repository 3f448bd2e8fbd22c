"""Undiscounted total reward, where episodes end or come to rest.

A state is *resting* if it can go on for ever at no reward; there the agent may stop and take 0.
Free cycles give the Bellman equation many solutions, and the right one is the least that is not
negative at resting states. The policy methods start below it and rise. Value iteration starts
where the book does, so its answer is accepted only if some policy earns it.

A state is *lost* if every policy risks losing reward for ever. It is worth minus infinity, and the
others are solved without the actions that may lead to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import run_if, select
from .._numerics.reductions import magnitude
from .._numerics.xla.barriers import prevent_hoisting
from ._divergence import check_for_growth, check_for_hidden_cycles
from ._graph import can_enter, reaching, resting_states, route_to_an_end, sure_route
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
    tie_share,
)
from ._process import Process, Rounding, States
from ._scales import least_scale, relative_change, term_sizes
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
        change: The largest change as a share of its state's scale.
        earlier: That and the residual at the last checkpoint.
        damped: Whether to take half steps, which tell a drift from an oscillation.
    """

    before: Values
    Q: Table
    after: Values
    actions: Actions
    stopped: States
    residual: Scalar
    change: Scalar
    noise: Scalar
    earlier: tuple[Scalar, Scalar]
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
        stages.insert(0, (near_best(Q, _DEFAULT_RESIDUAL * abs(before)), resting & (before <= 0)))
    actions, can_end, stopped = sure_route(process, stages, best_actions(Q))
    whole, lost = process, ~can_end
    at_risk = lost & (process.start > 0)
    outcome = outcome.unless_decided(at_risk.any(), Code.ENDLESS, state=jnp.argmax(at_risk))
    process = process.without(can_enter(process, lost) & can_end[:, None]).stopping(lost)
    rest = resting | lost, jnp.where(lost, best_actions(process.R), idle_actions)
    resting, stopped, before = rest[0], stopped | lost, jnp.where(lost, 0, before)
    actions = jnp.where(stopped, rest[1], actions)
    if isinstance(method, Modified):
        actions, stopped, steps = prompt_policy(process, actions, stopped, resting)
        outcome = outcome.unless_decided(jnp.isinf(steps).any(), Code.TOO_LONG)
        before = jnp.where(stopped, 0, rows_of(process.R, actions)[:, 0]).min(initial=0) * steps

    zero, no = jnp.zeros_like(process.gamma), jnp.bool_(False)
    row = Trace(before, actions, zero) if settings.trace_rows else None
    far = jnp.inf + zero
    first = _Backup(
        before, Q, before, actions, stopped, far, far, zero, (far, far), no, no, far, outcome, row
    )
    floors = resting, least_scale(process)
    last, outcome, iterations, trace = iterate(
        lambda old, iteration: _step(process, rounding, method, settings, floors, old, iteration),
        first,
        settings,
        counted=False,
        default_iterations=_MOST_ITERATIONS,
    )
    U = last.before if isinstance(method, GaussSeidel) else last.after
    sizes = term_sizes(process, last.before, last.Q)
    noises = rounding.of_entries(process, sizes) + _DEFAULT_RESIDUAL * sizes
    close = last.Q + 4 * noises >= last.Q.max(1, keepdims=True)
    # Rounding or an early stop may leave the way out a little behind a free cycle.
    early = jnp.where(outcome.converged, jnp.minimum(last.change * sizes, last.residual), 0)
    slack = jnp.where(close, 4 * noises + early, 0).max(1)

    policy, bound = method.policy(last.Q, slack), far
    if isinstance(method, Soft):
        stopped = resting
    else:
        tied = near_best(last.Q, 2 * tie_share(U.dtype) * abs(U))
        kept = chosen(last.actions, process.n_actions) & ~last.stopped[:, None]
        kept &= isinstance(method, Modified)
        policy, earned, stopped = route_to_an_end(process, last.Q, U, tied, slack, rest, kept)
        outcome = outcome.revoked_if(~earned.all(), Code.UNEARNED, state=jnp.argmin(earned))

    def certify(carry: object) -> tuple[Scalar, Scalar]:
        backup = last.before, last.Q, last.noise
        return error_bound(process, rounding, *backup, policy, stopped, resting)

    steps = zero
    if process.linear and not isinstance(method, Soft):
        bound, steps = run_if(outcome.converged, certify, (far, zero))

    # A finite bound proves that no cycle pays, but it does not look at the lost states.
    suspects = (near_best(last.Q, 16 * slack) & jnp.isinf(bound)) | lost[:, None]
    outcome = run_if(
        outcome.converged & (jnp.isinf(bound) | lost.any()),
        lambda outcome: check_for_hidden_cycles(
            prevent_hoisting(whole, outcome), rounding, method, suspects, lost, outcome
        ),
        outcome,
    )
    if settings.residual_tol is None:
        # `steps` may be twice the truth.
        outcome = outcome.revoked_if(steps > 2 * longest_episode(U.dtype), Code.TOO_LONG)
    if settings.tol is not None:
        outcome = outcome.revoked_if(
            jnp.isfinite(bound) & (bound > settings.tol), Code.IMPRECISE, number=bound
        )
    if trace is not None:
        trace = Trace(jnp.where(lost[None], -jnp.inf, trace.U), trace.policy, trace.residual)
    U = jnp.where(lost, -jnp.inf, U)
    return Answer(U, last.Q, policy, stopped, bound, last.residual, iterations, outcome, trace)


def _step(
    process: Process,
    rounding: Rounding,
    method: Method,
    settings: Settings,
    floors: tuple[States, Scalar],
    old: _Backup,
    iteration: Int[Array, ""],
) -> _Backup:
    resting, least = floors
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
    moved = before - old.before if isinstance(method, GaussSeidel) else change
    actions, stopped = best_actions(Q), resting & (after <= 0)
    greedy, residual, u = (actions, stopped), magnitude(moved), unit_roundoff(size.dtype)

    sizes, bonus = term_sizes(process, before, Q), method.bonus(process)
    noises = rounding.of_entries(process, sizes)
    scales = jnp.maximum(rows_of(sizes, actions)[:, 0] + bonus, least)
    own_noise = rows_of(noises, actions)[:, 0] + 4 * (process.n_actions + 2) * u * bonus
    share = relative_change(moved, scales, least)
    if isinstance(method, Modified):
        # Only a clear gain changes the policy; so it keeps ending unless a cycle pays.
        current = jnp.where(old.stopped, 0, rows_of(Q + noises, old.actions)[:, 0])
        gains = after > current + own_noise
        actions, stopped = select(gains, (actions, stopped), (old.actions, old.stopped))

    checkpoint = is_checkpoint(iteration)
    # A few sweeps may lower the residual by less than rounding, so it is judged over many.
    level = (
        share >= old.change if isinstance(method, Exact) else checkpoint & (share >= old.earlier[0])
    )
    stalled = level & (relative_change(moved, own_noise, u * least) <= 4)
    if settings.residual_tol is not None:
        distance, at_floor = residual / settings.residual_tol, stalled
        met = residual < settings.residual_tol
    else:
        tol = jnp.inf if settings.tol is None else settings.tol
        distance = jnp.maximum(share / _DEFAULT_RESIDUAL, residual / (_MARGIN * tol))
        # In a slow solve even the last roundoffs add up, so it goes on until they end.
        at_floor = stalled | ((share <= 2 * u) & (iteration < _FIRST_DAMPED))
        met = (distance <= 1) | (at_floor & (residual <= tol))

    # The kept policy does not stray down a tie; the greedy one shows a gain too small to switch to.
    followed, rests = select(met, greedy, (actions, stopped))
    # A soft policy all but drops the actions that would leave a cycle whose values run away.
    likely = method.policy(Q) > 1e-12 if isinstance(method, Soft) else chosen(followed, Q.shape[1])
    likely, pays = (
        likely & ~rests[:, None],
        (rounding.of_rewards(process) < process.R) | isinstance(method, Soft),
    )
    outcome = old.verdict.unless_decided(~jnp.isfinite(size + residual), Code.OVERFLOW)
    outcome = run_if(
        outcome.running & (checkpoint | met) & (likely & pays).any(),
        lambda outcome: check_for_growth(
            prevent_hoisting(process, outcome),
            likely,
            pays,
            change,
            jnp.where(likely, noises, 0).max(1) + own_noise,
            outcome,
        ),
        outcome,
    )
    if not isinstance(method, Soft):
        drowned = size > longest_episode(size.dtype) * rounding.reward_size + residual
        outcome = outcome.unless_decided(met & drowned, Code.TOO_LONG)
    outcome = outcome.unless_decided(met, Code.CONVERGED)
    outcome = outcome.unless_decided(at_floor, Code.IMPRECISE, number=residual)

    oscillates = (
        (residual > 0.99 * old.earlier[1]) & (change.max() > 0) & (iteration >= _FIRST_DAMPED)
    )
    shown = old.actions if isinstance(method, Exact) else actions
    row = Trace(before if method.shows_input else after, shown, residual)
    return _Backup(
        before=before,
        Q=Q,
        after=after,
        actions=actions,
        stopped=stopped,
        residual=residual,
        change=share,
        noise=noise,
        earlier=select(checkpoint, (share, residual), old.earlier),
        damped=old.damped | (checkpoint & oscillates),
        slow=slow,
        distance=distance,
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

    return run_if(solvable, evaluate, (old.after, old.slow))
