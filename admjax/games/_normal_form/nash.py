"""One Nash equilibrium of a simple game, or of a stage of a Markov game."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from ..._numerics.shapes import chex
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core._iteration import Budget, Status
from .._common.arguments import MAX_ITERATIONS
from .._common.evaluation import checked_solution
from .._common.interior_path import differentiable, interior_path
from .._common.solution import TabularSolution, search_status
from .._common.tables import Payoffs, Profile, Tables, can_widen, first_or_last, in_float64, losses
from .lemke_howson import MOST_EXACT_PAYOFFS, exactly_unless, try_all_labels

REMEDY = "Raise tol or max_iterations, use float64, or solve outside jit and vmap."
_DEFAULT_BUDGET = Budget(max_iterations=MAX_ITERATIONS)


def solve_simple(
    tables: Tables, budget: Budget = _DEFAULT_BUDGET, throw: bool = True
) -> TabularSolution:
    """`nash_equilibrium`, for a simple game."""
    profile, status = _search(tables, budget)
    if can_widen(tables, budget) and not jax.device_get(stop_gradients(status)).converged:
        profile, status = in_float64(_search, tables, budget)
        profile = differentiable(tables, profile, status)
    steps = status.details["iterations"]
    return checked_solution(
        tables, profile, budget.tol, throw=throw, remedy=REMEDY, iterations=steps
    )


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


def differentiable_equilibrium(tables: Tables, budget: Budget) -> tuple[Profile, Status]:
    """`stage_equilibrium` with its derivative, and in exact arithmetic if rounding defeats it."""
    chex.assert_shape(tables.R, (1, len(tables.n_actions), ...))
    payoffs = stop_gradients(tables.R[0])
    profile, status = as_one_kernel(stage_equilibrium, payoffs, stop_gradients(budget))
    if len(payoffs) == 2 and payoffs.size <= MOST_EXACT_PAYOFFS:
        profile = exactly_unless(status.converged, payoffs, profile)
        status = search_status(True, status.details["iterations"])
    return differentiable(tables, tuple(own[None] for own in profile), status), status


_search = jit(differentiable_equilibrium)
