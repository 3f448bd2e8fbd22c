"""Running a traced program again, operation by operation, with changes to some of its loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, Bool, Int, PyTree

from ..slices import item
from .barriers import at_most_once
from .survey import runs_once

PLAIN_CALLS = "jit", "closed_call", "eval_jaxpr"
# These have rules of their own, which no longer matter once all transformations are done.
CALLS = *PLAIN_CALLS, "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2"

# Runs a loop's body on its inputs, and updates what the caller has added to the carry.
Trip = Callable[[ClosedJaxpr, list[Any], PyTree], tuple[list[Any], PyTree]]
# Whether to go on, from the number of trips made and that addition.
Test = Callable[[Int[Array, ""], PyTree], Bool[Array, ""]]


def evaluate(
    program: ClosedJaxpr,
    inputs: Sequence[Any],
    rule: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
) -> list[Any]:
    """The program's outputs, where `rule(equation, operands)` gives those of each operation."""
    jaxpr = program.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *inputs), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = rule(equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def unchanged(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def callee(equation: JaxprEqn) -> ClosedJaxpr:
    """The program that one of `CALLS` runs."""
    params = equation.params
    inner = params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    return inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())


def redo_while(
    equation: JaxprEqn, operands: list[Any], trip: Trip, added: PyTree, test: Test | None
) -> tuple[list[Any], PyTree]:
    """The results of a `while` that also carries `added`, and also ends when `test` fails."""
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    own = params["cond_jaxpr"]

    def due(carry: list[Any]) -> Bool[Array, "*member"]:
        return eval_jaxpr(own.jaxpr, own.consts, *operands[:middle], *carry)[0]

    def body(state: tuple[Array, list[Any], PyTree]) -> tuple[Array, list[Any], PyTree]:
        count, old, added = state
        new, added = trip(params["body_jaxpr"], [*operands[middle:end], *old], added)
        if axes := range(len(own.out_avals[0].shape)):
            # Under `vmap`, the members that have finished keep their values.
            going = due(old)
            masks = [lax.broadcast_in_dim(going, jnp.shape(x), axes) for x in old]
            new = list(map(lax.select, masks, new, old))
        return count + 1, new, added

    def proceed(state: tuple[Array, list[Any], PyTree]) -> Bool[Array, ""]:
        going = jnp.any(due(state[1]))
        return going & test(state[0], state[2]) if test else going

    first = jnp.int32(0), operands[end:], added
    if runs_once(equation):
        # XLA must still see that there is at most one trip, or it would move rare work out.
        return at_most_once(
            jnp.any(due(first[1])), lambda old: body((first[0], *old))[1:], first[1:]
        )
    return lax.while_loop(proceed, body, first)[1:]


def redo_scan(
    equation: JaxprEqn, operands: list[Any], trip: Trip, added: PyTree, test: Test | None
) -> tuple[list[Any], PyTree]:
    """The same for a `scan`. With a `test` it becomes a `while`, with no reverse derivative."""
    params = equation.params
    if "ft_in" in params:  # from JAX 0.12
        shared, carried, _ = (len(list(part)) for part in params["ft_in"].update(operands).unpack())
    else:
        shared, carried = params["num_consts"], params["num_carry"]
    length, reverse = params["length"], params["reverse"]
    first, rows = (operands[shared : shared + carried], added), operands[shared + carried :]

    def step(carry: tuple[list[Any], PyTree], row: list[Any]) -> tuple[Any, list[Any]]:
        results, added = trip(params["jaxpr"], [*operands[:shared], *carry[0], *row], carry[1])
        return (results[:carried], added), results[carried:]

    if test is None:
        (last, added), kept = lax.scan(step, first, rows, length, reverse, params["unroll"])
        return [*last, *kept], added

    def body(state: tuple[Array, Any, list[Any]]) -> tuple[Array, Any, list[Any]]:
        count, carry, kept = state
        at = length - 1 - count if reverse else count
        carry, outputs = step(carry, [item(row, at) for row in rows])
        put = functools.partial(
            lax.dynamic_update_index_in_dim, index=at, axis=0, allow_negative_indices=False
        )
        return count + 1, carry, list(map(put, kept, outputs))

    kept = [lax.empty(var.aval.shape, var.aval.dtype) for var in equation.outvars[carried:]]  # pyright: ignore[reportAttributeAccessIssue]
    _, (last, added), kept = lax.while_loop(
        lambda state: (state[0] < length) & test(state[0], state[1][1]),
        body,
        (jnp.int32(0), first, kept),
    )
    return [*last, *kept], added
