"""Derivatives of what policies earn, and of their best mixture, with the policies held fixed.

The device differentiates the equations of the visits, and the host solves their linear systems.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot, stop_gradients
from ..._numerics.implicit import nan_unless, root
from ..._numerics.linear import solve_dominant
from ..._numerics.summation import accurate_dot
from ..._numerics.xla.callbacks import ask_host
from ...models._host import ChainSolver, Choice, LongRun, Vector, read_rows
from ...models._operators import Actions, Values, chosen, rows_of
from .._model.reading import read_problem
from .objectives import Objectives

# A policy's visits to each state. For the average, its share of the steps, and then the total by
# which its visits exceed that share.
Flows = Float[Any, "2 s"]


class Basis(NamedTuple):
    """The members of the best mixture, as `Master` has them.

    Attributes:
        inverse: That of their matrix, in the costs' own units.
        offsets: How much more each costs than the mixture.
        followed: The states where the policy takes each action as often as the mixture does.
        is_plain: Whether its other actions depend on no number.
    """

    actions: Int[Any, "member s"]
    flows: Float[Any, "member 2 s"]
    is_policy: Bool[Any, " member"]
    amounts: Float[Any, " member"]
    inverse: Float[Any, "member member"]
    offsets: Float[Any, "member c"]
    binding: Bool[Any, " c"]
    followed: Bool[Any, " s"]
    is_plain: Bool[Any, ""]

    @classmethod
    def blank(cls, c: int, s: int, dtype: Any) -> "Basis":
        """Zeros, for so many limits and states."""
        shapes = (c + 1, s), (c + 1, 2, s), c + 1, c + 1, (c + 1, c + 1), (c + 1, c), c, s, ()
        types = np.int32, dtype, bool, dtype, dtype, dtype, bool, bool, bool
        return cls(*map(np.zeros, shapes, types))


def flows_of(objectives: Objectives, policy: Choice) -> Flows:
    """The flows of a policy, on the host."""
    start = objectives.model.start
    if not objectives.average:
        return np.stack([objectives.visits_of(policy), np.zeros_like(start)])
    run = LongRun(chain := objectives.rows.take(policy))
    shares = run.shares(start)
    # With one closed class the second has no part in any derivative, and would only add rounding.
    several = np.ptp(chain.components[run.recurrent]) > 0
    return np.stack([shares, several * run.bias(start - shares, transposed=True)])


def visits_and_totals(
    problem: Any, others: Float[Array, "n s a"], actions: Actions, flows: Flows, average: bool
) -> tuple[Values, Float[Array, " objective"]]:
    """A policy's visits and what it earns of each objective, differentiable in all the numbers."""
    model = read_problem(problem)[0]
    chain, fixed = model.under(actions), stop_gradients(problem)

    def later(U: Values) -> Values:
        if average:
            return chain.operator.expect(U)[:, 0]
        return chain.discounts * chain.operator.expect(jnp.where(chain.terminal, 0, U))[:, 0]

    def imbalance(flows: Flows) -> Flows:
        net = [x - jax.linear_transpose(later, x)(x)[0] for x in flows[: 1 + average]]
        if average:
            return jnp.stack([net[0], flows[0] + net[1] - model.start])
        return jnp.stack([net[0] - model.start, flows[1]])

    def solver(_: Any, sides: Flows, transposed: bool) -> Flows:
        solve = functools.partial(_solve, average=average, transposed=transposed)
        return ask_host(solve, sides, fixed, actions, sides)

    visits = root(imbalance, flows, solver)[0]
    paid = jnp.concatenate([chain.R.T, jax.vmap(rows_of, (0, None))(others, actions)[..., 0]])
    return visits, accurate_dot(paid, visits[None])


def of_mixture(inputs: tuple[Any, Array, Array], found: Any, basis: Basis, *, average: bool) -> Any:
    """The policy, value, costs and multipliers that were `found`, as functions of the inputs."""
    (problem, costs, limits), (policy, _, _, multipliers) = inputs, found
    each = functools.partial(visits_and_totals, problem, costs, average=average)
    visits, totals = jax.vmap(each)(basis.actions, basis.flows)
    # Only changes are computed here. The members differ by too little for the model's own type.
    totals, limits = (x - lax.stop_gradient(x) for x in (totals, limits))
    totals, is_policy = jnp.where(basis.is_policy[:, None], totals, 0), basis.is_policy[:, None]
    beyond = jnp.where(is_policy, totals[:, 1:] - limits[None], 0)
    priced = totals[:, 0] - dot(beyond, multipliers)
    matrix = jnp.eye(len(beyond), dtype=beyond.dtype) + dot(basis.inverse[:, 1:], beyond.T)
    amounts = jnp.where(basis.is_policy, solve_dominant(matrix, basis.amounts), 0)
    prices = jnp.where(
        basis.binding, dot(solve_dominant(matrix.T, priced), basis.inverse[:, 1:]), 0
    )
    spent = jnp.where(basis.binding, limits, dot(amounts, basis.offsets + totals[:, 1:]))

    taken = jax.vmap(chosen, (0, None))(basis.actions, policy.shape[1])
    used = ((amounts[:, None] * visits)[..., None] * taken).sum(0)
    followed = basis.followed[:, None] & (used.sum(1, keepdims=True) > 0)
    used /= jnp.where(followed, lax.stop_gradient(used.sum(1, keepdims=True)), 1)
    policy = jnp.where(followed, used / jnp.where(followed, used.sum(1, keepdims=True), 1), policy)
    return nan_unless(basis.is_plain, policy), dot(amounts, priced), spent, prices


@np.errstate(all="ignore")
def _solve(problem: Any, actions: Any, sides: Flows, *, average: bool, transposed: bool) -> Flows:
    """Solve with the Jacobian of `imbalance` on the host; NaN if that cannot be done."""
    model = read_rows(problem, ends=not average)
    if model is None or (shares := model.shares(actions)) is None or np.isnan(sides).any():
        return sides * np.nan
    chain, (first, second) = model.rows.mixed(shares), sides.astype(float)
    try:
        if not average:
            return np.stack([ChainSolver(chain).solve(first, not transposed), second])
        run = LongRun(chain)
        limit = run.gains if transposed else run.shares

        def total(x: Vector) -> Vector:
            return run.bias(x - limit(x), not transposed)

        if transposed:
            rest = first - (part := total(second))
            return np.stack([total(rest), limit(rest) + part])
        shares = total(first) + limit(second)
        return np.stack([shares, total(second - shares)])
    except FloatingPointError:
        return sides * np.nan
