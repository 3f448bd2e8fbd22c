"""Following a curve of solutions of equations that come in one block for each state.

A state's unknowns are a number for each action of each player, then each player's value. States
meet only through the values, so a Newton step eliminates each state's block and leaves one dense
system in the values alone. Only their differences matter to the players, so each is counted from
an anchor's, which keeps them small when the discount is near 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._numerics import implicit
from ..._numerics.arrays import dot
from ..._numerics.control import select
from ..._numerics.xla.batching import one_at_a_time
from ...core._iteration import CONVERGED, Budget, Status, iterate
from .._common.solution import STALLED
from .._common.tables import Profile, Tables, action_values, stage

Unknowns = Float[Array, "s k"]

_LONGEST_STEP, _LARGEST_CORRECTION, _MOST_CORRECTIONS = 1.5, 0.4, 8


class Equations(NamedTuple):
    """`residual(own, V, Q, tau, extra)` gives one state's equations.

    `own` is its unknown for each action, `V` its players' values, `Q(x)` its action values at the
    probabilities `x`, `tau` the curve's parameter, and `extra` its row of `extras`.
    """

    tables: Tables
    residual: Callable[..., Float[Array, " k"]]
    extras: PyTree = None

    def by_state(self, transform: Callable[..., Callable], u: Unknowns, tau: ArrayLike) -> PyTree:
        """`transform(f)(u[s], U, tau)` at every state, where `f` is its residual."""
        tables, width = self.tables, sum(self.tables.n_actions)

        def at(unknowns: Array, R: Array, T: Array | None, extra: PyTree) -> PyTree:
            def residual(unknowns: Array, U: Array, tau: Array) -> Array:
                def Q(x: Profile) -> Profile:
                    return action_values(stage(R, T, tables.gamma, U - tables.level(U)), x)

                return self.residual(unknowns[:width], unknowns[width:], Q, tau, extra)

            return transform(residual)(unknowns, u[:, width:], tau)

        return jax.vmap(at)(u, tables.R, tables.T, self.extras)

    def root(self, found: Unknowns, tau: ArrayLike) -> Unknowns:
        """`found`, made differentiable in whatever the equations hold."""

        def solve(A: implicit.Linear, b: Array, transposed: bool) -> Array:
            matrix = jax.jacfwd(A)(jnp.zeros_like(b)).reshape(b.size, b.size)
            return _solve_with_sign(matrix, b.ravel())[0].reshape(b.shape)

        return implicit.root(lambda u: self.by_state(lambda f: f, u, tau), found, solve)


class Point(NamedTuple):
    """A point on the curve, or a direction."""

    u: Unknowns
    tau: Float[Array, ""]


class PathState(NamedTuple):
    """How far a curve has been followed. `orientation` is 0 before the first point."""

    point: Point
    tangent: Point
    orientation: Float[Array, ""]
    step: Float[Array, ""]


def downwards(u: Unknowns) -> Point:
    """The direction in which only `tau` falls."""
    return Point(jnp.zeros_like(u), -jnp.ones((), u.dtype))


def start_path(u: Unknowns, tau: ArrayLike) -> PathState:
    """Stand near the curve, facing falling `tau`."""
    zero = jnp.zeros((), u.dtype)
    return PathState(Point(u, zero + tau), downwards(u), zero, zero)


def newton(equations: Equations, at: Point, normal: Point) -> tuple[Point, Point, Array]:
    """The Newton step orthogonal to `normal`, the tangent, and the sign of their determinant."""

    def linearised(f: Callable) -> Callable:
        return jax.jacrev(lambda *point: (f(*point),) * 2, (0, 1, 2), has_aux=True)

    (own, by_values, by_tau), residual = equations.by_state(linearised, *at)
    n_states, size = at.u.shape
    coupled = 0 if equations.tables.T is None else by_values.shape[-1]
    by_values = by_values[..., :coupled].reshape(n_states, size, n_states * coupled)
    solved, signs = jax.vmap(_solve_with_sign)(own, jnp.dstack([by_values, by_tau, -residual]))

    # The change is `direct - through @ shared`, where `shared` is that of the values and of tau.
    rows = jnp.vstack(
        [
            solved[:, size - coupled :].reshape(-1, solved.shape[-1]),
            -dot(normal.u.ravel(), solved.reshape(at.u.size, -1)),
        ]
    )
    diagonal = jnp.ones(len(rows), rows.dtype).at[-1].set(normal.tau)
    sides = jnp.stack([rows[:, -1], jnp.zeros_like(diagonal).at[-1].set(1)], -1)
    shared, sign = _solve_with_sign(jnp.diag(diagonal) + rows[:, :-1], sides)
    direct, through = solved[..., -1], dot(solved[..., :-1], shared)
    change = Point(direct - through[..., 0], shared[-1, 0])
    return change, Point(-through[..., 1], shared[-1, 1]), sign * signs.prod()


def follow_path(
    equations: Equations, path: PathState, goal: ArrayLike, budget: Budget, done: Any = 0
) -> tuple[PathState, Status]:
    """Predict along the tangent and correct by Newton's method, until `tau` falls to `goal`.

    The curve may turn back on the way. A step that lands on another part of it flips the
    determinant, and is taken again, shorter. A flip that a tiny step keeps is a branching point.
    The count of Newton steps starts from `done`.
    """
    width, eps = sum(equations.tables.n_actions), jnp.finfo(path.step.dtype).eps

    def length(direction: Point) -> Array:
        # The values follow from the rest, so they do not count.
        return jnp.maximum(abs(direction.u[:, :width]).max(), abs(direction.tau))

    def lands(path: PathState) -> Array:
        return path.point.tau + path.step * path.tangent.tau <= goal

    def predicted(path: PathState) -> Point:
        step = jnp.where(lands(path), (goal - path.point.tau) / path.tangent.tau, path.step)
        return jax.tree.map(lambda here, way: here + step * way, path.point, path.tangent)

    def stuck(path: PathState, steps: Any) -> Array:
        return ~((path.step > eps**0.5) | ((path.orientation == 0) & (steps < done + 16)))

    def correct(carry: tuple, status: Status, steps: Array) -> tuple[tuple, Status]:
        path, trial, corrections, last = carry
        landing = lands(path)
        ahead = Point(path.tangent.u.at[:, width:].set(0), path.tangent.tau)
        change, tangent, sign = newton(equations, trial, select(landing, downwards(trial.u), ahead))
        trial, size = jax.tree.map(jnp.add, trial, change), length(change)

        close = size < eps ** (1 / 3)
        settled = close & (~landing | (last < eps ** (1 / 3)))
        onward = (sign * path.orientation >= 0) | (path.step < eps ** (1 / 4))
        accept = settled & onward & (landing | (trial.tau > goal))
        shrinking = (size < jnp.minimum(last / 2, _LARGEST_CORRECTION)) | close
        reject = ~accept & (settled | ~shrinking | (corrections >= _MOST_CORRECTIONS))

        growth = jnp.where(corrections < 3, 2, jnp.where(corrections < 4, 1.2, 0.7))
        step = jnp.where(path.step > 0, jnp.minimum(growth * path.step, _LONGEST_STEP), 0.5)
        unit = jax.tree.map(lambda part: part / length(tangent), tangent)
        advanced = PathState(trial, unit, sign, step.astype(size.dtype))
        path = select(accept, advanced, path._replace(step=path.step / (1 + reject)))
        anew = predicted(path), jnp.int32(0), jnp.full_like(last, jnp.inf)
        carry = path, *select(accept | reject, anew, (trial, corrections + 1, size))
        status = status.unless_decided(accept & landing, CONVERGED)
        return carry, status.unless_decided(stuck(path, steps), STALLED)

    first = path, predicted(path), jnp.int32(0), jnp.full_like(path.step, jnp.inf)
    status = Status.start().unless_decided(stuck(path, done), STALLED)
    (path, *_), status, stats = iterate(correct, first, budget, status=status, done=done)
    return path, Status(status.code, {"iterations": stats.iterations})


def _solve_with_sign(matrix: Float[Array, "n n"], sides: Array) -> tuple[Array, Array]:
    """The solution, and the sign of the determinant. It has no derivative."""

    def solved(matrix: Array, sides: Array) -> tuple[Array, Array]:
        factors, swaps = lu_factor(matrix)
        parity = jnp.where(swaps == jnp.arange(len(swaps)), 1, -1)
        return lu_solve((factors, swaps), sides), (parity * jnp.sign(jnp.diag(factors))).prod()

    if sides.size > matrix.size:
        # LAPACK would wake its threads for so wide a solve, which costs more than a product.
        inverse, sign = _solve_with_sign(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
        return dot(inverse, sides), sign
    return one_at_a_time(solved)(matrix, sides)
