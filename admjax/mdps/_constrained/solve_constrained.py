"""The best policy whose expected costs keep within limits (Altman, 1999).

    maximise value(policy)    subject to    cost_i(policy) <= limit_i

At the right prices, the multipliers, the best policies for `reward - sum_i multiplier_i cost_i`
can be mixed to meet the limits. Column generation finds them with a few ordinary solves.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import is_traced, stop_gradients, to_device
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...core._errors import as_count, as_real, raise_if
from ...core._pytrees import summary
from ...models._checks import Table, as_array, refuse
from .derivatives import of_mixture
from .questions import endless_tables, paid_tables, raise_if_invalid
from .search import Found, blank, message_in, search


class ConstrainedSolution(eqx.Module):
    """The best policy within limits, from the model's start.

    Attributes:
        policy: `probabilities[s, a]`. Where it never goes, it takes the action that is best for
            the reward less the costs at their prices.
        value: What it earns.
        costs: What it spends of each limit, which it meets to within rounding.
        multipliers: The price of each limit: how fast the value grows with it. At a corner, it is
            the price of more.
        error_bound: A true bound on how far `value` is from the optimum, rounding included.
        iterations: The number of ordinary solves.
        converged: Whether there is an answer, within any `tol`.
    """

    policy: Float[Array, "s a"]
    value: Float[Array, ""]
    costs: Float[Array, " c"]
    multipliers: Float[Array, " c"]
    error_bound: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def solve_constrained(
    mdp: FiniteProblem,
    *,
    costs: Table,
    limits: Table,
    average: bool = False,
    tol: ArrayLike | None = None,
    max_iterations: int = 10_000,
    throw: bool = True,
) -> ConstrainedSolution:
    """Maximise the value from the start, subject to `E[sum_t gamma^t costs[c]] <= limits[c]`.

    It runs on the host in float64, by a callback under `jit` and `vmap`. The results are
    differentiable in the model, the costs and the limits. At `gamma=1` every policy must end.

    Args:
        costs: By `[c, s, a]`, or by `[s, a]` for one limit. They add up as rewards do.
        limits: The most of each cost. For a least amount, negate both.
        average: Whether the value and the costs are per step in the long run.
        tol: The `error_bound` to reach. By default it stops within 1e-9 of the value's size.
        max_iterations: A cap on the number of ordinary solves.
        throw: Whether a failure raises. If not, `.converged` is false, and with no answer the
            numbers are NaN.

    Raises:
        RuntimeError: If the limits cannot be met, with the least cost that can be reached. With
            `average`, also if the optimum is not earned by any policy of the state alone.

    Example:
        >>> import admjax as adm
        >>> # Working pays 3 and uses 1 of a budget of 4. Resting pays 1.
        >>> shop = adm.DiscreteMDP([[[1], [1]]], [[3, 1]], 0.9)
        >>> best = adm.mdps.solve_constrained(shop, costs=[[[1, 0]]], limits=[4])
        >>> [round(float(x), 2) for x in (best.value, best.policy[0, 0], best.multipliers[0])]
        [18.0, 0.4, 2.0]
    """
    model = endless_tables(mdp, average)
    tables, bounds, shape = _checked(model, costs, limits)
    goal = np.asarray(np.inf, tables.dtype) if tol is None else as_real("tol", tol, above=0)
    most = np.int32(as_count("max_iterations", max_iterations))
    known = stop_gradients((model, tables, bounds, goal, most))
    on_host = functools.partial(search, average=bool(average), may_compile=not is_traced(known))
    if throw and is_traced(model):
        raise_if_invalid(model)
    if is_traced(known):
        found = ask_host(on_host, blank(tables.shape, tables.dtype), *known)
    else:
        found = on_host(*known)
    if throw:
        raise_if(found.failure[0] > 0, message_in, found.failure)

    results = found[:4]
    if is_traced(model, tables, bounds):
        results = _differentiable((model, tables, bounds), found, bool(average))
    policy, value, spent, multipliers = results
    fields = policy, value, spent.reshape(shape), multipliers.reshape(shape), *found[4:7]
    return ConstrainedSolution(*jax.tree.map(lambda x: to_device(x, x.dtype), fields))


@filter_jit
def _differentiable(inputs: Any, found: Found, average: bool) -> Any:
    expression = functools.partial(of_mixture, average=average)
    return with_derivatives(inputs, found[:4], found.basis, found.converged, expression=expression)


def _checked(model: Any, costs: Table, limits: Table) -> tuple[Array, Array, tuple[int, ...]]:
    """Costs by `[c, s, a]`, limits by `[c]`, and the shape in which those were given."""
    tables, bounds = as_array("costs", costs), as_array("limits", limits)
    pairs, dtype = (model.n_states, model.n_actions), model.gamma.dtype
    if tables.ndim not in (2, 3) or tables.shape[-2:] != pairs or not tables.size:
        raise ValueError(
            f"costs must be by [cost, state, action], with {pairs[0]} states and {pairs[1]} "
            f"actions, not of shape {tables.shape}."
        )
    tables, flat = tables.reshape(-1, *pairs), bounds.reshape(-1)
    if bounds.ndim > 1 or len(flat) != len(tables):
        raise ValueError(
            f"limits must hold one number for each of {len(tables)} costs, not have the shape "
            f"{bounds.shape}."
        )
    refuse(
        ~(abs(flat) <= np.finfo(dtype).max),
        lambda at: f"Limit {at} is {flat[at]:g}, which is not finite in {dtype}.",
    )
    return paid_tables(model, "costs", tables), to_device(flat, dtype), bounds.shape
