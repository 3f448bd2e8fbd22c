"""Equilibria of any number of players, at the end of an interior path.

On the path each action's probability, times what it loses, is `mu` times a weight. For a large
`mu` the weights themselves are the only solution. For generic weights the solutions form a smooth
curve, which leads to an equilibrium as `mu` falls to 0, in degenerate games too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import select
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import jit
from ...core import Uniform
from ...core._interfaces import draw
from ...core._iteration import CONVERGED, OUT_OF_ITERATIONS, Budget, Status, iterate
from .._common.evaluation import centred, relative_regret, values
from .._common.solution import STALLED
from .._common.tables import Profile, Tables, unit_scaled
from .continuation import Equations, PathState, Point, downwards, follow_path, newton, start_path

_ATTEMPTS, _POLISHES = 8, 6
# The equilibrium is guessed each time that `mu` has fallen by a factor of 10, starting here.
_FIRST_GOAL, _STRIDE = float(np.log(1e-2)), float(np.log(10))


class _Search(NamedTuple):
    path: PathState
    attempt: Int[Array, ""]
    best: Float[Array, "s actions"]
    regret: Float[Array, ""]


def interior_path(tables: Tables, budget: Budget, leeway: ArrayLike = 1) -> tuple[Profile, Status]:
    """The best profile found, which counts as reached within `leeway` times the tolerance.

    A lost path starts anew.
    """
    scaled, dtype = normalised(tables), tables.R.dtype
    lowest = 2 * np.log(jnp.finfo(dtype).eps)

    def weights(attempt: Array) -> Array:
        shape = len(tables.R), sum(tables.n_actions)
        stream = attempt.astype(jnp.uint32), jnp.uint32(0)
        return _rescaled(tables, 1 + draw(Uniform(shape), stream, 0, dtype))

    def start(attempt: Array) -> PathState:
        u = jnp.hstack([jnp.log(weights(attempt)), jnp.zeros(tables.R.shape[:2], dtype)])
        return start_path(u, jnp.log(100 / (1 - tables.gamma)))

    def on_path(z: Array, V: Array, Q: Callable, tau: Array, w: Array) -> Array:
        slack, total = slacks(tables, jnp.exp(z), V, Q)
        return jnp.hstack([slack + jnp.exp(tau) * (1 - w * jnp.exp(-z)), total])

    def measure(joined: Array) -> Array:
        regret = relative_regret(tables, tables.split(joined), budget.tol)
        return jnp.nan_to_num(regret / leeway, nan=jnp.inf)

    def advance(old: _Search, status: Status, _: Array) -> tuple[_Search, Status]:
        goal = jnp.minimum(old.path.point.tau - _STRIDE, _FIRST_GOAL)
        equations = Equations(scaled, on_path, weights(old.attempt))
        path, leg = follow_path(equations, old.path, goal, budget, status.details["iterations"])
        guesses = _rescaled(tables, _guesses(scaled, path))
        scores = jax.vmap(measure)(guesses)
        new = guesses[scores.argmin()], scores.min()
        best, regret = select(scores.min() < old.regret, new, (old.best, old.regret))
        lost = leg.failed | (goal < lowest)
        path, attempt = select(lost, start(old.attempt + 1), path), old.attempt + lost
        status = (
            Status(status.code, leg.details)
            .unless_decided(regret <= 1, CONVERGED)
            .unless_decided(leg.details["iterations"] >= budget.max_iterations, OUT_OF_ITERATIONS)
            .unless_decided(attempt >= _ATTEMPTS, STALLED)
        )
        return _Search(path, attempt, best, regret), status

    zero = jnp.int32(0)
    first = _Search(start(zero), zero, jnp.hstack(tables.uniform()), jnp.array(jnp.inf, dtype))
    last, status, _ = iterate(advance, first, Budget(), status=Status.start(iterations=zero))
    return tables.split(last.best), status


@jit
def differentiable(tables: Tables, profile: Profile, status: Status) -> Profile:
    """An equilibrium that moves with the game so as to keep its supports indifferent."""

    def moved(tables: Tables, profile: Profile, _: None) -> Profile:
        x = jnp.hstack(profile)
        U = stop_gradients(values(tables, profile))
        u = _on_support(tables.anchored(U), x > 0, 0).root(stop_gradients(jnp.hstack([x, U])), 0.0)
        return tables.split(u[:, : x.shape[1]])

    return with_derivatives(tables, profile, None, status.converged, expression=moved)


def normalised(tables: Tables) -> Tables:
    """A game with the same equilibria, in which each player's rewards are of size 1."""
    tables = centred(tables)
    return tables._replace(R=unit_scaled(tables.R.swapaxes(0, 1)).swapaxes(0, 1))


def slacks(tables: Tables, x: Array, V: Array, Q: Callable) -> tuple[Array, Array]:
    """How far each action falls short of its player's value, and each mixture's sum less 1."""
    profile = tables.split(x)
    slack = jnp.hstack([value - own for value, own in zip(V, Q(profile), strict=True)])
    return slack, jnp.stack([own.sum() - 1 for own in profile])


def _on_support(tables: Tables, support: Bool[Array, "s actions"], damping: ArrayLike) -> Equations:
    """Indifference among the supported actions. `damping` steadies Newton's steps alone."""

    def residual(x: Array, V: Array, Q: Callable, _: Array, used: Array) -> Array:
        slack, total = slacks(tables, x, V, Q)
        return jnp.hstack([jnp.where(used, slack + damping * (x - stop_gradients(x)), x), total])

    return Equations(tables, residual, support)


def _guesses(tables: Tables, path: PathState) -> Float[Array, "2 s actions"]:
    """The solution on the support that the path is heading for, and the path's own point."""
    (u, tau), width = path.point, sum(tables.n_actions)
    x = jnp.exp(u[:, :width])
    # A probability that vanishes falls as mu, or in a degenerate game as its square root.
    support = path.tangent.u[:, :width] / path.tangent.tau < 0.25
    equations = _on_support(tables, support, jnp.exp(tau) / 10)

    def polish(_: Array, u: Array) -> Array:
        return u + newton(equations, Point(u, tau), downwards(u))[0].u

    polished = lax.fori_loop(0, _POLISHES, polish, u.at[:, :width].set(x))[:, :width]
    return jnp.stack([jnp.where(support, polished.clip(0), 0), x])


def _rescaled(tables: Tables, joined: Array) -> Array:
    return jnp.concatenate([own / own.sum(-1, keepdims=True) for own in tables.split(joined)], -1)
