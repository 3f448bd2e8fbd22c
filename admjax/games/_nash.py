"""One Nash equilibrium of a simple or a Markov game."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from .._numerics.arrays import is_traced, stop_gradients
from .._numerics.control import run_if
from .._numerics.implicit import with_derivatives
from .._numerics.xla.programs import jit
from ..core._errors import as_count
from ..models import SimpleGame
from . import _barrier, _exact, _lemke_howson
from ._evaluation import Found, answer, checked_tol, shortfall
from ._solution import TabularSolution
from ._tables import (
    Game,
    Payoffs,
    Profile,
    Tables,
    first_true,
    horizon_of,
    in_float64,
    in_one_piece,
    losses,
    require_game,
    stage_values,
    tables_of,
)

MAX_ITERATIONS = 100_000
# Pivoting in whole numbers takes seconds at this many payoffs.
_MOST_EXACT_PAYOFFS = 2 * 64**2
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
    return answer(
        tables, profile, tol, horizon=horizon, throw=throw, remedy=remedy, iterations=steps
    )


def lemke_howson(
    game: SimpleGame,
    *,
    label: int = 0,
    tol: ArrayLike | None = None,
    max_iterations: int = MAX_ITERATIONS,
    throw: bool = True,
) -> TabularSolution:
    """The equilibrium at the end of one Lemke-Howson path, in a two-player game.

    It works under `jit` and `vmap`, on degenerate games too. If huge payoffs defeat the pivoting,
    a game of up to 64 x 64 follows the path again in exact arithmetic. `nash_equilibrium` tries
    every label, and so is safer and, on large games, much faster.

    Args:
        label: The action that the path drops first. The second player's follow the first's.
        max_iterations: A cap on each player's pivots.
        tol, throw: As for `nash_equilibrium`.

    Example:
        >>> import admjax as adm
        >>> game = adm.problems.intersection()
        >>> [adm.games.lemke_howson(game, label=k).value.tolist() for k in (0, 1)]
        [[3.0, 0.0], [0.0, 3.0]]
    """
    require_game(game, SimpleGame, players=2)
    if not is_traced(label) and as_count("label", label, least=0) >= sum(game.n_actions):
        raise ValueError(f"label must be from 0 to {sum(game.n_actions) - 1}, not {label}.")
    tables, tol = tables_of(game), checked_tol(tol)
    cap = np.int32(as_count("max_iterations", max_iterations))
    profile, pivots = _one_path(tables, jnp.asarray(label, jnp.int32), cap, tol)
    remedy = "Try another label, or use solve."
    return answer(tables, profile, tol, throw=throw, remedy=remedy, iterations=pivots)


def stage_equilibrium(
    payoffs: Payoffs, tol: ArrayLike | None = None, max_iterations: ArrayLike = MAX_ITERATIONS
) -> Found:
    """An equilibrium of one stage game, pure if there is one."""

    def by_path(_: Found) -> Found:
        found = _barrier.search(Tables(payoffs[None]), tol, max_iterations)
        return found._replace(profile=tuple(own[0] for own in found.profile))

    payoffs, tol = stop_gradients((payoffs, tol))
    stable = losses(payoffs).sum(0) == 0
    joint = jnp.unravel_index(first_true(stable.ravel()), stable.shape)
    first = (jnp.arange(n) == action for n, action in zip(stable.shape, joint, strict=True))
    pure = Found(tuple(own.astype(payoffs.dtype) for own in first), stable.any(), jnp.int32(0))
    if len(payoffs) == 2:
        return _lemke_howson.search(payoffs, tol, pure)
    return pure if len(payoffs) == 1 else run_if(~pure.reached, by_path, pure)


@functools.partial(jit, static_argnums=3)
def _search(
    tables: Tables, tol: Any, max_iterations: ArrayLike, horizon: int | None, leeway: float = 1
) -> Found:
    def solved(payoffs: Payoffs, tol: Array | None) -> Found:
        inputs = *stop_gradients((payoffs, tol)), max_iterations
        profile, reached, steps = in_one_piece(stage_equilibrium, *inputs)
        if len(payoffs) == 2 and payoffs.size <= _MOST_EXACT_PAYOFFS:
            profile, reached = (
                _exactly_unless(reached, stop_gradients(payoffs), profile),
                jnp.bool_(True),
            )
        stacked = tuple(own[None] for own in profile)
        moving = _barrier.differentiable(Tables(payoffs[None]), stacked, reached)
        return Found(moving, reached, steps)

    def back(U: Array, _: None) -> tuple[Array, Found]:
        stages, share = tables.stages(U), None if tol is None or not horizon else tol / horizon
        found = jax.vmap(solved, (0, None))(stages, share)
        profile = tuple(own[:, 0] for own in found.profile)
        return stage_values(stages, profile), found._replace(profile=profile)

    if tables.T is None:
        return solved(tables.R[0], tol)
    if horizon is None:
        found = _barrier.search(stop_gradients(tables), stop_gradients(tol), max_iterations, leeway)
        return found._replace(profile=_barrier.differentiable(tables, found.profile, found.reached))
    last = jnp.zeros(tables.R.shape[:2], tables.R.dtype)
    profile, reached, steps = lax.scan(back, last, length=horizon, reverse=True)[1]
    return Found(profile, reached.all(), steps.sum(dtype=jnp.int32))


def _exactly_unless(
    found: Bool[Array, ""], payoffs: Payoffs, profile: Profile, label: ArrayLike = 0
) -> Profile:
    def on_host(*arguments: Any) -> Any:
        found, payoffs, label, *profile = map(np.array, arguments)
        for member in map(tuple, np.argwhere(~found & np.isfinite(payoffs).all((-3, -2, -1)))):
            ends = _exact.lemke_howson(payoffs[member], int(label[member]))
            profile[0][member], profile[1][member] = ends
        return tuple(profile)

    def exactly(old: Profile) -> Profile:
        return jax.pure_callback(
            on_host, profile, found, payoffs, label, *old, vmap_method="broadcast_all"
        )

    return run_if(~found, exactly, profile)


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
        profile = _barrier.differentiable(tables, profile, jnp.bool_(found.reached))
    else:
        # The stage games of this search are gone, so its derivative is NaN.
        untrusted = jnp.bool_(False)
        profile = with_derivatives(best, profile, None, untrusted, expression=lambda x, *_: x)
    return found._replace(profile=profile)


@jit
def _one_path(
    tables: Tables, label: Array, cap: ArrayLike, tol: Array | None
) -> tuple[Profile, Array]:
    payoffs, tol = stop_gradients((tables.R[0], tol))
    profile, pivots, missed = in_one_piece(_lemke_howson.checked_path_end, payoffs, label, cap, tol)
    if payoffs.size <= _MOST_EXACT_PAYOFFS:
        # Rounding is to blame, unless the caller's own cap or label is.
        missed &= (pivots < cap) | (pivots >= MAX_ITERATIONS)
        missed &= (label >= 0) & (label < sum(tables.n_actions))
        profile = _exactly_unless(~missed, payoffs, profile, label)
    profile = tuple(own[None] for own in profile)
    reached = shortfall(stop_gradients(tables), profile, tol) <= 1
    return _barrier.differentiable(tables, profile, reached), pivots
