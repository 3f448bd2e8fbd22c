"""The exact values and regret of a joint policy. Every solver's answer is measured here."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from ..._numerics.arrays import dot, stop_gradients, to_device
from ..._numerics.linear import solve_dominant
from ..._numerics.summation import accurate_dot
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core import TimedPolicy
from ...core._errors import is_distribution, raise_if
from ...core._iteration import Budget
from ...mdps._solve import dense_backup, fixed_point
from .solution import TabularSolution
from .tables import (
    Payoffs,
    Profile,
    Tables,
    action_values,
    against,
    averaged,
    losses,
    stage_values,
    tie_tolerance,
)

# A Markov game's stage payoffs come out of a linear solve, and carry more rounding.
_MARKOV_ROUNDING = 4
# A state's tolerance is at most this many times that of the states where play goes from it.
_LEEWAY = 16


class StageRegret(NamedTuple):
    """How a profile fares in one stage game.

    Attributes:
        advantages: What each action gains over its player's own mixture.
        regret: The largest of them.
        tolerance: The regret that counts as none.
    """

    advantages: Profile
    regret: Float[Array, " player"]
    tolerance: Float[Array, " player"]


class Exploitability(NamedTuple):
    """How a profile fares in the whole game.

    Attributes:
        regret: Each player's exploitability.
        tolerance: The exploitability that counts as none.
        stable: Whether no state has a gain that is large on its own scale.
    """

    U: Float[Array, "s player"]
    Q: Profile
    regret: Float[Array, " player"]
    tolerance: Float[Array, " player"]
    stable: Bool[Array, ""] | bool = True


def checked_solution(
    tables: Tables,
    profile: Profile,
    tol: ArrayLike | None,
    *,
    horizon: int | None = None,
    throw: bool,
    remedy: str | None = None,
    iterations: ArrayLike = 0,
) -> TabularSolution:
    """Measure a profile. With a `remedy` to suggest, a regret above `tol` is an error."""
    solution, valid = profile_solution(tables, profile, tol, horizon)
    if throw:
        failed = ~valid if remedy is None else ~solution.converged
        raise_if(failed, functools.partial(_describe, remedy), valid, solution.regret)
    return dataclasses.replace(solution, iterations=to_device(iterations, jnp.int32))


@functools.partial(jit, static_argnums=3)
def profile_solution(
    tables: Tables, profile: Profile, tol: ArrayLike | None, horizon: int | None = None
) -> tuple[TabularSolution, Bool[Array, ""]]:
    """The solution that a profile makes, and whether it and the game are valid."""
    measure = functools.partial(_profile_solution, horizon=horizon)
    return (as_one_kernel if tables.T is None else operator.call)(measure, tables, profile, tol)


def _profile_solution(
    tables: Tables, profile: Profile, tol: ArrayLike | None, horizon: int | None
) -> tuple[TabularSolution, Bool[Array, ""]]:
    valid = tables.is_valid() & jnp.stack([is_distribution(own).all() for own in profile]).all()
    profile = tuple(own / stop_gradients(own.sum(-1, keepdims=True)) for own in profile)
    if horizon is None:
        found, policy = exploitability(tables, profile), profile
        valid &= tables.gamma < 1
    else:
        profile = tuple(jnp.broadcast_to(own, (horizon, *own.shape[-2:])) for own in profile)
        found, policy = _exploitability_over(tables, profile), tuple(map(TimedPolicy, profile))
    if tol is None:
        converged = valid & found.stable & (found.regret <= found.tolerance).all()
    else:
        converged = valid & (found.regret <= tol).all()
    if tables.start is None:
        policy, U, Q = jax.tree.map(lambda table: table[0], (policy, found.U, found.Q))
        value = U
    else:
        value, U, Q = accurate_dot(found.U.T, tables.start[None]), found.U.T, found.Q
    regret = found.regret.max()
    return TabularSolution(policy, value, regret, jnp.int32(0), converged, U, Q, None), valid


def stage_regret(payoffs: Payoffs, profile: Profile, rounding: int = 1) -> StageRegret:
    """The regret in one stage game.

    The tolerance follows the payoffs that are met in play, so that neither an offset nor a huge
    penalty that nobody pays can hide a real gain.
    """
    share = 1e-9 if payoffs.dtype == jnp.float64 else 1e-5
    advantages, regret, tolerance = [], [], []
    for player, (own, lost) in enumerate(zip(profile, losses(payoffs), strict=True)):
        by_action = against(lost, profile, player)
        gaps = by_action - by_action.min()
        regret.append((own * gaps).sum())
        advantages.append(regret[-1] - gaps)
        size = against(abs(payoffs[player]), profile, None)
        # The least loss may be a huge penalty too, if all other actions tie.
        least = jnp.where(lost > 0, lost, lost.max()).min()
        least = jnp.minimum(least, _LEEWAY * size)
        tolerance.append(share * ((own * by_action).sum() + least) + rounding * tie_tolerance(size))
    return StageRegret(tuple(advantages), jnp.stack(regret), stop_gradients(jnp.stack(tolerance)))


def stage_regrets(tables: Tables, profile: Profile, U: Float[Array, "s player"]) -> StageRegret:
    """`stage_regret` at every state, if the next state is worth `U`."""
    rounding = 1 if tables.T is None else _MARKOV_ROUNDING
    return jax.vmap(functools.partial(stage_regret, rounding=rounding))(tables.stages(U), profile)


def relative_regret(tables: Tables, profile: Profile, tol: ArrayLike | None) -> Float[Array, ""]:
    """The largest gain in any state, as a multiple of what the tolerance allows there."""
    (_, regret, tolerance), own = _centred_regrets(tables, profile, values(tables, profile))
    allowed = jnp.minimum(own, tolerance.max(0)[None]) if tol is None else tol * (1 - tables.gamma)
    return jnp.where(regret == 0, 0, regret / allowed).max()


def centred(tables: Tables) -> Tables:
    """An anchored game with the same responses, without the offsets that would cost accuracy."""
    if tables.T is None:
        return Tables(-losses(tables.R[0])[None])
    tables = tables.anchored(values(stop_gradients(tables), tables.uniform()))
    rewards = stop_gradients(tables.R).reshape(*tables.R.shape[:2], -1)
    median = tables.level(jnp.median(rewards, -1))[0]
    least = abs(rewards).min((0, 2), where=rewards != 0, initial=jnp.inf)
    # Where most actions are forbidden the median is a penalty, and would swamp the rest.
    return tables.less(jnp.where(abs(median) > 1e3 * least, 0, median))


def values(tables: Tables, profile: Profile) -> Float[Array, "s player"]:
    """What each player earns from each state."""
    earned = stage_values(tables.R, profile)
    if tables.T is None:
        return earned
    return _discounted(averaged(tables.T, profile, None), earned, tables.gamma)


def exploitability(tables: Tables, profile: Profile) -> Exploitability:
    """Values, best responses and exploitability."""
    U = values(tables, profile)
    Q = jax.vmap(action_values)(tables.stages(U), profile)
    (advantages, regret, tolerance), allowed = _centred_regrets(tables, profile, U)
    if tables.T is None:
        return Exploitability(U, Q, regret[0], tolerance[0])
    best, gains = [], []
    for player, (own, advantage) in enumerate(zip(Q, advantages, strict=True)):
        moves = averaged(tables.T, profile, player)
        gain = _optimal_values(moves, advantage, tables.gamma)
        best.append(own + tables.gamma * dot(moves, gain))
        gains.append(jnp.maximum(gain.max(), 0))
    tolerance, stable = tolerance.max(0) / (1 - tables.gamma), (regret <= 4 * allowed).all()
    return Exploitability(U, tuple(best), jnp.stack(gains), tolerance, stable)


def response_values(tables: Tables, profile: Profile) -> tuple[Profile, Profile]:
    """What each action earns if its player does its best afterwards, and the size of the terms.

    A player's own policy has no part in them, so they stay accurate if it pays huge penalties.
    """
    Q, sizes = (jax.vmap(action_values)(R, profile) for R in (tables.R, abs(tables.R)))
    if tables.T is None:
        return Q, sizes
    Q, sizes = list(Q), list(sizes)
    for player in range(len(profile)):
        moves = averaged(tables.T, profile, player)
        best = _optimal_values(moves, Q[player], tables.gamma)
        Q[player] += tables.gamma * dot(moves, best)
        sizes[player] += _MARKOV_ROUNDING * tables.gamma * dot(moves, abs(best))
    return tuple(Q), tuple(sizes)


def state_tolerance(own: Float[Array, "s player"], later: Float[Array, "s player"]) -> Array:
    """What each state allows, from its own tolerance and the mean of those that follow it."""
    return _LEEWAY * jnp.maximum(own, later)


def expected_next(tables: Tables, profile: Profile, U: Float[Array, "s player"]) -> Array:
    """The mean of `U` one step later."""
    return dot(averaged(tables.T, profile, None), U)


def _centred_regrets(
    tables: Tables, profile: Profile, U: Float[Array, "s player"]
) -> tuple[StageRegret, Float[Array, "s player"]]:
    """`stage_regrets` under the profile's values less their level, and what each state allows."""
    if tables.T is None:
        found = stage_regrets(tables, profile, U)
        return found, found.tolerance
    tables = tables.less(stop_gradients((1 - tables.gamma) * tables.anchored(U).level(U)[0]))
    found = stage_regrets(tables, profile, values(tables, profile))
    moves, gamma = stop_gradients((averaged(tables.T, profile, None), tables.gamma))
    later = (1 - gamma) * _discounted(moves, found.tolerance, gamma)
    return found, state_tolerance(found.tolerance, later)


def _exploitability_over(tables: Tables, profiles: Profile) -> Exploitability:
    def back(carry: tuple[Exploitability, Array], profile: Profile) -> tuple[Any, None]:
        later, allowed = carry
        best = jnp.stack([own.max(-1) for own in later.Q], -1)
        Q = jax.vmap(action_values)(tables.stages(best), profile)
        U = stage_values(tables.stages(later.U), profile)
        regret = (jnp.stack([own.max(-1) for own in Q], -1) - U).max(0).clip(0)
        now = stage_regrets(tables, profile, later.U)
        allowed = now.tolerance + tables.gamma * expected_next(tables, profile, allowed)
        stable = later.stable & (now.regret <= _LEEWAY * allowed).all()
        tolerance = now.tolerance.max(0) + tables.gamma * later.tolerance
        return (Exploitability(U, Q, regret, tolerance, stable), stop_gradients(allowed)), None

    U = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    Q = tuple(map(jnp.zeros_like, tables.uniform()))
    last = Exploitability(U, Q, U[0], U[0], jnp.bool_(True))
    return lax.scan(back, (last, U), profiles, reverse=True)[0][0]


def _discounted(moves: Float[Array, "s s"], rewards: Array, gamma: Any) -> Array:
    return solve_dominant(jnp.eye(len(moves), dtype=moves.dtype) - gamma * moves, rewards)


def _optimal_values(
    moves: Float[Array, "s a s"], advantage: Float[Array, "s a"], gamma: Any
) -> Float[Array, " s"]:
    """The optimal values of a player's MDP. If it pays advantages, what a best response gains.

    Gains then come without cancellation, however small they are.
    """
    states, zero = jnp.arange(len(moves)), jnp.zeros_like(advantage[:, 0])
    _, actions, _ = fixed_point(dense_backup(moves, advantage, gamma), zero, Budget())
    # Solving once more for these actions gives the values their derivative.
    return _discounted(moves[states, actions], advantage[states, actions], gamma)


def _describe(remedy: str | None, valid: Any, regret: Any) -> str:
    if not valid:
        return (
            "The game or a policy is not valid: rewards must be finite, probabilities must be "
            "distributions, and gamma must be in [0, 1], and below 1 without a horizon."
        )
    return (
        f"No equilibrium was reached: the best policy found has a regret of {regret:.3g}. "
        f"{remedy} With throw=False it is returned as it is."
    )
