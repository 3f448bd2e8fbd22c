"""How long undiscounted episodes last, which is what bounds their values and their errors."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ...._numerics.arrays import unit_roundoff
from ...._numerics.control import run_if
from ...._numerics.reductions import magnitude
from ...._numerics.ties import best_index
from ...._numerics.xla.barriers import prevent_hoisting
from ....models._operators import Actions, Scalar, States, Table, Values, rows_of
from ..._model.graph import reaching
from ..._model.model import Model
from ..._model.rounding import LOOSEST_ACCURACY
from ..base import Sweep

_MOST_SWEEPS = 10**7
# The search for a ceiling backs up about this many actions, in the least to the most sweeps.
_MOST_BACKED_UP, _LIFTS = 2**28, (1000, 50_000)


def longest_episode(dtype: jnp.dtype) -> float:
    """Past this many steps, one step's reward is lost in the rounding of the total."""
    return LOOSEST_ACCURACY / unit_roundoff(dtype)


def steps_to_end(chain: Model, most_sweeps: int) -> Values:
    """`N` with `N >= 1 + T N`, up to rounding; infinite if it is too large to find."""
    if not chain.operator.can_factorise:
        return _count_steps(chain, most_sweeps)[0]
    solve = chain.operator.factorise(chain.discounts)
    steps = jnp.where(chain.terminal, 0, solve((~chain.terminal).astype(chain.R.dtype), False))
    return jnp.where(((steps >= 0) & (steps <= longest_episode(steps.dtype))).all(), steps, jnp.inf)


def prompt_policy(
    model: Model, actions: Actions, stopped: States, resting: States
) -> tuple[Actions, States, Values]:
    """This policy if it ends soon enough, or else one of the quickest; and its `steps_to_end`.

    A policy can end with probability 1 and yet take exponentially long.
    """

    def quickest(carry: object) -> tuple[Actions, States, Values]:
        pinned = prevent_hoisting(model, carry)
        steps, actions = _count_steps(pinned.stopping(resting), _MOST_SWEEPS)
        return actions, resting, steps

    steps = steps_to_end(model.under(actions).stopping(stopped), 1000 + 4 * len(actions))
    return run_if(jnp.isinf(steps).any(), quickest, (actions, stopped, steps))


def _count_steps(model: Model, most_sweeps: int) -> tuple[Values, Actions]:
    """Minimise the steps by value iteration, until half of all episodes have ended."""
    ones = (~model.terminal).astype(model.R.dtype)
    most_sweeps = int(min(most_sweeps, longest_episode(ones.dtype)))

    def later(steps: Values) -> Table:
        return jnp.where(model.available, model.expect(steps), jnp.inf)

    def extend(carry: tuple[Values, Values, Array]) -> tuple[Values, Values, Array]:
        return carry[1], ones + later(carry[1]).min(1), carry[2] + 1

    earlier, steps, _ = lax.while_loop(
        lambda carry: ((carry[1] - carry[0]).max() > 0.5) & (carry[2] < most_sweeps),
        extend,
        (jnp.zeros_like(ones), ones, jnp.int32(0)),
    )
    surviving = (steps - earlier).max()
    bound = jnp.where(surviving <= 0.5, earlier / (1 - surviving), jnp.inf)
    return bound, best_index(-later(earlier))


def error_bound(
    model: Model,
    sweep: Sweep,
    noise: Scalar,
    policy: Actions,
    stopped: States,
    resting: States,
    tol: Scalar | None,
) -> tuple[Scalar, Scalar]:
    """Find `e` such that `U - e N` and `U + e N` enclose the optimum; infinite if there is none.

    `U` is the sweep's input, and `N` bounds the policy's steps to the end. The lower side needs a
    backup of the policy not to lower it, and the upper side a backup of any action not to raise
    it. That fails where an action ties with the best and brings the end no nearer, and then
    `ceiling` is tried, whose bound counts only if it meets `tol`. Also returns the greatest `N`,
    or with a loose bound the steps of a policy that may be better, if those are more.
    """
    U, Q, rounding = sweep.before, sweep.Q, model.rounding
    u = unit_roundoff(U.dtype)
    steps = steps_to_end(model.under(policy).stopping(stopped), _MOST_SWEEPS)
    later = model.expect(steps)
    nearer = steps[:, None] - later - (rounding.terms + 2) * u * steps.max()
    noise = noise + u * magnitude(U)
    gain = Q - U[:, None]

    # Among stopped states the values are exactly 0, so a free action is not in doubt.
    in_doubt = model.available & ~(stopped[:, None] & (later == 0) & (model.R <= 0))
    rate = jnp.where(in_doubt & (nearer > 0), (gain + noise) / nearer, 0).max()
    above = jnp.all(~in_doubt | (nearer > 0) | (gain + noise <= rate * nearer))
    gain, nearer = rows_of(gain, policy)[:, 0], rows_of(nearer, policy)[:, 0]
    rate = jnp.maximum(rate, jnp.where(stopped, 0, (noise - gain) / nearer).max())
    below = jnp.all(stopped | (nearer > 0))
    exact_at_rest = jnp.all(jnp.where(stopped, U == 0, ~resting | (U + rate * steps >= 0)))
    bound = rate * steps.max() + noise + model.start_rounding * magnitude(U)
    below &= exact_at_rest & jnp.isfinite(steps).all()

    def despite_ties(none: Scalar) -> Scalar:
        lower = jnp.where(stopped, 0, (noise - gain) / nearer).max() * steps.max()
        upper = (ceiling(prevent_hoisting(model, none), U, resting) - U).max()
        found = jnp.maximum(lower, upper) + noise + model.start_rounding * magnitude(U)
        return found if tol is None else jnp.where(found <= tol, found, none)

    bound = jnp.where(above & below, bound, jnp.inf)
    if model.n_actions > 1:
        bound = run_if(below & ~above, despite_ties, bound)
    longest = steps.max()
    if model.n_actions > 1 and longest_episode(U.dtype) < _MOST_SWEEPS:

        def with_rival(longest: Scalar) -> Scalar:
            pinned = prevent_hoisting(model, longest)
            return jnp.maximum(longest, _rival_steps(pinned, Q, policy, stopped))

        longest = run_if(below & (bound > LOOSEST_ACCURACY * magnitude(U)), with_rival, longest)
    return bound, longest


def _rival_steps(model: Model, Q: Table, policy: Actions, stopped: States) -> Scalar:
    """The most steps with the paid actions that are ahead of the policy's; 0 if those never end.

    A lead that passes for rounding in one step adds up over an episode that is long enough.
    """
    ahead = (model.R != 0) & (rows_of(Q, policy) < Q)
    rival = jnp.where(ahead.any(1), best_index(jnp.where(ahead, Q, -jnp.inf)), policy)
    chain = model.under(rival).stopping(stopped)
    ends = reaching(chain, chain.available, chain.terminal).all()

    def count(none: Scalar) -> Scalar:
        return steps_to_end(prevent_hoisting(chain, none), _MOST_SWEEPS).max()

    return run_if(ends, count, jnp.zeros_like(model.gamma))


def ceiling(model: Model, U: Values, resting: States) -> Values:
    """Values from `U` up that no backup raises, and so are above the optimum; or infinity.

    An action that pays nothing is worth no more than its best outcome. That holds with no rounding,
    so the values of a free cycle stop rising once they are equal.
    """
    rounding = model.rounding
    unpaid = model.R + rounding.of_rewards(model.R) <= 0
    most = np.clip(_MOST_BACKED_UP // model.R.size, *_LIFTS)

    def lift(carry: tuple[Values, Array, Array]) -> tuple[Values, Array, Array]:
        U, _, done = carry
        Q, size = model.lookahead(U), magnitude(U)
        noise = rounding.of_backup(size, size) + rounding.miss * size
        best = jnp.where(unpaid, model.operator.highest(U), jnp.inf)
        needed, ample = (jnp.minimum(Q + times * noise, best).max(1) for times in (1, 3))
        rises = (needed > U) & ~model.terminal
        return jnp.where(rises, ample, U), rises.any(), done + 1

    first = jnp.where(resting, jnp.maximum(U, 0), U), jnp.bool_(True), jnp.int32(0)
    U, rising, _ = lax.while_loop(lambda carry: carry[1] & (carry[2] < most), lift, first)
    return jnp.where(rising, jnp.inf, U)
