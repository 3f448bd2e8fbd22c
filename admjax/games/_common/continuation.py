"""Following a curve of solutions of equations that come in one block for each state.

A state's unknowns are a number for each action of each player, then each player's value. States
meet only through the values, so a Newton step eliminates each state's block and leaves one dense
system in the values alone. Only their differences matter to the players, so each is counted from
an anchor's, which keeps them small when the discount is near 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics import implicit
from ..._numerics.arrays import dot
from ..._numerics.control import select
from ..._numerics.xla.batching import one_at_a_time
from .tables import Profile, Tables, action_values, stage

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
    iterations: Int[Array, ""]
    arrived: Bool[Array, ""]


def downwards(u: Unknowns) -> Point:
    """The direction in which only `tau` falls."""
    return Point(jnp.zeros_like(u), -jnp.ones((), u.dtype))


def start_path(u: Unknowns, tau: ArrayLike) -> PathState:
    """Stand near the curve, facing falling `tau`."""
    zero = jnp.zeros((), u.dtype)
    return PathState(Point(u, zero + tau), downwards(u), zero, zero, jnp.int32(0), jnp.bool_(False))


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
    equations: Equations, walk: PathState, goal: ArrayLike, max_iterations: ArrayLike
) -> PathState:
    """Predict along the tangent and correct by Newton's method, until `tau` falls to `goal`.

    The curve may turn back on the way. A step that lands on another part of it flips the
    determinant, and is taken again, shorter. A flip that a tiny step keeps is a branching point.
    """
    width, eps = sum(equations.tables.n_actions), jnp.finfo(walk.step.dtype).eps

    def length(direction: Point) -> Array:
        # The values follow from the rest, so they do not count.
        return jnp.maximum(abs(direction.u[:, :width]).max(), abs(direction.tau))

    def lands(walk: PathState) -> Array:
        return walk.point.tau + walk.step * walk.tangent.tau <= goal

    def predicted(walk: PathState) -> Point:
        step = jnp.where(lands(walk), (goal - walk.point.tau) / walk.tangent.tau, walk.step)
        return jax.tree.map(lambda here, way: here + step * way, walk.point, walk.tangent)

    def iterate(
        carry: tuple[PathState, Point, Array, Array],
    ) -> tuple[PathState, Point, Array, Array]:
        walk, trial, corrections, last = carry
        landing = lands(walk)
        ahead = Point(walk.tangent.u.at[:, width:].set(0), walk.tangent.tau)
        change, tangent, sign = newton(equations, trial, select(landing, downwards(trial.u), ahead))
        trial, size = jax.tree.map(jnp.add, trial, change), length(change)

        close = size < eps ** (1 / 3)
        settled = close & (~landing | (last < eps ** (1 / 3)))
        onward = (sign * walk.orientation >= 0) | (walk.step < eps ** (1 / 4))
        accept = settled & onward & (landing | (trial.tau > goal))
        shrinking = (size < jnp.minimum(last / 2, _LARGEST_CORRECTION)) | close
        reject = ~accept & (settled | ~shrinking | (corrections >= _MOST_CORRECTIONS))

        growth = jnp.where(corrections < 3, 2, jnp.where(corrections < 4, 1.2, 0.7))
        step = jnp.where(walk.step > 0, jnp.minimum(growth * walk.step, _LONGEST_STEP), 0.5)
        unit = jax.tree.map(lambda part: part / length(tangent), tangent)
        advanced = PathState(trial, unit, sign, step.astype(size.dtype), walk.iterations, landing)
        walk = select(accept, advanced, walk._replace(step=walk.step / (1 + reject)))
        walk = walk._replace(iterations=walk.iterations + 1)
        anew = predicted(walk), jnp.int32(0), jnp.full_like(last, jnp.inf)
        return walk, *select(accept | reject, anew, (trial, corrections + 1, size))

    def going(carry: tuple[PathState, Point, Array, Array]) -> Array:
        walk = carry[0]
        moving = (walk.step > eps**0.5) | ((walk.orientation == 0) & (walk.iterations < began + 16))
        return ~walk.arrived & moving & (walk.iterations < max_iterations)

    walk, began = walk._replace(arrived=jnp.bool_(False)), walk.iterations
    first = walk, predicted(walk), jnp.int32(0), jnp.full_like(walk.step, jnp.inf)
    return lax.while_loop(going, iterate, first)[0]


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
