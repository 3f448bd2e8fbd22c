"""Derivatives of an answer that the host found, with its policy held fixed.

The device differentiates one backup, and the host solves the linear system with the policy's chain.
A derivative of higher order goes through the device's own solve.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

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


def tangent_of(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A compiled function from the arguments and their steps to the change in the result."""

    def tangent(points: PyTree, steps: PyTree) -> PyTree:
        results, changes = eqx.filter_jvp(function, points, steps)
        # Equinox gives `None` for a result that no step reaches.
        return jax.tree.map(lambda x, dx: jnp.zeros_like(x) if dx is None else dx, results, changes)

    return filter_jit(tangent)


def with_first_derivative(
    inputs: tuple[Any, Any],
    found: PyTree,
    change: Callable[..., PyTree],
    on_device: Callable[..., PyTree],
) -> PyTree:
    """`found`, which is `on_device(problem, policy)`, made differentiable in those two `inputs`.

    `change(inputs, steps)` is its change. A step is `None` for whatever does not vary.
    """
    if not is_traced(inputs):
        return found
    varying, rest = eqx.partition(inputs, lambda x: is_traced(x) and eqx.is_inexact_array(x))
    whole = functools.partial(eqx.combine, stop_gradients(rest))

    @entry_point
    def rule(points: Any, steps: Any) -> Any:
        if is_traced(points):
            return jax.jvp(lambda x: on_device(*whole(x)), points, steps)
        return found, change(whole(*points), *steps)

    values = jax.custom_jvp(lambda varying: found)
    values.defjvp(rule)
    return values(varying)


def with_host_derivatives(
    asked: Asked, found: Answered, on_device: Callable[[Any, Any], Solution]
) -> Solution:
    """The solution, differentiable in the problem and the policy that `on_device` takes."""
    inputs, solution = (asked.problem, asked.policy), found.solution
    if not is_traced(inputs):
        return solution
    names = ("U", "Q", "value", "gains")[: 3 + asked.average]
    results = operator.attrgetter(*names)

    def change(inputs: tuple[Any, Any], step: tuple[Any, Any]) -> tuple[Array, ...]:
        followed = inputs[0], solution.policy if inputs[1] is None else inputs[1]
        rule = functools.partial(_of_gains if asked.average else _of_totals, found, followed)
        if converged := solution.converged:
            return rule(step)
        # Masks inside could hide the NaN of one side, so both sides carry it, for the two modes.
        return nan_unless(converged, rule(nan_unless(converged, step)))

    values = with_first_derivative(
        inputs, results(solution), change, lambda *x: results(on_device(*x))
    )
    fields: dict[str, Any] = dict(zip(names, values, strict=True))
    fields |= {"gain": fields["value"]} if asked.average else {}
    if is_traced(asked.policy):
        fields["policy"] = jnp.asarray(asked.policy, solution.policy.dtype)  # pyright: ignore[reportAttributeAccessIssue]
    return dataclasses.replace(solution, **fields)


def _of_totals(found: Answered, inputs: Any, step: Any) -> tuple[Array, ...]:
    U, Q = found.solution.U, found.solution.Q
    moved = linear_on_host(found.chain, _swept((*inputs, U), (*step, None)))  # pyright: ignore[reportArgumentType]
    return moved, *_totals((inputs[0], U, Q), (step[0], moved, None))


def _of_gains(found: Answered, inputs: Any, step: Any) -> tuple[Array, ...]:
    solution: Any = found.solution
    U, gains, run = solution.U, solution.gains, cast(LongRun, found.chain)
    mean, total = (functools.partial(each, run) for each in (limit, deviation))
    drift, pushed = _drifted((*inputs, U, gains), (*step, None, None))
    rise, equal = linear_on_host(mean, pushed), np.ptp(np.asarray(gains)) == 0
    if equal:
        moved = linear_on_host(total, pushed)
    else:
        # Where the gains differ, the bias is not unique and its derivative is NaN.
        rise += linear_on_host(total, drift)
        moved = rise
    U, Q, gain = _averages((inputs[0], U, gains), (step[0], moved, rise))
    return *((U, Q) if equal else nan_unless(jnp.bool_(False), (U, Q))), gain, rise


def limit(run: LongRun, sides: Vector, transposed: bool) -> Vector:
    """The product with the chain's limiting matrix."""
    return (run.shares if transposed else run.gains)(sides)


def deviation(run: LongRun, sides: Vector, transposed: bool) -> Vector:
    """The product with the sum of the differences between the chain's powers and their limit."""
    return run.bias(sides - limit(run, sides, transposed), transposed)


def policy_and_model(problem: Any, policy: Array) -> tuple[Array, Model]:
    """As a solve on the device would read them."""
    model, status = read_problem(problem)
    policy = policy.astype(model.R.dtype) if policy.ndim == 2 else policy
    return checked_table(model, policy, status)[0], model


def _chain(problem: Any, policy: Array) -> Model:
    policy, model = policy_and_model(problem, policy)
    return model.under(policy)


def _finite(U: Values) -> Values:
    """Minus infinity stays out of the arithmetic, where it would make NaN."""
    return jnp.where(jnp.isneginf(U), 0, U)


@tangent_of
def _swept(problem: Any, policy: Array, U: Values) -> Values:
    return _chain(problem, policy).sweep(_finite(U))


@tangent_of
def _totals(problem: Any, U: Values, Q: Table) -> tuple[Table, Array]:
    model, U = read_problem(problem)[0], _finite(U)
    return jnp.where(jnp.isneginf(Q), 0, model.lookahead(U)), model.at_start(U)


@tangent_of
def _drifted(problem: Any, policy: Array, U: Values, gains: Values) -> tuple[Values, Values]:
    chain = _chain(problem, policy)
    return chain.expect(gains)[:, 0], chain.R[:, 0] + chain.expect(U)[:, 0]


@tangent_of
def _averages(problem: Any, U: Values, gains: Values) -> tuple[Values, Table, Array]:
    model = read_problem(problem)[0]
    U -= U[jnp.argmax(model.terminal)]
    return U, model.R + model.expect(U) - gains[:, None], model.at_start(gains)
