"""Finding the cycles that make undiscounted values diverge."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.control import run_if
from ._graph import Pairs, reaching, recurring
from ._kernels import Table, Values, chosen, rows_of
from ._loop import is_checkpoint
from ._methods import Method, best_actions
from ._process import Process, Rounding, States
from ._scales import term_sizes
from ._verdict import Code, Verdict

_MOST_SWEEPS = 10**5
# An endless cycle counts as a loss only if its costs exceed its gains by this share.
_CLEAR_LOSS = 1e-3


def check_for_growth(
    process: Process, likely: Pairs, pays: Pairs, change: Values, noise: Values, outcome: Verdict
) -> Verdict:
    """Look for a set that the policy never leaves, in which no value falls and some keep rising."""
    rises = reaching(process, likely, change > 4 * noise)
    is_paid = reaching(process, likely, (likely & pays).any(1))
    ends = process.terminal | ~likely.any(1)
    escapes = reaching(process, likely, ends | (change < -noise) | ~rises | ~is_paid)
    return outcome.unless_decided(~escapes.all(), Code.UNBOUNDED, state=jnp.argmin(escapes))


def check_for_hidden_cycles(
    process: Process,
    rounding: Rounding,
    method: Method,
    suspects: Pairs,
    lost: States,
    outcome: Verdict,
) -> Verdict:
    """Revoke convergence if a cycle of `suspects` pays, or one among `lost` states does not lose.

    Beside a large value, what a cycle pays can vanish in rounding. So the cycles are looked at on
    their own, without the rewards that lie on the way out of them.
    """
    rewards, noise = jnp.where(process.available, process.R, 0), rounding.of_rewards(process)
    bonus = method.bonus(process) + jnp.zeros_like(process.start)
    extra = jnp.where(lost[:, None], _CLEAR_LOSS * abs(rewards) + bonus[:, None], 0)
    free, pays = process.available & (rewards >= -noise), rewards > noise
    questions = (
        jnp.stack([free, process.available & suspects]),
        jnp.stack([pays, pays | (rewards + extra > noise)]),
    )
    sure, possible = lax.map(lambda pairs: recurring(process, *pairs), questions)

    # A cycle that never costs needs no arithmetic, however rarely it pays.
    paying = sure.any(1)
    outcome = outcome.revoked_if(paying.any(), Code.UNBOUNDED, state=jnp.argmax(paying))
    growing, undecided = _growth(process, rounding, possible & outcome.converged, extra)
    paying, endless = growing & ~lost, (growing | undecided) & lost
    outcome = outcome.revoked_if(paying.any(), Code.UNBOUNDED, state=jnp.argmax(paying))
    return outcome.revoked_if(endless.any(), Code.ENDLESS, state=jnp.argmax(endless))


def _growth(
    process: Process, rounding: Rounding, allowed: Pairs, extra: Table
) -> tuple[States, States]:
    """Sweep from 0, free to stop anywhere. Returns which values rise for ever, and which may."""

    def sweep(carry: tuple[Values, States, States, Array]) -> tuple[Values, States, States, Array]:
        U, growing, _, sweeps = carry
        Q = process.lookahead(U)
        noises = rounding.of_entries(process, term_sizes(process, U, Q))
        Q = jnp.where(allowed, Q + extra, -jnp.inf)
        actions, change = best_actions(Q), jnp.maximum(Q.max(1), 0) - U
        rising = change > 4 * rows_of(noises, actions)[:, 0]
        growing = run_if(
            rising.any() & is_checkpoint(sweeps),
            lambda none: ~reaching(process, chosen(actions, process.n_actions), none | ~rising),
            growing,
        )
        # Half steps let the states of a periodic cycle all rise at once.
        return U + change / 2, growing, rising, sweeps + 1

    first = jnp.zeros_like(process.start), jnp.zeros_like(process.terminal), allowed.any(1)
    _, growing, rising, _ = lax.while_loop(
        lambda carry: carry[2].any() & ~carry[1].any() & (carry[3] < _MOST_SWEEPS),
        sweep,
        (*first, jnp.int32(1)),
    )
    return growing, rising
