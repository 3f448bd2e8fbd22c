"""The nonlinear program whose global minima are the Nash equilibria."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from .._common.arguments import checked_tol, generator, require_concrete, tables_of
from .._common.evaluation import checked_solution, profile_solution
from .._common.solution import TabularSolution
from .._common.tables import Game, Tables
from .._path_following.continuation import Equations
from .._path_following.interior_path import normalised, slacks

# Each of the solver's iterations takes time cubic in this.
MOST_VARIABLES = 500


def nash_program(
    game: Game,
    *,
    key: PRNGKeyArray,
    starts: int = 32,
    tol: ArrayLike | None = None,
    throw: bool = True,
) -> TabularSolution:
    """Minimise `sum(U - value)`, with `U` at least each action's value (book, 24.4 and 25.3).

    The program is not convex, so a local solver on the host tries random starts until one ends at
    an equilibrium. Different keys find different ones. `nash_equilibrium` is faster and surer.

    Args:
        key: Decides the starts.
        starts: The most starts to try. `iterations` counts those that it took.
        tol, throw: As for `nash_equilibrium`.

    Raises:
        ValueError: If there are over 500 probabilities and values.
        RuntimeError: If no start ends at an equilibrium.
    """
    tables, tol, starts = tables_of(game), checked_tol(tol), as_count("starts", starts)
    require_concrete(game)
    if (size := len(tables.R) * (sum(game.n_actions) + game.n_players)) > MOST_VARIABLES:
        raise ValueError(
            f"The program has {size:,} variables, past the limit of {MOST_VARIABLES}. Use solve."
        )
    rng, tried = generator(key), []
    for _ in range(starts):
        profile: Any = tuple(own.astype(game.R.dtype) for own in _local_minimum(tables, rng))
        solution = profile_solution(tables, profile, tol)[0]
        tried.append((not solution.converged, float(solution.regret), profile))
        if solution.converged:
            break
    best = min(tried, key=lambda each: each[:2])[2]
    remedy = "Raise starts or tol, or use solve."
    return checked_solution(tables, best, tol, throw=throw, remedy=remedy, iterations=len(tried))


def _local_minimum(tables: Tables, rng: np.random.Generator) -> list[np.ndarray]:
    from scipy.optimize import minimize

    n_states, counts = len(tables.R), tables.n_actions
    width, wide = sum(counts), jax.tree.map(lambda leaf: np.asarray(leaf, float), tables)
    mixtures = [rng.dirichlet(np.ones(count), n_states) for count in counts]
    first = np.hstack([*mixtures, np.zeros((n_states, len(counts)))])
    is_probability = np.tile(np.arange(first.shape[1]) < width, n_states)

    @functools.lru_cache(1)
    def terms(point: bytes) -> Any:
        with jax.enable_x64(True):
            return jax.device_get(_terms(wide, np.frombuffer(point).reshape(first.shape)))

    def part(order: int, index: int) -> Any:
        return lambda point: np.array(terms(point.tobytes())[order][index])

    result = minimize(
        part(1, 0),
        first.ravel(),
        jac=part(0, 0),
        method="SLSQP",
        bounds=[(0, 1) if flag else (None, None) for flag in is_probability],
        constraints=[
            {"type": kind, "fun": part(1, index), "jac": part(0, index)}
            for kind, index in (("ineq", 1), ("eq", 2))
        ],
        options={"ftol": 1e-15, "maxiter": 300},
    )
    joined = result.x.reshape(first.shape)[:, :width]
    mixtures = np.split(np.where(joined > 1e-10, joined, 0), np.cumsum(counts)[:-1], 1)
    mixtures = [own + (own.sum(1, keepdims=True) == 0) for own in mixtures]
    return [own / own.sum(1, keepdims=True) for own in mixtures]


@jit
def _terms(tables: Tables, u: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The objective, the slacks and the errors in the sums, after their derivatives."""
    width = sum(tables.n_actions)
    equations = Equations(
        normalised(tables), lambda x, V, Q, *_: jnp.hstack(slacks(tables, x, V, Q))
    )

    def terms(point: Array) -> tuple[tuple[Array, ...], ...]:
        unknowns = point.reshape(u.shape)
        slack, total = jnp.split(equations.by_state(lambda f: f, unknowns, 0.0), [width], 1)
        return (((unknowns[:, :width] * slack).sum(), slack.ravel(), total.ravel()),) * 2

    return jax.jacfwd(terms, has_aux=True)(u.ravel())
