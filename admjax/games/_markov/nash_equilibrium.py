"""One Nash equilibrium of a simple or a Markov game."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from .._common.arguments import MAX_ITERATIONS, checked_tol, horizon_of, tables_of
from .._common.evaluation import Found, checked_solution
from .._common.interior_path import differentiable, interior_path
from .._common.solution import TabularSolution
from .._common.tables import Game, Payoffs, Profile, Tables, in_float64, in_one_kernel, stage_values
from .._normal_form.lemke_howson import MOST_EXACT_PAYOFFS, exactly_unless
from .._normal_form.nash import stage_equilibrium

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
    horizon, tol = horizon_of(game, horizon), checked_tol(tol)
    tables = tables_of(game, horizon)
    if (horizon or 0) * len(tables.R) * sum(tables.n_actions) > _MOST_KEPT:
        raise ValueError(
            f"Keeping {horizon} steps of {len(tables.R)} states is past the limit of "
            f"{_MOST_KEPT:.0e} numbers."
        )
    options = tol, np.int32(as_count("max_iterations", max_iterations)), horizon
    can_widen = tables.R.dtype == np.float32 and not is_traced(stop_gradients((tables, tol)))
    if can_widen and tables.T is not None and horizon is None:
        # Among many states, float32 often loses the path just short of its end.
        found = _in_float64(tables, (), *options)
    else:
        found = _search(tables, *options)
        if can_widen and not stop_gradients(found.reached):
            found = _in_float64(tables, found.profile, *options)
    remedy = "Raise tol or max_iterations, use float64, or solve outside jit and vmap."
    profile, _, steps = found
    return checked_solution(
        tables, profile, tol, horizon=horizon, throw=throw, remedy=remedy, iterations=steps
    )


@functools.partial(jit, static_argnums=3)
def _search(
    tables: Tables, tol: Any, max_iterations: ArrayLike, horizon: int | None, leeway: float = 1
) -> Found:
    def solved(payoffs: Payoffs, tol: Array | None) -> Found:
        inputs = *stop_gradients((payoffs, tol)), max_iterations
        profile, reached, steps = in_one_kernel(stage_equilibrium, *inputs)
        if len(payoffs) == 2 and payoffs.size <= MOST_EXACT_PAYOFFS:
            profile, reached = (
                exactly_unless(reached, stop_gradients(payoffs), profile),
                jnp.bool_(True),
            )
        stacked = tuple(own[None] for own in profile)
        moving = differentiable(Tables(payoffs[None]), stacked, reached)
        return Found(moving, reached, steps)

    def back(U: Array, _: None) -> tuple[Array, Found]:
        stages, share = tables.stages(U), None if tol is None or not horizon else tol / horizon
        found = jax.vmap(solved, (0, None))(stages, share)
        profile = tuple(own[:, 0] for own in found.profile)
        return stage_values(stages, profile), found._replace(profile=profile)

    if tables.T is None:
        return solved(tables.R[0], tol)
    if horizon is None:
        found = interior_path(stop_gradients(tables), stop_gradients(tol), max_iterations, leeway)
        return found._replace(profile=differentiable(tables, found.profile, found.reached))
    last = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    profile, reached, steps = lax.scan(back, last, length=horizon, reverse=True)[1]
    return Found(profile, reached.all(), steps.sum(dtype=jnp.int32))


def _in_float64(
    tables: Tables, best: Profile, tol: Array | None, max_iterations: Any, horizon: int | None
) -> Found:
    """Search a concrete game with more precision."""
    wide, wide_tol = (
        in_float64(tables),
        None if tol is None else np.asarray(stop_gradients(tol), float),
    )
    # The answer is rounded to float32, and rounded ties make the path's last decades very hard.
    leeway = 100.0 if tol is None else 1.0
    with jax.enable_x64(True):
        found = jax.device_get(_search(wide, wide_tol, max_iterations, horizon, leeway))
    profile = tuple(jnp.asarray(own.astype(np.float32)) for own in found.profile)
    if horizon is None:
        profile = differentiable(tables, profile, jnp.bool_(found.reached))
    else:
        # The stage games of this search are gone, so its derivative is NaN.
        untrusted = jnp.bool_(False)
        profile = with_derivatives(best, profile, None, untrusted, expression=lambda x, *_: x)
    return found._replace(profile=profile)
