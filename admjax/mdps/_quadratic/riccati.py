"""The Riccati recursion: a step, a number of them, or their limit, each with its error.

An error is a matrix `slack` with `-slack <= V - V_true <= slack` as quadratic forms.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics import implicit
from ..._numerics.arrays import dot, stop_gradients, unit_roundoff
from ..._numerics.linear import pseudo_inverse
from ..._numerics.triangles import symmetric
from ..._numerics.xla.batching import one_at_a_time
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models import LinearQuadratic
from ...models._continuous import Matrix

Scalar = Float[Array, ""]


class Riccati(NamedTuple):
    """The parts of a model that its recursion reads, with the rewards made symmetric."""

    Ts: Matrix
    Ta: Matrix
    Rs: Matrix
    Ra: Matrix
    gamma: Scalar

    @classmethod
    def of(cls, model: LinearQuadratic, gamma: Scalar) -> "Riccati":
        return cls(model.Ts, model.Ta, symmetric(model.Rs), symmetric(model.Ra), gamma)

    def backup(self, V: Matrix, L: Matrix | None) -> tuple[Matrix, Matrix]:
        """The value with one more step, and its gain: the best one, unless `L` is given."""
        if L is None:
            L = self.gamma * _product(self._inverse_cost(V), self.Ta.T, V, self.Ts)
        later = _congruence(V, self._closed_loop(L))
        return symmetric(self.Rs + _congruence(self.Ra, L) + self.gamma * later), L

    def steps(
        self, L: Array | None, horizon: int, noise: Matrix, action_noise_cost: Scalar
    ) -> tuple[Matrix, Matrix, Array, Float[Array, "2"]]:
        """`V`, its slack, each step's gain, and the noise's cost with its error."""

        def step(carry: tuple[Array, ...], given: Matrix | None) -> tuple[Any, Matrix]:
            V, slack, offsets = carry
            earlier, gain = self.backup(V, given)
            added = jnp.stack([(noise * V).sum(), (noise * slack).sum()])
            offsets = (self.gamma * (offsets + added)).at[0].add(action_noise_cost)
            fixed, V, fixed_gain = stop_gradients((self, V, gain))
            linear, rest = fixed._slack_after(V, fixed_gain, slack, optimal=given is None)
            return (earlier, linear + rest, offsets), gain

        if L is not None:
            L = L[:horizon] if L.ndim == 3 else jnp.broadcast_to(L, (horizon, *L.shape))
        zero = jnp.zeros_like(self.Rs)
        first = zero, zero, jnp.zeros(2, zero.dtype)
        (V, slack, offsets), gains = lax.scan(step, first, L, length=horizon, reverse=True)
        return V, slack, gains, offsets

    def limit(self, L: Matrix | None) -> tuple[Matrix, Matrix, Matrix, Bool[Array, ""]]:
        """`V` with no end, its slack, the gain, and whether the recursion settled."""
        fixed, given = stop_gradients((self, L))
        # After as many steps as the state has parts, all that can ever be paid for has been.
        V = lax.fori_loop(
            0, len(self.Rs), lambda _, V: fixed.backup(V, given)[0], jnp.zeros_like(self.Rs)
        )
        # A part that costs nothing may grow without harm, and must not overflow the doubling.
        paid = jnp.outer(jnp.diag(V) != 0, jnp.diag(V) != 0)
        root = jnp.sqrt(fixed.gamma)
        earlier, gain = fixed.backup(V, given)
        reach = fixed.gamma * _congruence(fixed._inverse_cost(V), fixed.Ta.T) if L is None else None
        rest, settled = _doubling_limit(paid * root * fixed._closed_loop(gain), earlier - V, reach)
        V += rest

        earlier, gain = fixed.backup(V, given)
        closed = root * fixed._closed_loop(gain)
        # Each step adds at most `each`, and twice their sum leaves room for second-order terms.
        each = paid * _diagonal_bound(abs(earlier - V), abs(jnp.diag(V)))
        each += paid * fixed._slack_after(V, gain, jnp.zeros_like(V), optimal=L is None)[1]
        slack, bounded = _doubling_limit(paid * closed, 2 * each, None)
        rest = fixed._slack_after(V, gain, slack, optimal=L is None)[1]
        bounded &= (jnp.diag(paid * rest) <= 2 * jnp.diag(each)).all()

        def solve(_: Any, b: Matrix, transposed: bool) -> Matrix:
            A = paid * (closed.T if transposed else closed)
            total, found = _doubling_limit(A, symmetric(b), None)
            return jnp.where(found, symmetric(b) - b - total, jnp.nan)

        V = implicit.root(lambda V: self.backup(symmetric(V), L)[0] - V, V, solve)
        return V, jnp.where(bounded, slack, jnp.inf), self.backup(V, L)[1], settled

    def _closed_loop(self, L: Matrix) -> Matrix:
        return self.Ts + dot(self.Ta, L)

    def _inverse_cost(self, V: Matrix) -> Matrix:
        """The inverse of the action's cost. An action that changes nothing is left at 0."""
        return _inverse(self._cost(V))

    def _cost(self, V: Matrix) -> Matrix:
        return -symmetric(self.Ra + self.gamma * _congruence(V, self.Ta))

    def _slack_after(
        self, V: Matrix, L: Matrix, slack: Matrix, optimal: bool
    ) -> tuple[Matrix, Matrix]:
        """The slack after a backup: what the old one becomes, and what the step adds to it."""
        closed, n, m = self._closed_loop(L), *self.Ta.shape
        size = abs(self.Ts) + dot(abs(self.Ta), abs(L))
        rounding = abs(self.Rs) + _congruence(abs(self.Ra), abs(L)) + _congruence(abs(V), size)
        added = (2 * (n + m) + 8) * unit_roundoff(V.dtype) * rounding
        if optimal:
            # The best gain for the true value differs from L, which gains this much at most.
            inverse_cost, pull = self._inverse_cost(V), self.gamma * self.Ta.T
            slope = abs(dot(self.Ra, L) + _product(pull, V, closed))
            slope += abs(_product(pull, slack, closed))
            added += 2 * _congruence(abs(inverse_cost), slope)
            softening = (inverse_cost * _product(pull, slack, self.Ta)).sum()
            # An action with a cost of its own is never idle, though rounding may hide that.
            rank = (inverse_cost * self._cost(V)).sum() + 0.5
            sound = (softening <= 0.5) & (rank > (_inverse(-self.Ra) * -self.Ra).sum())
            added = jnp.where(sound, added, jnp.inf)
        return self.gamma * _congruence(slack, closed), _diagonal_bound(added, jnp.diag(rounding))


def _diagonal_bound(sizes: Matrix, weights: Float[Array, " n"]) -> Matrix:
    """A diagonal form above every symmetric one whose entries are within `sizes`.

    Any positive weights give one. With those of `V`, it does not depend on the state's units.
    """
    roots = jnp.sqrt(jnp.where(weights > 0, weights, 1))
    return jnp.diag(roots * (sizes / roots[None]).sum(1))


def _inverse(cost: Matrix) -> Matrix:
    # With a unit diagonal, the cut-off for singularity does not depend on the actions' units.
    diagonal = jnp.diag(stop_gradients(cost))
    scale = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scale = jnp.outer(scale, scale)
    return scale * pseudo_inverse(scale * cost, hermitian=True)


def _doubling_limit(
    A: Matrix, first: Matrix, reach: Matrix | None
) -> tuple[Matrix, Bool[Array, ""]]:
    """The limit of `X = first + A'X (I - reach X)^-1 A` from 0, and whether it has one.

    Each round doubles the number of steps that it stands for.
    """
    precision = jnp.finfo(A.dtype)

    def double(carry: tuple[Any, ...], status: Status, _: Array) -> tuple[Any, Status]:
        A, X, reach = carry
        steered = A
        if reach is not None:
            # In units that give `X` a unit diagonal, the pivots suit every part of the state.
            units = jnp.sqrt(abs(jnp.diag(X)))
            units = jnp.where(units > 0, units, 1)[:, None]
            system = jnp.eye(len(A), dtype=A.dtype) - dot(reach, X) * (units / units.T)
            both = one_at_a_time(jnp.linalg.solve)(system, units * jnp.hstack([A, reach]))
            steered, narrowed = jnp.hsplit(both / units, 2)
            reach += symmetric(_congruence(narrowed, A.T))
        added = symmetric(_product(A.T, X, steered))
        X += added
        sizes = jnp.sqrt(abs(jnp.diag(X)))
        settled = (abs(added) <= precision.eps * (abs(X) + jnp.outer(sizes, sizes))).all()
        return (dot(A, steered), X, reach), status.unless_decided(settled, CONVERGED)

    # Any more rounds, and rounding alone could make a sum that grows for ever seem to settle.
    budget = Budget(max_iterations=precision.nmant - 3)
    (_, X, _), status, _ = iterate(double, (A, first, reach), budget)
    return X, status.converged & jnp.isfinite(X).all()


def _congruence(middle: Matrix, side: Matrix) -> Matrix:
    return _product(side.T, middle, side)


def _product(*matrices: Matrix) -> Matrix:
    return functools.reduce(dot, matrices)
