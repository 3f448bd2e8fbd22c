"""Backward induction over every count of wins and losses (book, section 15.5).

The counts form a vector, wins then losses. Those with the same total are a layer. The
combinatorial number system ranks them by all entries but the last, so that each layer is a prefix
of the next, and one table of successors serves them all.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.arrays import float_dtype, is_traced
from .._numerics.xla.programs import filter_jit, jit
from ..core import FiniteProblem, Spec
from ..core._errors import as_count, is_distribution, raise_if
from ..core._interfaces import Available, require_problem
from ..core._pytrees import summary
from ..models._mdp import outcome_tables, state_flags
from . import _beta
from ._belief import Belief
from ._strategies import Arms, Scored, Strategy, mask_of

_MOST_BELIEFS = 10**8
# The work on each belief grows with the square of the number of arms.
_MOST_ARMS = 32
_CHUNK = 1024


class Evaluation(eqx.Module):
    """The exact expectations of a strategy, without discount.

    Attributes:
        value: The number of wins.
        Q: The same if each arm is pulled first.
        regret: How many more wins always pulling the best arm would bring.
    """

    value: Float[Array, ""]
    Q: Arms
    regret: Float[Array, ""]

    __repr__ = summary


class BayesOptimal(Scored):
    """The most wins in `horizon` pulls, on average over the uniform prior. After them, greedy.

    Its scores are `Q(a) = mean_a (1 + U(win)) + (1 - mean_a) U(loss)`, where `U` is the best `Q`
    with one pull fewer to go. The plan counts on every arm, so a mask that hides some is an error,
    unless it leaves no choice.

    Example:
        >>> import admjax as adm
        >>> best = adm.bandits.BayesOptimal(2, horizon=2)
        >>> round(12 * float(adm.bandits.policy_evaluation(2, best, horizon=2).value))
        13
    """

    arms: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    # Rows run to the widest layer's length.
    _U: Float[Array, "pulls rank"]

    def __init__(self, arms: int, *, horizon: int) -> None:
        self.arms, self.horizon = as_count("arms", arms), as_count("horizon", horizon)
        _refuse_huge(self.arms, self.horizon)
        self._U = _best_values(self.arms, self.horizon)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Belief:
        return self._checked(super().init(key, spec))

    def scores(self, belief: Belief) -> Arms:
        counts = jnp.append(self._checked(belief).wins, belief.losses)
        done, reached = counts.sum(), counts[None] + np.eye(len(counts), dtype=np.int32)
        later = self._U[done + 1, _rank(reached, self.horizon)]
        return _backup(belief.mean, jnp.where(done + 1 < self.horizon, later, 0))

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        # A mask on two arms leaves both, or no choice.
        if available is not None and self.arms > 2:
            offered = mask_of(belief, available).sum()
            raise_if(
                (offered > 1) & (offered < self.arms),
                lambda offered: (
                    f"BayesOptimal planned for {self.arms} arms, but only {offered} are available, "
                    "so its plan would not be optimal. Leave the others out of the bandit."
                ),
                offered,
            )
        return super().probabilities(belief, available)

    def _checked(self, belief: Belief) -> Belief:
        if len(belief.wins) != self.arms:
            raise ValueError(f"BayesOptimal planned for {self.arms} arms, not {len(belief.wins)}.")
        return belief


def policy_evaluation(
    bandit: FiniteProblem | Belief | int, strategy: Strategy, *, horizon: int
) -> Evaluation:
    """A strategy's exact wins and regret in `horizon` pulls (book, section 15.5).

    It visits `C(horizon + 2 arms, 2 arms)` beliefs, at most 1e8, of up to 32 arms. It works under
    `jit` and `vmap`, and is differentiable in the bandit and the strategy.

    Args:
        bandit: A problem with one state and rewards in [0, 1]. Or, to average over the arms'
            chances, a `Belief` to start from, or a number of arms for the uniform prior.
        strategy: Any `Strategy`.
        horizon: The number of pulls.

    Example:
        >>> import admjax as adm
        >>> exact = adm.bandits.policy_evaluation(2, adm.bandits.Greedy(), horizon=10)
        >>> round(float(exact.regret), 3)
        0.661
    """
    if not isinstance(strategy, Strategy):
        hint = " Call it to make one." if isinstance(strategy, type) else ""
        raise TypeError(f"Expected a bandits.Strategy, not {strategy!r}.{hint}")
    horizon, problem = as_count("horizon", horizon), None
    if isinstance(bandit, eqx.Module) and not isinstance(bandit, Belief):
        require_problem(bandit, FiniteProblem)
        if bandit.n_states != 1:
            raise ValueError(f"A bandit has one state, but this problem has {bandit.n_states}.")
        problem, bandit = bandit, bandit.n_actions
    elif not isinstance(bandit, Belief) and np.ndim(bandit):
        raise TypeError("For arms with these chances, pass problems.bernoulli_bandit(theta).")
    arms = len(bandit.wins) if isinstance(bandit, Belief) else as_count("arms", bandit)
    _refuse_huge(arms, horizon)
    belief = bandit if isinstance(bandit, Belief) else Belief([0] * arms, [0] * arms)
    fresh = not is_traced(belief) and not np.any([belief.wins, belief.losses])
    result, fits = _evaluate(problem, belief, strategy, horizon, horizon if fresh else None)
    raise_if(~fits, lambda: "A bandit must have valid probabilities, and rewards in [0, 1].")
    raise_if(
        jnp.isnan(result.value),
        lambda: (
            f"The probabilities of {type(strategy).__name__} are not always a distribution "
            "over the available arms."
        ),
    )
    return result


@filter_jit
def _evaluate(
    problem: FiniteProblem | None,
    start: Belief,
    strategy: Strategy,
    horizon: int,
    most_pulls: int | None,
) -> tuple[Evaluation, Array]:
    theta, fits, mask = None, jnp.bool_(True), mask_of(start, None)
    if problem is None:
        best = _beta.maximum(*start._reals, mask, most_pulls)[1]
    else:
        probs, _, rewards = (rows[0] for rows in outcome_tables(problem, jnp.zeros(1, jnp.int32)))
        fits = is_distribution(probs).all() & ((probs == 0) | (rewards.clip(0, 1) == rewards)).all()
        theta, mask = (probs * rewards).sum(1), state_flags(problem)[1][0]
        best = jnp.where(mask, theta, 0).max()

    def combine(belief: Belief, Q: Arms) -> Float[Array, ""]:
        probs = strategy._probabilities_within(belief, mask, most_pulls)
        return jnp.where(is_distribution(jnp.where(mask, probs, 0)), (probs * Q).sum(), jnp.nan)

    value, Q, _ = _induction(start, horizon, combine, theta, keep=False)
    return Evaluation(value, jnp.where(mask, Q, -jnp.inf), horizon * best - value), fits


@jit(static_argnums=(0, 1))
def _best_values(arms: int, horizon: int) -> Float[Array, "pulls rank"]:
    start = Belief([0] * arms, [0] * arms)
    return _induction(start, horizon, lambda _, Q: Q.max(), None, keep=True)[2]


def _induction(
    start: Belief,
    horizon: int,
    combine: Callable[[Belief, Arms], Array],
    theta: Arms | None,
    *,
    keep: bool,
) -> tuple[Float[Array, ""], Arms, Any]:
    """The value and `Q` at the start and, if it is to `keep` them, the values of every layer."""
    arms = len(start.wins)
    leading = _widest_layer(2 * arms - 1, horizon - 1)
    chunk = min(_CHUNK, len(leading))
    leading = np.pad(leading, [(0, -len(leading) % chunk), (0, 0)], "edge")
    leading = jnp.asarray(leading.reshape(-1, chunk, 2 * arms - 1))

    def back_up(leading: Array, done: Array, later: Array) -> tuple[Array, Arms]:
        counts = jnp.append(leading, done - leading.sum(dtype=jnp.int32))
        # A chunk may run past its layer's end. Nothing reads those values.
        counts = jnp.where(counts[-1] < 0, 0, counts)
        belief = Belief(start.wins + counts[:arms], start.losses + counts[arms:])
        reached = _rank(counts[None] + np.eye(2 * arms, dtype=np.int32), horizon)
        Q = _backup(belief.mean if theta is None else theta, later.at[reached].get(mode="clip"))
        return combine(belief, Q).astype(later.dtype), Q

    @jax.checkpoint
    def layer(later: Array, done: Array) -> tuple[Array, Array]:
        def values(rows: Array) -> Array:
            return lax.cond(
                rows[0].sum() <= done,
                lambda: jax.vmap(back_up, (0, None, None))(rows, done, later)[0],
                lambda: jnp.zeros(chunk, later.dtype),
            )

        U = lax.map(values, leading).ravel()
        # The start and its successors are the first of their layers.
        return U, U if keep else U[: 2 * arms]

    last = jnp.zeros(len(leading) * chunk, float_dtype())
    _, U = lax.scan(layer, last, jnp.arange(horizon, dtype=jnp.int32), reverse=True)
    first = _rank(np.eye(2 * arms, dtype=np.int32), horizon)
    later = U[1, first] if horizon > 1 else jnp.zeros(2 * arms, U.dtype)
    return U[0, 0], _backup(start.mean if theta is None else theta, later), U


def _backup(chances: Arms, later: Float[Array, " outcome"]) -> Arms:
    after_win, after_loss = later.reshape(2, -1)
    return chances * (1 + after_win) + (1 - chances) * after_loss


def _rank(counts: Any, horizon: int) -> Int[Array, " n"]:
    """The place of each row of counts within its layer."""
    rank = total = jnp.zeros(len(counts), jnp.int32)
    for axis in range(counts.shape[1] - 1):
        total = total + counts[:, axis]
        below = [min(math.comb(n + axis, axis + 1), _MOST_BELIEFS) for n in range(horizon + 1)]
        rank += jnp.array(below, jnp.int32).at[total].get(mode="clip")
    return rank


def _widest_layer(length: int, most: int) -> Int[np.ndarray, "rank length"]:
    """Every vector of `length` counts with a total of at most `most`, in order of rank."""
    rows = np.zeros((1, 0), np.int32)
    for _ in range(length):
        totals = rows.sum(1, dtype=np.int32)
        sizes = np.searchsorted(totals, np.arange(most + 1), "right")
        rows = np.concatenate(
            [np.column_stack([rows[:size], n - totals[:size]]) for n, size in enumerate(sizes)]
        )
    return rows


def _refuse_huge(arms: int, horizon: int) -> None:
    if arms > _MOST_ARMS:
        raise ValueError(f"{arms} arms are past the limit of {_MOST_ARMS}. Simulate with learn.")
    digits = math.lgamma(horizon + 2 * arms + 1) - math.lgamma(horizon + 1)
    digits = (digits - math.lgamma(2 * arms + 1)) / math.log(10)
    if digits > math.log10(_MOST_BELIEFS):
        raise ValueError(
            f"{horizon} pulls of {arms} arms reach about 1e{digits:.1f} beliefs, past the limit "
            f"of {_MOST_BELIEFS:.0e}. Simulate with learn."
        )
