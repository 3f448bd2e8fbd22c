"""Shapley's value iteration, for Markov games in which one's gain is the other's loss."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import dot, is_traced, stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models import MarkovGame
from .._common.arguments import budget_of, require_constant_sum, require_game, tables_of
from .._common.evaluation import (
    centred,
    checked_solution,
    expected_next,
    relative_regret,
    stage_regrets,
    state_tolerance,
    values,
)
from .._common.solution import STALLED, TabularSolution, search_status
from .._common.tables import Profile, Tables, stage_values
from .._path_following.interior_path import differentiable
from .._path_following.nash_equilibrium import stage_equilibrium

_MOST_STALLS = 100


def shapley_value_iteration(
    game: MarkovGame,
    *,
    tol: ArrayLike | None = None,
    max_iterations: int = 100_000,
    throw: bool = True,
) -> TabularSolution:
    """Value iteration for a constant-sum Markov game: `U(s) = minimax(R[s] + gamma T[s] U)`.

    The backup is a contraction (Shapley, 1953), and `.regret` bounds the error in each value. It
    works under `jit` and `vmap`, and the values are differentiable, in degenerate games too.

    Args:
        max_iterations: A cap on sweeps.
        tol, throw: As for `nash_equilibrium`.
    """
    require_game(game, MarkovGame, players=2)
    tables, budget = tables_of(game), budget_of(tol, max_iterations)
    require_constant_sum(game)
    profile, status = _sweep_until_stable(*stop_gradients((tables, budget)))
    moving, sweeps = differentiable(tables, profile, status), status.details["iterations"]
    remedy = "Raise tol or max_iterations."
    solution = checked_solution(
        tables, moving, budget.tol, throw=throw, remedy=remedy, iterations=sweeps
    )
    if not is_traced(tables):
        return solution
    # At a saddle point the policies' own derivatives, which may not exist, move no value.
    U, found = stop_gradients(solution.U), status.converged
    U = with_derivatives(tables, U, profile, found, expression=lambda game, _, x: values(game, x).T)
    return dataclasses.replace(solution, U=U, value=dot(U, game.start))


@jit
def _sweep_until_stable(tables: Tables, budget: Budget) -> tuple[Profile, Status]:
    game, tol = centred(tables), budget.tol

    def sweep(carry: tuple, status: Status, _count: Array) -> tuple[tuple, Status]:
        U, _, least, stalls = carry
        stages = game.stages(U)
        profile, _ = jax.vmap(functools.partial(as_one_kernel, stage_equilibrium))(stages)
        new = stage_values(stages, profile)
        # The spread of the changes, over 1 - gamma, bounds this profile's exploitability. It
        # shrinks with every sweep until rounding has its say.
        spreads = 2 * abs(new - U - game.level(new - U)).max(1)
        own = stage_regrets(game, profile, U).tolerance
        own = jnp.minimum(
            state_tolerance(own, expected_next(game, profile, own)), own.max(0)[None]
        ).min(1)
        allowed = own if tol is None else tol * (1 - tables.gamma)
        excess = jnp.where(spreads > 0, spreads / allowed, 0).max()
        progress = jnp.stack([spreads.max(), excess])
        stalls = jnp.where((progress < least).any(), 0, stalls + 1)
        status = status.unless_decided(excess <= 1 / 4, CONVERGED)
        status = status.unless_decided(stalls >= _MOST_STALLS, STALLED)
        return (new - game.level(new), profile, jnp.minimum(progress, least), stalls), status

    zero = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    first = zero, tables.uniform(), jnp.full(2, jnp.inf, zero.dtype), jnp.int32(0)
    (_, profile, *_), _, stats = iterate(sweep, first, budget)
    # The bound is loose, so the profile's true regret decides.
    return profile, search_status(relative_regret(tables, profile, tol) <= 1, stats.iterations)
