"""Logit quantal response equilibria."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import jit
from ...core._errors import as_real, raise_if
from ...core._iteration import Budget, Status
from .._common.arguments import budget_of, tables_of
from .._common.evaluation import centred, checked_solution
from .._common.solution import TabularSolution, search_status
from .._common.tables import Game, Profile, Tables, can_widen, in_float64
from .._path_following.continuation import Equations, PathState, follow_path, start_path


def quantal_response_equilibrium(
    game: Game, *, precision: ArrayLike, max_iterations: int = 10_000, throw: bool = True
) -> TabularSolution:
    """The joint policy in which each player's is `softmax(precision * its action values)`.

    There may be several. This one is where the branch that starts at uniform play first reaches
    `precision` (McKelvey and Palfrey, 1995). In a Markov game the action values are those of the
    policy itself. It works under `jit` and `vmap`, and is differentiable in the game and in
    `precision`, except at a point where the branch splits: there the derivative is NaN.
    `.regret` is the distance from a Nash equilibrium, which shrinks as `1/precision`. Outside
    `jit` and `vmap`, a branch that float32 loses is followed again in float64.

    Args:
        max_iterations: A cap on Newton steps along the branch.
        throw: Whether to raise if the branch is lost. If not, `.converged` tells.

    Example:
        >>> import jax, admjax as adm
        >>> def p_go(crash):
        ...     game = adm.problems.intersection(crash=crash)
        ...     return adm.games.quantal_response_equilibrium(game, precision=0.2).policy[0][0]
        >>> round(float(p_go(-10.0)), 3)
        0.412
    """
    tables, precision = tables_of(game), as_real("precision", precision, least=0)
    budget = budget_of(None, max_iterations)
    profile, status, _ = _follow_branch(tables, precision, budget)
    if can_widen(tables, precision, status) and stop_gradients(status).failed:
        followed = in_float64(_follow_branch, tables, precision, budget)[2]
        profile, status, _ = _follow_branch(tables, precision, budget, followed)
    steps = status.details["iterations"]
    solution = checked_solution(tables, profile, jnp.inf, throw=throw, iterations=steps)
    if throw:
        raise_if(status.failed, _describe, precision)
    return dataclasses.replace(solution, converged=solution.converged & status.converged)


@jit
def _follow_branch(
    tables: Tables, precision: Any, budget: Budget, followed: Any = None
) -> tuple[Profile, Status, tuple[PathState, Status]]:
    """The equilibrium, and the path to it, which is not followed again if it is given."""
    width, dtype = sum(tables.n_actions), tables.R.dtype
    tables = centred(tables)
    scale = stop_gradients(jnp.where(abs(tables.R).max() > 0, abs(tables.R).max(), 1))
    tables, precision = tables._replace(R=tables.R / scale), (precision * scale).astype(dtype)

    def equations(tables: Tables, precision_at: Callable[[Array], Array]) -> Equations:
        # The unknowns are arcsinh(log x), which stays smooth as probabilities vanish.
        def residual(y: Array, V: Array, Q: Callable, tau: Array, _: None) -> Array:
            profile = _probabilities(tables, y)
            earned = Q(profile)
            logs = jnp.hstack([jax.nn.log_softmax(precision_at(tau) * own) for own in earned])
            mean = jnp.stack([(x * own).sum() for x, own in zip(profile, earned, strict=True)])
            return jnp.hstack([y - jnp.arcsinh(logs), V - mean])

        return Equations(tables, residual)

    def moved(inputs: tuple[Tables, Array], u: Array, _: None) -> Array:
        return equations(inputs[0], lambda _: inputs[1]).root(u, 0.0)

    goal = -jnp.log(jnp.maximum(stop_gradients(precision), jnp.finfo(dtype).tiny))
    uniform = jnp.arcsinh(jnp.log(jnp.hstack(tables.uniform())))
    first = jnp.hstack([uniform, jnp.zeros(tables.R.shape[:2], dtype)])
    start = start_path(first, jnp.maximum(goal, jnp.log(100 / (1 - stop_gradients(tables.gamma)))))
    branch = equations(stop_gradients(tables), lambda tau: jnp.exp(-tau))
    path, status = followed = followed or follow_path(branch, start, goal, budget)
    arrived = status.converged & (precision >= 0)
    u = with_derivatives((tables, precision), path.point.u, None, arrived, expression=moved)
    # Newton's method cannot land on a branching point, which has a value but no derivative.
    missed = abs(branch.by_state(lambda f: f, path.point.u, goal)).max()
    on_branching = (precision >= 0) & (missed < jnp.finfo(dtype).eps ** 0.5)
    status = search_status(arrived | on_branching, status.details["iterations"])
    return _probabilities(tables, u[:, :width]), status, followed


def _probabilities(tables: Tables, y: Array) -> Profile:
    return tuple(map(jax.nn.softmax, tables.split(jnp.sinh(y))))


def _describe(precision: np.ndarray) -> str:
    return (
        f"The branch of quantal response equilibria was lost before a precision of {precision:g}. "
        "Lower it, raise max_iterations, or use float64."
    )
