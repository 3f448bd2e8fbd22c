"""Value iteration for an agent that is averse to risk (Howard and Matheson, 1972).

    U(s) = max_a -log E[exp(-aversion (r + gamma U(s')))] / aversion

Each expectation gives way to the certainty equivalent of an exponential utility.
"""

from collections.abc import Callable
from typing import ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.summation import row_sum
from ...core import FiniteProblem
from ...core._errors import as_real
from ...core._iteration import Status
from ...models._operators import Scalar, Table, Values
from .._backups.base import Backup
from .._model.failures import Code
from .._model.model import Model
from .._model.rounding import Rounding
from .._solution import Solution
from .._solve.options import Options, checked
from .._solve.running import run
from .backward_induction import unless_horizon
from .value_iteration import ValueIteration

# The exponent that the worst outcome may have. Its square must not overflow float32.
_LARGEST_EXPONENT = 20


def entropic_value_iteration(
    mdp: FiniteProblem,
    *,
    aversion: ArrayLike,
    horizon: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Risk-sensitive values, `U = max_a -log E[exp(-aversion (r + gamma U'))] / aversion`.

    A gamble is worth about its mean less `aversion / 2` times its variance. `r` is the reward of
    each outcome, so a model that pays by `[s, a]` has risk only in where it goes. The values are
    differentiable in the model and in `aversion`. At `gamma=1` they are the certainty equivalent
    of the total reward; with no horizon, `error_bound` is then infinite.

    Args:
        aversion: In units of one over reward. 0 gives expected values, and below 0 seeks risk.
        horizon: The number of steps; by default the problem's own, or unlimited.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> # Take 1 for sure, or toss a coin for 0 or 3.
        >>> bet = adm.SparseMDP([[[0, 0], [0, 0]]], [[[0.5, 0.5]] * 2], [[[1, 1], [0, 3]]], 0.9)
        >>> [int(adm.mdps.entropic_value_iteration(bet, aversion=a).policy[0]) for a in (0.1, 1)]
        [1, 0]
    """
    backup = EntropicBackup(as_real("aversion", aversion))
    return run(mdp, unless_horizon(ValueIteration(), mdp, horizon), backup, **checked(options))


class EntropicBackup(Backup):
    """`Q` is the certainty equivalent of the reward and the discounted next value."""

    aversion: Scalar
    maps_rows: ClassVar[bool] = True

    def lookahead(self, U: Values) -> Table:
        model, function = self.model, jax.tree_util.Partial(_certainty_equivalent, self.aversion)
        Q = model.operator.map_rows(function, model.gamma * U)
        return jnp.where(model.available & ~model.terminal[:, None], Q, model.R)

    def on(self, status: Status, model: Model) -> tuple[Self, Status]:
        status = status.unless_decided(~jnp.isfinite(self.aversion), Code.BAD_OPTION)
        backup, status = super().on(status, model)
        zero, used = jnp.zeros_like(model.start), model.available & ~model.terminal[:, None]
        spread = jax.tree_util.Partial(_reward_spread, stop_gradients(self.aversion))
        R, spreads = backup.lookahead(zero), model.operator.map_rows(spread, zero)
        sizes, spreads = stop_gradients((jnp.where(used, abs(R), 0), jnp.where(used, spreads, 0)))
        # An entry errs by so many roundoffs of its row's spread, which is at most that of its
        # rewards and twice the largest value: two sums, and some for each elementary function.
        count = 3 * (2 * model.rounding.terms + 16)
        rounding = Rounding(
            model.rounding.miss, 2 * count, count, sizes.max(), spreads.max(), spreads
        )
        return backup.changed(lambda model: model.changed(R=R, rounding=rounding)), status


def _certainty_equivalent(aversion: Scalar, probs: Array, rewards: Array, later: Array) -> Array:
    """`-log E[exp(-aversion x)] / aversion` of each row, for any aversion, 0 included."""
    x, weight = rewards + later, row_sum(lambda p: p, probs)
    probs = probs / jnp.where(weight > 0, weight, 1)[..., None]

    shift = _estimate(*stop_gradients((aversion, probs, x)))
    gaps = x - shift[..., None]
    z = jnp.minimum(-aversion * gaps, 3 * _LARGEST_EXPONENT)

    # While E[exp(z)] is near 1, its distance from 1 holds the digits, and no aversion divides.
    scaled = row_sum(lambda p, gap, z: p * gap * _ratio(jnp.expm1, z, 1 / 2, 1 / 6), probs, gaps, z)
    is_near = aversion * scaled < 1 / 2
    near = scaled * _ratio(jnp.log1p, jnp.where(is_near, -aversion * scaled, 0), -1 / 2, 1 / 3)
    total = jnp.where(is_near, 1, row_sum(lambda p, z: p * jnp.exp(z), probs, z))
    return shift + jnp.where(is_near, near, -jnp.log(total) / jnp.where(is_near, 1, aversion))


def _estimate(aversion: Scalar, probs: Array, x: Array) -> Array:
    """Any shift gives the same answer, but one near it keeps most digits and cannot overflow.

    It is the mean, or else the outcome that dominates the sum, moved by the log of its chance.
    """
    sign = jnp.where(aversion < 0, -1, 1)
    margins = jnp.clip(-jnp.log(probs), jnp.finfo(x.dtype).tiny, _LARGEST_EXPONENT) / abs(aversion)
    dominant = jnp.where(probs > 0, sign * x + margins, jnp.inf).min(-1)
    return sign * jnp.minimum(sign * row_sum(jnp.multiply, probs, x), dominant)


def _ratio(function: Callable[[Array], Array], x: Array, linear: float, square: float) -> Array:
    """`function(x) / x`. Near 0 its series stands in, which keeps the derivative's digits too."""
    is_small = abs(x) < unit_roundoff(x.dtype) ** (1 / 3)
    small, large = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 + small * (linear + square * small), function(large) / large)


def _reward_spread(aversion: Scalar, probs: Array, rewards: Array, later: Array) -> Array:
    """The part of a row's range that can round its answer. The far good outcomes weigh nothing."""
    possible = probs > 0
    highest = rewards.max(-1, where=possible, initial=-jnp.inf)
    spread = highest - rewards.min(-1, where=possible, initial=jnp.inf)
    reach = (3 - jnp.log(probs.min(-1, where=possible, initial=1))) / abs(aversion)
    return jnp.clip(spread, 0, reach)
