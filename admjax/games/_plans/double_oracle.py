"""An equilibrium of a `POMG` over a horizon, without listing its plans."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from ..._numerics.arrays import to_device
from ..._numerics.random.sampling import padded_width
from ...models import POMG, SimpleGame
from .._common.solution import Solution
from .._common.tables import losses
from .._path_following.lemke_howson import exact_path_end
from .._path_following.nash_equilibrium import nash_equilibrium
from . import plan_sets as sets
from .dynamic_programming import equilibrium_tolerance, plan_values
from .host_game import HostGame, TooLarge, host_budget, plan_horizon
from .plan_response import best_plan, unroll_plans
from .plan_sets import Layer, Plans

# Up to this size, pivoting in whole numbers is quicker than compiling.
_MOST_EXACT = 2 * 24**2


def plan_equilibrium(
    game: POMG,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_iterations: int | None = None,
    max_seconds: float | None = None,
    throw: bool = True,
) -> Solution:
    """A Nash equilibrium over conditional plans, by the double oracle method. It runs on the host.

    It solves the game among a few plans, adds each player's best response out of all its plans, and
    repeats until none gains. So `regret` is against every plan. A player who must randomise gets a
    `Controller`, and any other a `ConditionalPlan`.

    Args:
        game: The model.
        horizon: The number of steps; by default the model's own.
        tol: The regret to reach. By default 1e-8 (in float32, 1e-5) of what each player has at
            stake in play, plus the rounding of the rewards that it meets there.
        max_iterations: A cap on the rounds of best responses.
        max_seconds: A cap on running time. With it, falling short is no error: read `.converged`.
        throw: Whether to raise a `RuntimeError` if the least regret found is above `tol`.

    Example:
        >>> import admjax as adm
        >>> found = adm.games.plan_equilibrium(adm.problems.multicaregiver(), horizon=2)
        >>> [round(value, 2) for value in found.value.tolist()], round(float(found.regret), 6)
        ([-7.5, -5.0], 0.0)
    """
    horizon = plan_horizon(game, horizon)
    budget = host_budget(tol, max_iterations, max_seconds)
    deadline = time.monotonic() + budget.max_seconds
    tables, dtype = HostGame(game), game.gamma.dtype
    pools = [
        [Layer(np.zeros(1, int), np.zeros((1, o), int))] * horizon for o in game.n_observations
    ]
    best = latest = _round(tables, pools, budget.tol)
    rounds = 1
    while not best.converged and latest.grown:
        if rounds >= budget.max_iterations or time.monotonic() >= deadline:
            break
        try:
            latest, rounds = _round(tables, latest.grown, budget.tol), rounds + 1
        except TooLarge:
            if throw and max_seconds is None:
                raise
            break
        best = min(best, latest, key=lambda each: (not each.converged, each.regret))

    regret, converged, value, pools, weights, _ = best
    if throw and max_seconds is None and not converged:
        raise RuntimeError(
            f"The least regret found is {regret:.3g}, above the tolerance. Loosen tol=, or pass "
            "max_seconds= for the answer so far."
        )
    policy = tuple(map(sets.as_agent, pools, weights, game.n_actions))
    numbers = to_device(value, dtype), to_device(regret, dtype), to_device(rounds, np.int32)
    return Solution(policy, *numbers, to_device(converged, bool))


class _Round(NamedTuple):
    """An equilibrium among each player's pool of plans, and the pools with any better responses."""

    regret: float
    converged: bool
    value: Float[np.ndarray, " player"]
    pools: list[Plans]
    weights: list[Float[np.ndarray, " plan"]]
    grown: list[Plans] | None


def _round(tables: HostGame, pools: list[Plans], tol: float | None) -> _Round:
    payoffs = sets.payoffs(tables, pools)
    R = np.broadcast_to(payoffs, (len(pools), *payoffs.shape[1:]))
    ties = np.array([tables.tie(own, player) for player, own in enumerate(R)])
    weights = _equilibrium(R, ties if tol is None else tol / 2)
    allowed = equilibrium_tolerance(tables, pools, R, weights) if tol is None else tol
    value = plan_values(R, weights)[0]
    policies = list(map(unroll_plans, pools, weights, tables.n_actions))
    plans, best = zip(*(best_plan(tables, policies, i) for i in range(len(pools))), strict=True)
    gains = np.array(best) - value
    grown = [
        sets.joined(pool, plan) if wanted else pool
        for pool, plan, wanted in zip(pools, plans, gains > allowed / 2, strict=True)
    ]
    stuck = tuple(len(pool[0].actions) for pool in grown) == R.shape[1:]
    converged = bool((gains <= allowed).all())
    return _Round(max(gains.max(), 0), converged, value, pools, weights, None if stuck else grown)


def _equilibrium(R: Float[np.ndarray, "player ..."], ties: Any) -> list[Float[np.ndarray, " plan"]]:
    """A pure equilibrium if there is one, which keeps the policies simple, or else a mixed one."""
    if (stable := (losses(R) <= ties).all(0)).any():
        joint = np.unravel_index(stable.argmax(), stable.shape)
        return [1.0 * (np.arange(n) == plan) for n, plan in zip(stable.shape, joint, strict=True)]
    if len(R) == 2 and R.size <= _MOST_EXACT:
        return [np.array(own, float) for own in exact_path_end(R)]
    # Repeating plans up to a power of two lets most rounds reuse a compiled solver.
    copies = [np.arange(max(4, padded_width(count))) % count for count in stable.shape]
    with jax.enable_x64(True):
        found = nash_equilibrium(SimpleGame(R[:, *np.ix_(*copies)]), throw=False)
        mixed = map(np.bincount, copies, jax.device_get(found.policy))
    return [own.clip(0) / own.clip(0).sum() for own in mixed]
