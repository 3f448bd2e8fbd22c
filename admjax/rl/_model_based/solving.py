"""Solving a small dense model inside a learner's loop.

A few sweeps from the last values usually settle it. Where they do not, policy iteration gives the
exact answer, however slowly the chain mixes. All of it is plain arithmetic, so that the loop
around it can compile whole. The `fixed_point` of `mdps` calls LAPACK, which also loses digits at a
discount next to 1.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from ..._numerics.arrays import dot, unit_roundoff
from ..._numerics.control import run_if, select
from ..._numerics.shapes import chex
from ..._numerics.slices import read, write
from ..._numerics.xla.one_kernel import LARGEST_REDUCTION
from ...core._iteration import CONVERGED, Budget, Status, iterate
from .._exploration import masked
from .._schedules import Scalar
from .._tabular import Table

Values = Float[Array, " s"]
Dynamics = Float[Array, "s a s"]
Chain = Float[Array, "s s"]

# Sweeps aim for the first share of what each state can reach. Rounding may leave the second.
_ACCURACY, _WORST_ACCURACY = 1e-6, 1e-4
# Every state is given this chance of reaching the others, so that one gain holds for all.
_LEAST_MIXING = 1e-12


def expect(T: Float[Array, "*rows s"], U: Values) -> Float[Array, "*rows"]:
    """`T @ U`. A small one is written out, so that the loop around it can compile whole."""
    if T.size > LARGEST_REDUCTION:
        return dot(T, U)
    return (T * U.reshape((1,) * (T.ndim - 1) + U.shape)).sum(-1)


def discounted_values(
    T: Dynamics,
    R: Table,
    ending: Table,
    mask: Bool[Array, "s a"],
    gamma: Scalar,
    U: Values,
    unchanged: ArrayLike = False,
) -> Values:
    """The optimal values, each accurate on the scale of what its state can reach.

    `ending` is what each row of `T` lacks to 1, which its sum would give too roughly. The model
    is `unchanged` if `U` was found for this very one.
    """
    chex.assert_shape([R, ending, mask], T.shape[:2])
    tol = jnp.maximum(_ACCURACY * (1 - gamma), 4 * unit_roundoff(U.dtype))

    def sweep(before: Values, status: Status, _: Array) -> tuple[Values, Status]:
        after = masked(R + gamma * expect(T, before), mask).max(1)
        close = (abs(after - before) <= tol * abs(after)).all()
        return jnp.where(close & unchanged, before, after), status.unless_decided(close, CONVERGED)

    def exact(U: Values) -> Values:
        onward, leak = gamma * T, 1 - gamma + gamma * ending
        return _policy_iteration(lambda _: onward, R, leak, mask, U, _total_rewards)[0]

    # With a discount next to 1, values that have stopped moving may still be far off.
    U, status, _ = iterate(sweep, U, _sweep_budget(U))
    accurate = status.converged & (unchanged | (tol <= _WORST_ACCURACY * (1 - gamma)))
    return run_if(~accurate, exact, U)


def relative_values(
    dynamics: Callable[[Values], Dynamics],
    R: Table,
    mask: Bool[Array, "s a"],
    U: Values,
    tol: ArrayLike,
) -> Values:
    """Relative values whose greedy policy is within `tol` of the best gain. The least is 0.

    `dynamics` gives the best rows for some values, as in extended value iteration.
    """

    def sweep(before: Values, status: Status, _: Array) -> tuple[Values, Status]:
        after = masked(R + expect(dynamics(before), before), mask).max(1)
        # Large values can stop moving by rounding alone.
        noise = 4 * unit_roundoff(U.dtype) * abs(after).max()
        close = jnp.ptp(after - before) + noise < tol
        return after - after.min(), status.unless_decided(close, CONVERGED)

    U, status, _ = iterate(sweep, U, _sweep_budget(U))
    return run_if(status.failed, lambda U: exact_relative_values(dynamics, R, mask, U)[0], U)


def exact_relative_values(
    dynamics: Callable[[Values], Dynamics], R: Table, mask: Bool[Array, "s a"], U: Values
) -> tuple[Values, Table]:
    """The optimal relative values, and each action's advantage, which keeps more digits."""
    U, advantages = _policy_iteration(
        lambda U: dynamics(U) + _LEAST_MIXING / len(U), R, jnp.zeros_like(R), mask, U, _biases
    )
    return U - U.min(), advantages


def _sweep_budget(U: Values) -> Budget:
    """As many sweeps as cost about as much as the exact answer, which then takes over."""
    return Budget(max_iterations=16 + 2 * len(U))


def _policy_iteration(
    dynamics: Callable[[Values], Dynamics],
    R: Table,
    leak: Table,
    mask: Bool[Array, "s a"],
    U: Values,
    evaluate: Callable[[Chain, Values, Values], tuple[Values, Array]],
) -> tuple[Values, Table]:
    """The values and advantages. `evaluate` gives a chain's values and gain."""
    actions = jnp.arange(R.shape[1])[None]

    def best_rows(scores: Table, T: Dynamics) -> tuple[Array, ...]:
        """Each state's chosen action as a table of its own: its row, leak and reward."""
        best = actions == masked(scores, mask).argmax(1)[:, None]
        tables = T, leak[..., None], R[..., None]
        return tuple(jnp.where(best[..., None], x, 0).sum(1, keepdims=True) for x in tables)

    def change(T: Dynamics, leak: Table, U: Values, size: Callable = lambda x: x) -> Table:
        """`T @ U - U` by differences, which keep their digits beside large values."""
        return (T * size(U[None] - U[:, None])[:, None]).sum(-1) + size(-leak * U[:, None])

    def improve(state: tuple, status: Status, iteration: Array) -> tuple[tuple, Status]:
        rows, U, _ = state
        P, own_leak, r = rows[0], rows[1][..., 0], rows[2][..., 0]

        def refine(_: Array, parts: tuple) -> tuple:
            # The second pass solves for what rounding kept out of the first one's values.
            _, latest, gain, residual = parts
            more, extra = evaluate(P[:, 0], own_leak[:, 0], residual[:, 0])
            return latest, more, gain + extra, residual - extra + change(P, own_leak, more)

        U, fine, gain, _ = lax.fori_loop(0, 2, refine, (U, U, zero, r))
        T = dynamics(U + fine)
        advantages = R - gain + change(T, leak, U) + change(T, leak, fine)
        sizes = abs(R) + change(T, leak, U, abs) + abs(r) + change(P, own_leak, U, abs)
        # Should rounding ever lead round a cycle of tied policies, the growing slack ends it.
        doublings = (iteration - 1) // (32 + 2 * len(U))
        slack = 4 * unit_roundoff(U.dtype) * 2 ** doublings.astype(U.dtype)
        margins = masked(advantages - slack * sizes, mask)
        better = margins.max(1) > 0
        rows = select(better[:, None, None], best_rows(margins, T), rows)
        status = status.unless_decided(~better.any(), CONVERGED)
        return (rows, U + fine, masked(advantages, mask)), status

    T, zero = dynamics(U), jnp.zeros((), U.dtype)
    return iterate(improve, (best_rows(R + expect(T, U), T), U, R), Budget())[0][1:]


def _total_rewards(P: Chain, leak: Values, r: Values) -> tuple[Values, Array]:
    table = jnp.column_stack([P, leak, r])
    table = lax.fori_loop(0, len(r), lambda k, old: _eliminate_state(old, k, len(r) + 1), table)
    return table[:, -1], jnp.zeros((), r.dtype)


def _biases(P: Chain, leak: Values, r: Values) -> tuple[Values, Array]:
    """From the reward and time until the state that is left most slowly, which is soon reached."""
    states = jnp.arange(len(r))

    def eliminate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, left = carry
        exits = jnp.where(states[:, None] == states[None], 0, table[:, :-2]).sum(1)
        state = jnp.where(left, exits / table[:, -2], -1).argmax()
        return _eliminate_state(table, state, len(r)), left & (states != state)

    first = jnp.column_stack([P, jnp.ones_like(r), r]), jnp.ones(len(r), bool)
    table, last = lax.fori_loop(0, len(r) - 1, eliminate, first)
    time, reward = read(table, last.argmax())[-2:]
    gain = reward / time
    return jnp.where(last, 0, table[:, -1] - gain * table[:, -2]), gain


def _eliminate_state(table: Float[Array, "s column"], state: Array, chances: int) -> Array:
    """The chain in which whatever led to `state` goes on to where that leads.

    The first columns are `chances`, and the others amounts gathered on the way. Nothing is
    subtracted, so small chances keep their digits (Grassmann, Taksar and Heyman, 1985).
    """
    here = jnp.arange(table.shape[1]) == state
    row = jnp.where(here, 0, read(table, state))
    row /= row[:chances].sum()
    arrivals = lax.dynamic_index_in_dim(table, state, 1, allow_negative_indices=False)
    return write(jnp.where(here[None], 0, table + arrivals * row[None]), (state,), row)
