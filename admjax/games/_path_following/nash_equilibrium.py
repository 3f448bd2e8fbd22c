"""One Nash equilibrium of a simple or a Markov game."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core._iteration import Budget, Status
from .._common.arguments import MAX_ITERATIONS, budget_of, horizon_of, tables_of
from .._common.evaluation import checked_solution
from .._common.solution import TabularSolution, search_status
from .._common.tables import (
    Game,
    Payoffs,
    Profile,
    Tables,
    can_widen,
    first_or_last,
    in_float64,
    losses,
    stage_values,
)
from .interior_path import differentiable, interior_path
from .lemke_howson import MOST_EXACT_PAYOFFS, exactly_unless, try_all_labels

_MOST_KEPT = 10**9
_DEFAULT_BUDGET = Budget(max_iterations=MAX_ITERATIONS)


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
    if (horizon or 0) * len(tables.R) * sum(tables.n_actions) > _MOST_KEPT:
        raise ValueError(
            f"Keeping {horizon} steps of {len(tables.R)} states is past the limit of "
            f"{_MOST_KEPT:.0e} numbers."
        )
    if tables.T is not None and horizon is None and can_widen(tables, budget):
        # Among many states, float32 often loses the path just short of its end.
        profile, status = _search_in_float64(tables, budget, horizon)
    else:
        profile, status = _search(tables, budget, horizon)
        if can_widen(tables, budget) and not jax.device_get(stop_gradients(status)).converged:
            profile, status = _search_in_float64(tables, budget, horizon, profile)
    remedy = "Raise tol or max_iterations, use float64, or solve outside jit and vmap."
    steps = status.details["iterations"]
    return checked_solution(
        tables, profile, budget.tol, horizon=horizon, throw=throw, remedy=remedy, iterations=steps
    )


@functools.partial(jit, static_argnums=2)
def _search(
    tables: Tables, budget: Budget, horizon: int | None, leeway: float = 1
) -> tuple[Profile, Status]:
    if tables.T is None:
        return _solve_stage(tables.R[0], budget)
    if horizon is not None:
        return _backward_induction(tables, budget, horizon)
    profile, status = interior_path(stop_gradients(tables), stop_gradients(budget), leeway)
    return differentiable(tables, profile, status), status


def _search_in_float64(
    tables: Tables, budget: Budget, horizon: int | None, narrow: Profile = ()
) -> tuple[Profile, Status]:
    # The answer is rounded to float32, and rounded ties make the path's last decades very hard.
    leeway = 100.0 if budget.tol is None else 1.0
    profile, status = in_float64(lambda t, b: _search(t, b, horizon, leeway), tables, budget)
    if horizon is None:
        return differentiable(tables, profile, status), status
    # The stage games of this search are gone, so its derivative is NaN.
    untrusted = jnp.bool_(False)
    return with_derivatives(narrow, profile, None, untrusted, expression=lambda x, *_: x), status


def _backward_induction(tables: Tables, budget: Budget, horizon: int) -> tuple[Profile, Status]:
    """From the last step to the first, solve the stage game `R[s] + gamma T[s] U` of each state."""
    if budget.tol is not None:
        budget = dataclasses.replace(budget, tol=budget.tol / horizon)

    def back(U: Array, _: None) -> tuple[Array, tuple[Profile, Status]]:
        stages = tables.stages(U)
        profile, status = jax.vmap(lambda payoffs: _solve_stage(payoffs, budget))(stages)
        profile = tuple(own[:, 0] for own in profile)
        return stage_values(stages, profile), (profile, status)

    last = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    profile, status = lax.scan(back, last, length=horizon, reverse=True)[1]
    steps = status.details["iterations"].sum(dtype=jnp.int32)
    return profile, search_status(status.converged.all(), steps)


def _solve_stage(payoffs: Payoffs, budget: Budget) -> tuple[Profile, Status]:
    """`stage_equilibrium` with its derivative, and in exact arithmetic if rounding defeats it."""
    tables, payoffs = Tables(payoffs[None]), stop_gradients(payoffs)
    profile, status = as_one_kernel(stage_equilibrium, payoffs, stop_gradients(budget))
    if len(payoffs) == 2 and payoffs.size <= MOST_EXACT_PAYOFFS:
        profile = exactly_unless(status.converged, payoffs, profile)
        status = search_status(True, status.details["iterations"])
    return differentiable(tables, tuple(own[None] for own in profile), status), status


def stage_equilibrium(payoffs: Payoffs, budget: Budget = _DEFAULT_BUDGET) -> tuple[Profile, Status]:
    """The first pure equilibrium. Failing that, two players pivot and more follow a path."""

    def by_path(_: Any) -> tuple[Profile, Status]:
        profile, status = interior_path(Tables(payoffs[None]), budget)
        return tuple(own[0] for own in profile), status

    payoffs, budget = stop_gradients((payoffs, budget))
    stable = losses(payoffs).sum(0) == 0
    joint = jnp.unravel_index(first_or_last(stable.ravel()), stable.shape)
    first = (jnp.arange(n) == action for n, action in zip(stable.shape, joint, strict=True))
    pure = tuple(own.astype(payoffs.dtype) for own in first)
    if len(payoffs) == 2:
        return try_all_labels(payoffs, budget.tol, pure, stable.any())
    found = pure, search_status(stable.any(), jnp.int32(0))
    return found if len(payoffs) == 1 else run_if(~stable.any(), by_path, found)
