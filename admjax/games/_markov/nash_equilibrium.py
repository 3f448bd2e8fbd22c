"""One Nash equilibrium of a simple or a Markov game."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import jit
from ...core._iteration import Budget, Status
from .._common.arguments import MAX_ITERATIONS, budget_of, horizon_of, tables_of
from .._common.evaluation import checked_solution
from .._common.interior_path import differentiable, interior_path
from .._common.solution import TabularSolution, search_status
from .._common.tables import (
    Game,
    Profile,
    Tables,
    can_widen,
    in_float64,
    stage_values,
)
from .._normal_form.nash import REMEDY, differentiable_equilibrium, solve_simple

_MOST_KEPT = 10**9


def nash_equilibrium(
    game: Game,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_iterations: int = MAX_ITERATIONS,
    throw: bool = True,
) -> TabularSolution:
    """A Nash equilibrium, for any number of players. `admjax.solve` calls it.

    A simple game gets its first pure equilibrium if it has one. Otherwise two players get
    Lemke-Howson pivoting, and more get an interior path. A Markov game gets a stationary
    equilibrium by that path or, with a horizon, backward induction over its stage games.

    It works under `jit` and `vmap`. If rounding defeats the pivoting, a game of up to 64 x 64 is
    solved again on the host, in exact arithmetic. Outside `jit` and `vmap`, a float32 game is
    searched in float64 if it is a Markov game with no horizon, or if float32 fails. The answer is
    differentiable in the game wherever the equilibrium is regular.

    Args:
        game: A `SimpleGame`, which is played once, or a `MarkovGame`.
        horizon: The number of steps of a Markov game; by default its own, or unlimited.
        tol: The regret to reach. By default 1e-9 (in float32, 1e-5) of what is at stake in play,
            for each player on its own scale.
        max_iterations: A cap on Newton steps along the path.
        throw: Whether to raise if the regret stays above `tol`. If not, `.converged` tells.

    Raises:
        RuntimeError: If the game is not valid, or no equilibrium was reached.

    Example:
        >>> import admjax as adm
        >>> solution = adm.games.nash_equilibrium(adm.problems.rock_paper_scissors())
        >>> [round(float(p), 3) for p in solution.policy[0]], bool(solution.regret < 1e-6)
        ([0.333, 0.333, 0.333], True)
    """
    horizon, budget = horizon_of(game, horizon), budget_of(tol, max_iterations)
    tables = tables_of(game, horizon)
    if tables.T is None:
        return solve_simple(tables, budget, throw)
    if horizon is None:
        profile, status = _solve_endless(tables, budget)
    else:
        profile, status = _solve_over(tables, budget, horizon)
    steps = status.details["iterations"]
    return checked_solution(
        tables, profile, budget.tol, horizon=horizon, throw=throw, remedy=REMEDY, iterations=steps
    )


def _solve_endless(tables: Tables, budget: Budget) -> tuple[Profile, Status]:
    # Among many states, float32 often loses the path just short of its end.
    if not can_widen(tables, budget):
        return _stationary(tables, budget)
    # The answer is rounded to float32, and rounded ties make the path's last decades very hard.
    profile, status = in_float64(_stationary, tables, budget, 100.0 if budget.tol is None else 1.0)
    return differentiable(tables, profile, status), status


def _solve_over(tables: Tables, budget: Budget, horizon: int) -> tuple[Profile, Status]:
    if horizon * len(tables.R) * sum(tables.n_actions) > _MOST_KEPT:
        raise ValueError(
            f"Keeping {horizon} steps of {len(tables.R)} states is past the limit of "
            f"{_MOST_KEPT:.0e} numbers."
        )
    narrow, status = _backward_induction(tables, budget, horizon)
    if not can_widen(tables, budget) or jax.device_get(stop_gradients(status)).converged:
        return narrow, status
    profile, status = in_float64(lambda t, b: _backward_induction(t, b, horizon), tables, budget)
    # The stage games of this search are gone, so its derivative is NaN.
    untrusted = jnp.bool_(False)
    return with_derivatives(narrow, profile, None, untrusted, expression=lambda x, *_: x), status


@jit
def _stationary(tables: Tables, budget: Budget, leeway: float = 1) -> tuple[Profile, Status]:
    profile, status = interior_path(stop_gradients(tables), stop_gradients(budget), leeway)
    return differentiable(tables, profile, status), status


@functools.partial(jit, static_argnums=2)
def _backward_induction(tables: Tables, budget: Budget, horizon: int) -> tuple[Profile, Status]:
    """From the last step to the first, solve the stage game `R[s] + gamma T[s] U` of each state."""
    if budget.tol is not None:
        budget = dataclasses.replace(budget, tol=budget.tol / horizon)

    def back(U: Array, _: None) -> tuple[Array, tuple[Profile, Status]]:
        stages = tables.stages(U)
        profile, status = jax.vmap(lambda R: differentiable_equilibrium(Tables(R[None]), budget))(
            stages
        )
        profile = tuple(own[:, 0] for own in profile)
        return stage_values(stages, profile), (profile, status)

    last = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    profile, status = lax.scan(back, last, length=horizon, reverse=True)[1]
    steps = status.details["iterations"].sum(dtype=jnp.int32)
    return profile, search_status(status.converged.all(), steps)
