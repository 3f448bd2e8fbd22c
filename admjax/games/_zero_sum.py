"""Two-player games in which one's gain is the other's loss."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike
from scipy import sparse

from .._numerics.arrays import dot, is_traced, stop_gradients
from .._numerics.implicit import with_derivatives
from .._numerics.linear_program import minimize
from .._numerics.xla.programs import jit
from ..core._errors import as_count, raise_if
from ..models import MarkovGame, SimpleGame
from ._barrier import differentiable
from ._enumeration import concrete_payoffs
from ._evaluation import (
    Found,
    ahead,
    answer,
    centred,
    checked_tol,
    shortfall,
    standings,
    values,
    widened,
)
from ._nash import nash_equilibrium, stage_equilibrium
from ._solution import TabularSolution
from ._tables import (
    Game,
    Tables,
    in_one_piece,
    require_game,
    stage_values,
    tables_of,
    tie_tolerance,
)

_MOST_STALLS = 100


def minimax(
    game: SimpleGame, *, tol: ArrayLike | None = None, throw: bool = True
) -> TabularSolution:
    """Each player's safest mixture in a constant-sum game, by linear programming on the host.

    If the payoffs span more orders of magnitude than the program resolves, pivoting takes over.

    Args:
        tol, throw: As for `nash_equilibrium`.

    Example:
        >>> import numpy as np, admjax as adm
        >>> A = np.array([[-2, -1, 0], [1, 0, -1], [-2, 1, 1]])
        >>> round(float(adm.games.minimax(adm.SimpleGame((A, -A))).value[0]), 6)
        -0.2
    """
    A = concrete_payoffs(game, players=2)[0].astype(float)
    _require_constant_sum(game)
    profile: Any = tuple(_safest(own)[None].astype(game.R.dtype) for own in (A, -A.T))
    solution = answer(tables_of(game), profile, checked_tol(tol), throw=False)
    return solution if solution.converged else nash_equilibrium(game, tol=tol, throw=throw)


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
    _require_constant_sum(game)
    cap = np.int32(as_count("max_iterations", max_iterations))
    profile, found, sweeps = _sweep_until_stable(stop_gradients(tables), stop_gradients(tol), cap)
    moving = differentiable(tables, profile, found)
    remedy = "Raise tol or max_iterations."
    solution = answer(tables, moving, tol, throw=throw, remedy=remedy, iterations=sweeps)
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


def _require_constant_sum(game: Game) -> None:
    R = stop_gradients(game.R)
    R = R if is_traced(R) else np.asarray(R)
    sums, slack = R.sum(0).ravel(), tie_tolerance(abs(R).sum(0).ravel())
    varies = (sums - slack).max() > (sums + slack).min()
    if not is_traced(varies) and varies:
        raise ValueError(_describe_sums(sums.min(), sums.max()))
    raise_if(varies, _describe_sums, sums.min(), sums.max())


def _describe_sums(least: Any, most: Any) -> str:
    return (
        f"This method needs the two rewards to have a constant sum, but it ranges from {least:.9g} "
        f"to {most:.9g}. Use solve."
    )


def _safest(A: np.ndarray) -> np.ndarray:
    """The mixture of rows whose worst column is best. It is `z / sum(z)` for the least such sum."""
    positive = 1 + (A - A.min()) / (np.ptp(A) or 1)
    m, n = A.shape
    z = minimize(np.ones(m), sparse.csr_array(positive.T), np.ones(n), np.zeros(m), np.ones(m))
    z = np.ones(m) if z is None else z.clip(0)
    return z / z.sum()


@jit
def _sweep_until_stable(tables: Tables, tol: Array | None, max_iterations: ArrayLike) -> Found:
    game = centred(tables)

    def sweep(carry: tuple) -> tuple:
        U, _, least, stalls, sweeps = carry
        stages = game.stages(U)
        profile = jax.vmap(functools.partial(in_one_piece, stage_equilibrium))(stages).profile
        new = stage_values(stages, profile)
        # The spread of the changes, over 1 - gamma, bounds this profile's exploitability. It
        # shrinks with every sweep until rounding has its say.
        spreads = 2 * abs(new - U - game.level(new - U)).max(1)
        own = standings(game, profile, U).tolerance
        own = jnp.minimum(widened(own, ahead(game, profile, own)), own.max(0)[None]).min(1)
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
    return Found(profile, shortfall(tables, profile, tol) <= 1, sweeps)
