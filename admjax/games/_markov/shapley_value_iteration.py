"""Shapley's value iteration, for Markov games in which one's gain is the other's loss."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import dot, is_traced, stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from ...models import MarkovGame
from .._common.arguments import checked_tol, require_constant_sum, require_game, tables_of
from .._common.evaluation import (
    Found,
    centred,
    checked_solution,
    expected_next,
    relative_regret,
    stage_regrets,
    state_tolerance,
    values,
)
from .._common.interior_path import differentiable
from .._common.solution import TabularSolution
from .._common.tables import Tables, in_one_kernel, stage_values
from .._normal_form.nash import stage_equilibrium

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
    tables, tol = tables_of(game), checked_tol(tol)
    require_constant_sum(game)
    cap = np.int32(as_count("max_iterations", max_iterations))
    profile, found, sweeps = _sweep_until_stable(stop_gradients(tables), stop_gradients(tol), cap)
    moving = differentiable(tables, profile, found)
    remedy = "Raise tol or max_iterations."
    solution = checked_solution(tables, moving, tol, throw=throw, remedy=remedy, iterations=sweeps)
    if not is_traced(tables):
        return solution
    # At a saddle point the policies' own derivatives, which may not exist, move no value.
    U = with_derivatives(
        tables,
        stop_gradients(solution.U),
        profile,
        found,
        expression=lambda game, _, x: values(game, x).T,
    )
    return dataclasses.replace(solution, U=U, value=dot(U, game.start))


@jit
def _sweep_until_stable(tables: Tables, tol: Array | None, max_iterations: ArrayLike) -> Found:
    game = centred(tables)

    def sweep(carry: tuple) -> tuple:
        U, _, least, stalls, sweeps = carry
        stages = game.stages(U)
        profile = jax.vmap(functools.partial(in_one_kernel, stage_equilibrium))(stages).profile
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
        stalls = jnp.where(excess <= 1 / 4, _MOST_STALLS, stalls)
        return new - game.level(new), profile, jnp.minimum(progress, least), stalls, sweeps + 1

    zero = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    _, profile, *_, sweeps = lax.while_loop(
        lambda carry: (carry[3] < _MOST_STALLS) & (carry[4] < max_iterations),
        sweep,
        (zero, tables.uniform(), jnp.full(2, jnp.inf, zero.dtype), jnp.int32(0), jnp.int32(0)),
    )
    return Found(profile, relative_regret(tables, profile, tol) <= 1, sweeps)
