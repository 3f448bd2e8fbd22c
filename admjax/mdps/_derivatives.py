"""Derivatives of exact values: the fixed point is differentiated with its policy held fixed."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._numerics.arrays import stop_gradients
from .._numerics.control import run_if
from .._numerics.implicit import (
    Linear,
    LinearSolver,
    nan_unless,
    root,
    series_solve,
    span_of_sizes,
    split_singular,
)
from ._graph import absorbing_states, reaching
from ._kernels import Padded, Table, Values
from ._methods import Method, Soft, can_factorise, factorise
from ._process import PolicyTable, Process, States

# A direct solve costs the cube of the size; past this, the series is faster on most models.
_MOST_FACTORISED = 1024


class Known(NamedTuple):
    """What the solve found out, and the derivative takes as given.

    Attributes:
        barred: The actions that were left out, if there may be no discount.
    """

    policy: PolicyTable
    stopped: States
    converged: Bool[Array, ""]
    barred: Bool[Array, "s a"] | None = None


def values(
    inputs: tuple[Process, Method], found: tuple[Values, Table], known: Known
) -> tuple[Values, Table]:
    """`U` and `Q` as differentiable functions of the process."""
    process, method = inputs

    def without_passers(stopped: States) -> States:
        """A state that rests only because it leads to an absorbing one still has a derivative."""
        chain = stop_gradients(process).under(known.policy)
        absorbing = stopped & absorbing_states(chain)
        return stopped & (absorbing | ~reaching(chain, chain.available, absorbing))

    stopped = known.stopped
    if known.barred is not None:
        process = process.without(known.barred)
        stopped = run_if((stopped & ~process.terminal).any(), without_passers, stopped)
    # Without convergence the linear system may be singular, so it is made trivial.
    stopping = process.stopping(stopped | ~known.converged)
    chain = stopping.under(known.policy)

    def change(U: Values) -> Values:
        if isinstance(method, Soft):
            return U - method.combine(stopping.lookahead(U), stopping)
        return U - chain.sweep(U)

    U = root(change, found[0], _linear_solver(stop_gradients(chain), stop_gradients(found[0])))
    return U, process.lookahead(U)


def gains(
    process: Process, found: tuple[Values, Table, Values], known: Known
) -> tuple[Values, Table, Values]:
    """The bias, its `Q` and the gains as differentiable functions of the process.

    Where the gains differ, the bias is not unique and its derivative is NaN.
    """
    U, _, gains = found
    chain = process.stopping(known.stopped | ~known.converged).under(known.policy)
    equal = jnp.ptp(gains) == 0
    level = jnp.where(equal, gains[0], 0)

    def imbalance(pair: Array) -> Array:
        # Measured from their level, equal gains add nothing when a row's sum is varied.
        gains, U = pair
        drift = gains - level - chain.expect(gains - level)[:, 0]
        return jnp.stack([drift, gains + U - chain.sweep(U)])

    def solver(A: Linear, b: Array, transposed: bool) -> Array:
        """Solve `[[L, 0], [I, L]] x = b`, or its transpose, where `L = I - T` is singular."""

        def L(x: Values) -> Values:
            return A(jnp.stack([x, x]).at[int(not transposed)].set(0))[int(transposed)]

        first, second = b[::-1] if transposed else b
        _, particular = split_singular(L, first, transposed)
        limit, rest = split_singular(L, second - particular, transposed)
        x = jnp.stack([particular + limit, rest])
        return x[::-1] if transposed else x

    gains, U = root(imbalance, jnp.stack([gains, U]), solver)
    U = nan_unless(equal, U - U[jnp.argmax(process.terminal)])
    return U, process.lookahead(U) - gains[:, None], gains


def _linear_solver(chain: Process, U: Values) -> LinearSolver:
    if can_factorise(chain) and len(chain.R) <= _MOST_FACTORISED:
        solve = factorise(chain)
        return lambda _, b, transposed: solve(b, transposed)

    def series(A: Linear, b: Values, transposed: bool) -> Values:
        # A state that is seldom visited still counts if its value is far larger than others.
        return series_solve(A, b, transposed, depth=span_of_sizes(U) if transposed else 1)

    if not (isinstance(chain.kernel, Padded) and chain.kernel.overflow is None):
        return series
    successors, probs = chain.kernel.successors[:, 0], chain.kernel.probs[:, 0]
    weights = jnp.where(chain.terminal[:, None], 0, -chain.gamma * probs)

    def backward(x: Values) -> Values:
        """One scatter, where the transpose of a sweep has one for each column of successors."""
        at = x.at[successors]
        return at.add(weights * x[:, None], mode="promise_in_bounds", wrap_negative_indices=False)

    return lambda A, b, transposed: series(backward if transposed else A, b, transposed)
