"""Derivatives of an answer that the host found, with its policy held fixed.

The device differentiates one backup, and the host solves the linear system with the policy's chain.
A derivative of higher order goes through the device's own solve.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.implicit import nan_unless
from ..._numerics.xla.boundary import entry_point
from ..._numerics.xla.host_maps import linear_on_host
from ..._numerics.xla.programs import filter_jit
from ...models._host import LongRun, Vector
from ...models._operators import Table, Values
from .._model.model import Model
from .._model.policies import checked_table
from .._model.reading import read_problem
from .._solution import Solution
from .solutions import Answered, Asked


def with_host_derivatives(
    asked: Asked, found: Answered, on_device: Callable[[Any, Any], Solution]
) -> Solution:
    """The solution, differentiable in the problem and the policy that `on_device` takes."""
    inputs, solution = (asked.problem, asked.policy), found.solution
    if not is_traced(inputs):
        return solution
    varying, rest = eqx.partition(inputs, lambda x: is_traced(x) and eqx.is_inexact_array(x))
    rest, names = stop_gradients(rest), ("U", "Q", "value", "gains")[: 3 + asked.average]

    def results(solution: Solution) -> tuple[Array, ...]:
        return tuple(getattr(solution, name) for name in names)

    def whole(varying: Any) -> tuple[Any, Any]:
        problem, policy = eqx.combine(varying, rest)
        return problem, solution.policy if policy is None else policy

    @jax.custom_jvp
    def values(varying: Any) -> tuple[Array, ...]:
        return results(solution)

    @values.defjvp
    @entry_point
    def values_jvp(points: Any, changes: Any) -> Any:
        if is_traced(points):
            return jax.jvp(lambda x: results(on_device(*eqx.combine(x, rest))), points, changes)
        change = _of_gains if asked.average else _of_totals
        if solution.converged:
            return results(solution), change(whole, points[0], changes[0], found)
        # Masks inside could hide the NaN of one side, so both sides carry it, for the two modes.
        changes = change(whole, points[0], nan_unless(solution.converged, changes[0]), found)
        return results(solution), nan_unless(solution.converged, changes)

    fields = dict(zip(names, values(varying), strict=True))
    fields |= {"gain": fields["value"]} if asked.average else {}
    if is_traced(asked.policy):
        fields["policy"] = asked.policy.astype(solution.policy.dtype)  # pyright: ignore[reportOptionalMemberAccess, reportAttributeAccessIssue]
    return dataclasses.replace(solution, **fields)


def _of_totals(whole: Any, point: Any, change: Any, found: Answered) -> tuple[Array, ...]:
    U, Q = found.solution.U, found.solution.Q
    _, pushed = jax.jvp(lambda x: _swept(*whole(x), U), (point,), (change,))
    moved = linear_on_host(found.chain, pushed)  # pyright: ignore[reportArgumentType]
    return moved, *jax.jvp(lambda x, U: _totals(whole(x)[0], U, Q), (point, U), (change, moved))[1]


def _of_gains(whole: Any, point: Any, change: Any, found: Answered) -> tuple[Array, ...]:
    solution: Any = found.solution
    U, gains, run = solution.U, solution.gains, found.chain
    limit, total = (functools.partial(each, run) for each in (_limit, _total))
    _, (drift, pushed) = jax.jvp(lambda x: _drifted(*whole(x), U, gains), (point,), (change,))
    rise, equal = linear_on_host(limit, pushed), np.ptp(np.asarray(gains)) == 0
    if equal:
        moved = linear_on_host(total, pushed)
    else:
        # Where the gains differ, the bias is not unique and its derivative is NaN.
        rise, moved = rise + linear_on_host(total, drift), jnp.zeros_like(U)
    points, changes = (point, U, gains), (change, moved, rise)
    _, (U, Q, gain) = jax.jvp(lambda x, *own: _averages(whole(x)[0], *own), points, changes)
    return *((U, Q) if equal else nan_unless(jnp.bool_(False), (U + rise, Q))), gain, rise


def _limit(run: LongRun, sides: Vector, transposed: bool) -> Vector:
    return (run.shares if transposed else run.gains)(sides)


def _total(run: LongRun, sides: Vector, transposed: bool) -> Vector:
    return run.bias(sides - _limit(run, sides, transposed), transposed)


def _chain(problem: Any, policy: Array) -> Model:
    model, status = read_problem(problem)
    policy = policy.astype(model.R.dtype) if policy.ndim == 2 else policy
    return model.under(checked_table(model, policy, status)[0])


def _finite(U: Values) -> Values:
    """Minus infinity stays out of the arithmetic, where it would make NaN."""
    return jnp.where(jnp.isneginf(U), 0, U)


@filter_jit
def _swept(problem: Any, policy: Array, U: Values) -> Values:
    return _chain(problem, policy).sweep(_finite(U))


@filter_jit
def _totals(problem: Any, U: Values, Q: Table) -> tuple[Table, Array]:
    model, U = read_problem(problem)[0], _finite(U)
    return jnp.where(jnp.isneginf(Q), 0, model.lookahead(U)), model.at_start(U)


@filter_jit
def _drifted(problem: Any, policy: Array, U: Values, gains: Values) -> tuple[Values, Values]:
    chain = _chain(problem, policy)
    return chain.expect(gains)[:, 0], chain.R[:, 0] + chain.expect(U)[:, 0]


@filter_jit
def _averages(problem: Any, U: Values, gains: Values) -> tuple[Values, Table, Array]:
    model = read_problem(problem)[0]
    U -= U[jnp.argmax(model.terminal)]
    return U, model.R + model.expect(U) - gains[:, None], model.at_start(gains)
