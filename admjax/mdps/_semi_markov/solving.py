"""From a semi-Markov model and a user's options to a checked, differentiable solution."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.programs import filter_jit
from ...core import TimedPolicy
from ...core._interfaces import Policy
from ...core._iteration import Status
from ...models import SemiMarkovMDP
from ...models._operators import Scalar, Table, chosen
from .._criteria.base import Settings
from .._model.failures import Code, blank_if_invalid, bound_or_infinity, raise_failure
from .._model.model import PolicyTable
from .._model.policies import as_table, checked_table
from .._model.reading import read_problem
from .._solution import AverageSolution, Solution
from .._solve.options import Options, checked, checked_on_device, settings_of
from . import derivatives
from .ordinary import Found, solved, unsolved


def solve_semi_markov(
    model: SemiMarkovMDP,
    policy: Policy | None = None,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Optimise or, given a policy, evaluate it."""
    if not isinstance(average, bool | np.bool_):
        raise TypeError(f"average must be True or False, not {average!r}.")
    table = None if policy is None else as_table(model._tables, policy)
    if horizon is not None or isinstance(table, TimedPolicy):
        raise ValueError(
            "A semi-Markov model takes no horizon and no TimedPolicy, since they count steps and "
            "not time."
        )
    if np.shape(model.discount_rate) != ():
        raise ValueError("This holds many models. Use batch or jax.vmap.")
    given: dict[str, Any] = {**checked(options)}
    throw = given.pop("throw", True)
    if given.pop("mesh", None) is not None or given.get("trace"):
        raise ValueError("A semi-Markov model is solved on the host, with no mesh and no trace.")
    settings = settings_of(model._tables, None, False, **given)

    weights, status = _checked(model, table, settings)
    inputs = stop_gradients((model, weights, settings, status))
    solve = functools.partial(solved, average=bool(average), may_compile=not is_traced(inputs))
    found = (
        ask_host(solve, unsolved(model, status, jnp), *inputs)
        if is_traced(inputs)
        else solve(*inputs)
    )
    solution, status = _solution(model, table, weights, found, settings.budget.tol, bool(average))
    if throw:
        anytime = settings.budget.max_seconds is not None
        raise_failure(model._tables, status, solution.U.dtype, anytime)
    return solution


def semi_markov_occupancy(model: SemiMarkovMDP, policy: Policy, **options: Any) -> Table:
    """The value is linear in the rewards. At a cost per step, counts that diverge are an error."""

    def value(rewards: Table) -> Array:
        paying = eqx.tree_at(lambda it: it._tables.rewards, model, rewards)
        return solve_semi_markov(paying, policy, **options).value

    return jax.grad(value)(jnp.full_like(model.durations, -1))


@filter_jit
def _checked(
    model: SemiMarkovMDP, policy: PolicyTable | None, settings: Settings
) -> tuple[Table | None, Status]:
    """The probabilities of the policy's actions, and a code if the question is not valid."""
    read, status = read_problem(stop_gradients(model._tables))
    rate, durations = stop_gradients((model.discount_rate, model.durations))
    is_rate = (rate >= 0) & (rate < jnp.inf)
    status = status.unless_decided(~is_rate, Code.BAD_GAMMA, number=jnp.exp(-rate))
    faults = model.mask & ~model.terminal[:, None] & ~((durations > 0) & (durations < jnp.inf))
    state, action = jnp.unravel_index(jnp.argmax(faults), faults.shape)
    status = status.unless_decided(faults.any(), Code.BAD_DURATION, state=state, action=action)
    _, status = checked_on_device(read, settings, status)
    if policy is None:
        return None, status
    policy, status = checked_table(read, policy, status)
    weights = chosen(policy, model.n_actions) if policy.ndim == 1 else policy
    first = chosen(jnp.argmax(model.mask, 1), model.n_actions)
    return jnp.where(model.terminal[:, None], first, weights).astype(rate.dtype), status


@filter_jit
def _solution(
    model: SemiMarkovMDP,
    policy: PolicyTable | None,
    weights: Table | None,
    found: Found,
    tol: Scalar | None,
    average: bool,
) -> tuple[Solution, Status]:
    status, read = found.status, read_problem(model._tables)[0]
    if weights is None:
        weights = chosen(found.actions, model.n_actions).astype(found.U.dtype)
    # Minus infinity stays out of the arithmetic, where it would make NaN.
    lost = jnp.isneginf(found.U)
    values = jnp.where(lost, 0, found.U), found.Q, *[found.gains] * average

    def expression(inputs: tuple[SemiMarkovMDP, Table], values: Any, known: Any) -> Any:
        equations: Any = derivatives.average if average else derivatives.discounted
        return equations(inputs[0], values, derivatives.Known(inputs[1], *known))

    scale = stop_gradients(read.at_start(abs(found.gains if average else values[0])))
    bound = found.error_bound + read.start_rounding * scale
    if tol is not None:
        status = status.revoked_if(
            jnp.isfinite(bound) & (bound > tol), Code.IMPRECISE, number=bound
        )
    known, values = (
        (found.stops, found.remainders, found.has_bias),
        blank_if_invalid(status, values),
    )
    U, Q, *gains = with_derivatives(
        (model, weights), values, known, status.converged, expression=expression
    )
    by_state = gains[0] if average else U
    value = jnp.where((lost & (model.start > 0)).any(), -jnp.inf, read.at_start(by_state))
    fields = {
        "U": jnp.where(lost, -jnp.inf, U),
        "Q": jnp.where(jnp.isneginf(found.Q), -jnp.inf, Q),
        "policy": found.actions if policy is None else policy,
        "value": value,
        "error_bound": bound_or_infinity(status, bound),
        "residual": found.residual,
        "iterations": found.iterations,
        "converged": status.converged,
        "trace": None,
    }
    if average:
        return AverageSolution(**fields, gain=value, gains=by_state), status
    return Solution(**fields), status
