"""Finding the cycles that make undiscounted values diverge."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...._numerics.arrays import unit_roundoff
from ...._numerics.control import run_if
from ...._numerics.reductions import magnitude
from ...._numerics.ties import best_index
from ....core._iteration import Status, is_checkpoint
from ....models._operators import Pairs, Scalar, States, Table, Values, chosen, rows_of
from ..._backups.base import Backup
from ..._model.failures import Code
from ..._model.graph import reaching, recurring, settled
from ..._model.model import Model
from ..._model.scales import term_sizes
from ..base import Sweep

_MOST_SWEEPS = 10**5
# An endless cycle counts as a loss only if its costs exceed its gains by this share.
_CLEAR_LOSS = 1e-3


def check_for_growth(
    model: Model, likely: Pairs, pays: Pairs, change: Values, noise: Values, status: Status
) -> Status:
    """Look for a set that the policy never leaves, in which no value falls and some keep rising."""
    rises = reaching(model, likely, change > 4 * noise)
    is_paid = reaching(model, likely, (likely & pays).any(1))
    ends = model.terminal | ~likely.any(1)
    escapes = reaching(model, likely, ends | (change < -noise) | ~rises | ~is_paid)
    return status.unless_decided(~escapes.all(), Code.UNBOUNDED, state=jnp.argmin(escapes))


def check_for_runaway(
    backup: Backup, sweep: Sweep, floor: Values, noise: Values, status: Status
) -> Status:
    """Look for a set whose values keep moving one way, however the others pull against them.

    A backup that is not an expectation can diverge though every episode ends, by giving the long
    ones ever more weight.
    """
    U, change = sweep.before, sweep.after - sweep.before
    far = (magnitude(U) + backup.model.rounding.reward_size) / unit_roundoff(U.dtype)

    def moving(sign: Scalar) -> States:
        def still(states: States) -> States:
            after = backup.combine(backup.lookahead(jnp.where(states, U, -sign * far)))
            return states & (sign * (jnp.maximum(after, floor) - U) > 4 * noise)

        return settled(still, sign * change > 4 * noise)

    runs = lax.map(moving, jnp.array([-1, 1], U.dtype)).any(0)
    return status.unless_decided(runs.any(), Code.RUNAWAY, state=jnp.argmax(runs))


def check_for_hidden_cycles(
    backup: Backup, suspects: Pairs, lost: States, status: Status
) -> Status:
    """Revoke convergence if a cycle of `suspects` pays, or one among `lost` states does not lose.

    Beside a large value, what a cycle pays can vanish in rounding. So the cycles are looked at on
    their own, without the rewards that lie on the way out of them.
    """
    model = backup.model
    rewards, noise = jnp.where(model.available, model.R, 0), model.rounding.of_rewards(model.R)
    bonus = backup.bonus() + jnp.zeros_like(model.start)
    extra = jnp.where(lost[:, None], _CLEAR_LOSS * abs(rewards) + bonus[:, None], 0)
    free, pays = model.available & (rewards >= -noise), rewards > noise
    questions = (
        jnp.stack([free, model.available & suspects]),
        jnp.stack([pays, pays | (rewards + extra > noise)]),
    )
    sure, possible = lax.map(lambda pairs: recurring(model, *pairs), questions)

    # A cycle that never costs needs no arithmetic, however rarely it pays.
    paying = sure.any(1)
    status = status.revoked_if(paying.any(), Code.UNBOUNDED, state=jnp.argmax(paying))
    growing, undecided = _growth(backup, possible & status.converged, extra)
    paying, endless = growing & ~lost, (growing | undecided) & lost
    status = status.revoked_if(paying.any(), Code.UNBOUNDED, state=jnp.argmax(paying))
    return status.revoked_if(endless.any(), Code.ENDLESS, state=jnp.argmax(endless))


def _growth(backup: Backup, allowed: Pairs, extra: Table) -> tuple[States, States]:
    """Sweep from 0, free to stop anywhere. Returns which values rise for ever, and which may."""
    model = backup.model

    def sweep(carry: tuple[Values, States, States, Array]) -> tuple[Values, States, States, Array]:
        U, growing, _, sweeps = carry
        Q = backup.lookahead(U)
        noises = model.rounding.of_entries(model.R, term_sizes(model, U, Q))
        Q = jnp.where(allowed, Q + extra, -jnp.inf)
        actions, change = best_index(Q), jnp.maximum(Q.max(1), 0) - U
        rising = change > 4 * rows_of(noises, actions)[:, 0]
        growing = run_if(
            rising.any() & is_checkpoint(sweeps),
            lambda none: ~reaching(model, chosen(actions, model.n_actions), none | ~rising),
            growing,
        )
        # Half steps let the states of a periodic cycle all rise at once.
        return U + change / 2, growing, rising, sweeps + 1

    first = jnp.zeros_like(model.start), jnp.zeros_like(model.terminal), allowed.any(1)
    _, growing, rising, _ = lax.while_loop(
        lambda carry: carry[2].any() & ~carry[1].any() & (carry[3] < _MOST_SWEEPS),
        sweep,
        (*first, jnp.int32(1)),
    )
    return growing, rising
