"""Matching an expert's feature counts with optimal policies (book, section 18.4)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._numerics.arrays import is_traced, to_device
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, TimedPolicy
from ..core._errors import as_count, as_real
from ..core._interfaces import start_distribution
from ..mdps import backward_induction, lookahead, modified_policy_iteration, occupancy
from ..mdps._solve import horizon_of
from ..models._checks import Table
from ..models._mdp import state_flags
from ..rl._analysis import Logs
from ._demonstrations import Demonstrations, occupancy_of, require_visible
from ._inverse import Counts, as_features, paying, read_expert, stored, within_reach
from ._result import History, Imitation

# The discounted share of an episode that cut demonstrations may lack.
_MOST_MISSING = 0.05
# By default, features are scaled up until their counts are within this factor of the largest.
_WIDEST_RATIO = 16


def maximum_margin_irl(
    mdp: FiniteProblem,
    demonstrations: Logs | Counts,
    *,
    features: Table,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_iterations: int = 200,
    throw: bool = True,
) -> Imitation:
    """Match the expert's feature counts with a mixture of optimal policies (book, section 18.4).

    Each round finds the unit weights that best separate the expert's counts from those of all
    earlier policies, starting from the uniform one, and adds the policy that is optimal for them.
    `.policy` has the occupancy of the best mixture. Under any reward with weights of length 1, its
    value is within the last `history.margin` of the demonstrations'. `.reward` is the last weights,
    which need not resemble the expert's. The rounds run on the host.

    Args:
        mdp: A finite problem. Its start distribution should be that of the demonstrations.
        demonstrations: As in `behavioral_cloning`, or the expert's `occupancy[s, a]`.
        features: By `[s, a, f]` or `[s, f]`.
        horizon: The steps to count on both sides; by default the problem's own, or all.
        tol: Stop once no policy can narrow the margin by more than this. By default it is 1e-4 of
            the length of the expert's counts, and small features are first scaled up to near the
            largest, so that each is matched on its own scale.
        max_iterations: A cap on the rounds.
        throw: Whether reaching the cap raises a `RuntimeError`. If not, `converged` tells.

    Example:
        >>> import admjax as adm
        >>> arms = adm.DiscreteMDP([[[1], [1]]], [[0, 0]], 0.5, horizon=1)
        >>> pulls = [[0]] * 4, [[1], [1], [1], [0]]
        >>> fit = adm.imitation.maximum_margin_irl(arms, pulls, features=[[[0], [1]]])
        >>> round(float(fit.policy.table[0, 0, 1]), 2)
        0.75
    """
    require_visible(mdp)
    if is_traced(mdp, demonstrations, features):
        raise TypeError("maximum_margin_irl runs on the host, so it cannot be traced.")
    horizon, table = horizon_of(mdp, horizon), as_features(mdp, features)
    expert, mdp = read_expert(mdp, demonstrations), stored(mdp)
    if isinstance(expert, Demonstrations):
        _require_whole(expert, float(mdp.gamma), horizon)
        expert = occupancy_of(mdp, expert, horizon)
    mask = np.asarray(state_flags(mdp)[1])
    uniform = to_device(mask / mask.sum(1, keepdims=True), table.dtype)
    visits = [np.asarray(_visits(mdp, uniform, horizon))]
    met = np.asarray(within_reach(mdp, expert))
    flat, expert = np.asarray(table, float), np.asarray(expert, float)
    sizes = np.tensordot(expert + visits[0].sum(0, float), abs(flat))
    units = np.ones(len(sizes))
    if tol is None and sizes.any():
        # Beside a much larger feature, a small one would count as matched from the start.
        units = np.where(sizes > 0, np.minimum(_WIDEST_RATIO * sizes / sizes.max(), 1), 1)
    flat = flat / units
    target = np.tensordot(expert, flat)
    scale = float(np.linalg.norm(target) or sizes.max() or 1)
    tol = 1e-4 * scale if tol is None else float(as_real("tol", tol, above=0))

    def shortfall(visits: np.ndarray) -> np.ndarray:
        return target - np.tensordot(visits.sum(0, float), flat)

    gaps, margins, weights = [shortfall(visits[0])], [], np.zeros(len(target))
    shares, converged = np.ones(1), True
    for _ in range(as_count("max_iterations", max_iterations)):
        # The best weights point at the expert from the nearest mixture.
        shares = _nearest_mixture(np.array(gaps) / scale)
        nearest = shares @ np.array(gaps)
        margins.append(np.linalg.norm(nearest * units))
        if (distance := np.linalg.norm(nearest)) <= tol:
            break
        weights = nearest / distance
        R = to_device(met * (flat @ weights), table.dtype)
        visits.append(np.asarray(_visits(mdp, _best_policy(mdp, R, horizon), horizon)))
        gaps.append(shortfall(visits[-1]))
        if distance - weights @ gaps[-1] <= tol:
            break
    else:
        converged = False
        if throw:
            raise RuntimeError(
                f"The margin is still {margins[-1]:.3g} after {len(margins)} rounds. Raise "
                "max_iterations or tol, or pass throw=False and read .converged."
            )

    policy = to_device(_as_policy(shares, visits, mask), table.dtype)
    weights /= np.linalg.norm(weights / units) or 1.0
    found = margins, weights / units, flat @ weights
    margin, reward, R = (to_device(x, table.dtype) for x in found)
    policy = policy[0] if horizon is None else TimedPolicy(policy)
    history = History(margin=margin)
    return Imitation(policy, history, reward, R, converged=to_device(converged, bool))


def _nearest_mixture(gaps: Float[np.ndarray, "policy feature"]) -> Float[np.ndarray, " policy"]:
    """The shares whose mean gap is shortest, by non-negative least squares."""
    # Loading SciPy's optimisers takes a while.
    from scipy.optimize import nnls

    system = np.vstack([gaps.T, np.ones(len(gaps))])
    shares = nnls(system, np.eye(len(system))[-1])[0]
    return shares / shares.sum()


def _as_policy(shares: Any, visits: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """The probabilities by `[t, s, a]` whose occupancy is this mixture of `visits`."""
    mixed = sum(share * each for share, each in zip(shares, visits, strict=False)).clip(0)  # pyright: ignore
    mixed = np.where(mixed.any(-1, keepdims=True), mixed, mask[None])
    return mixed / mixed.sum(-1, keepdims=True)


def _best_policy(mdp: Any, R: Counts, horizon: int | None) -> Array:
    """Its probabilities by `[s, a]` or, with a horizon, `[t, s, a]`."""
    if horizon is None:
        actions = modified_policy_iteration(paying(mdp, R)).policy
    else:
        actions = backward_induction(paying(mdp, R), horizon=horizon).policy.table  # pyright: ignore[reportAttributeAccessIssue]
    return jax.nn.one_hot(actions, mdp.n_actions, dtype=R.dtype)


def _visits(mdp: Any, policy: Array, horizon: int | None) -> Float[Array, "t s a"]:
    """The discounted occupancy of each step or, with no horizon, of all as one."""
    if horizon is None:
        return occupancy(mdp, policy)[None]
    return _visits_by_step(mdp, jnp.broadcast_to(policy, (horizon, *policy.shape[-2:])))


@filter_jit
def _visits_by_step(mdp: Any, policy: Float[Array, "t s a"]) -> Float[Array, "t s a"]:
    # Carrying a distribution forward is the transpose of looking ahead.
    _, forward = jax.vjp(lambda U: lookahead(mdp, U), jnp.zeros_like(mdp.start))

    def step(shares: Array, probs: Counts) -> tuple[Array, Counts]:
        taken = jnp.where(mdp.terminal, 0, shares)[:, None] * probs
        return forward(taken)[0], taken

    return lax.scan(step, start_distribution(mdp), policy)[1]


def _require_whole(steps: Demonstrations, gamma: float, horizon: int | None) -> None:
    """Refuse demonstrations whose counts would fall well short of a policy's."""
    length = np.asarray(steps.time) + 1
    cut = np.asarray(steps.last) * (1 - np.asarray(steps.ended))
    if horizon is None:
        lacking = gamma**length
    else:
        to_go = np.append(np.cumsum(gamma ** np.arange(horizon)[::-1])[::-1], 0)
        lacking = to_go[length.clip(max=horizon)] / to_go[0]
    if (missing := (cut * lacking).sum() / float(steps.episodes)) > _MOST_MISSING:
        raise ValueError(
            f"The demonstrations were cut with {missing:.0%} of their discounted steps to go. Pass "
            f"horizon={length[cut > 0].min()} to count no further, or record longer ones."
        )
