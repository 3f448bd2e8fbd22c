"""Replaying a traced program so that its long loops end once a flag is raised.

This happens after all differentiation and batching, so a `scan` may become a `while_loop`. While
the flag is down, the program does the same arithmetic as before.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, Bool, Int

from ..control import run_if
from ..slices import item
from .interrupts import FLAG_BYTES, Flag
from .survey import BRIEF, runs_once, survey, survey_of

# A trip with more work than this hides the cost of reading the flag.
_HEAVY = 3e5
_CALLS = (
    "jit",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "remat2",
)


def replay(flag: Flag, program: ClosedJaxpr, *inputs: Any, nested: bool = False) -> list[Any]:
    """The program's outputs, which mean nothing if the flag was raised.

    Args:
        nested: Whether a loop of unknown length around this program reads the flag.
    """
    jaxpr = program.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *inputs), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        with equation.ctx.manager:
            if _must_stop(equation, nested):
                rule = {"while": _while, "scan": _scan, "cond": _cond}.get(primitive.name, _call)
                results = rule(flag, equation, operands, nested)
            else:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _must_stop(equation: JaxprEqn, nested: bool) -> bool:
    """Whether this operation, or one inside it, is a loop that should read the flag."""
    name, params = equation.primitive.name, equation.params
    whole = survey_of(equation) if name in ("while", "scan", "cond", *_CALLS) else None
    if whole is None or not whole.stoppable:
        return False
    # A light loop inside another is the hot one, and soon returns to it.
    if name == "scan" and (not nested or whole.usual > BRIEF):
        return True
    repeats = name == "while" and not runs_once(equation)
    if repeats and (not nested or survey(params["body_jaxpr"].jaxpr).usual > _HEAVY):
        return True
    inner = (each for jaxpr in jaxprs_in_params(params) for each in jaxpr.eqns)
    return any(_must_stop(each, nested) for each in inner)


def _is_down(flag: Flag, trip: Int[Array, ""]) -> Bool[Array, ""]:
    return item(flag, trip & (FLAG_BYTES - 1)) == 0


def _while(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    params, once = equation.params, runs_once(equation)
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test = params["cond_jaxpr"]

    def due(carry: list[Any]) -> Bool[Array, "*member"]:
        return eval_jaxpr(test.jaxpr, test.consts, *operands[:middle], *carry)[0]

    def trip(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        count, old = state
        inputs = *operands[middle:end], *old
        new = replay(flag, params["body_jaxpr"], *inputs, nested=nested or not once)
        if axes := range(len(test.out_avals[0].shape)):
            # Under `vmap`, the members that have finished keep their values.
            going = due(old)
            masks = [lax.broadcast_in_dim(going, jnp.shape(x), axes) for x in old]
            new = list(map(lax.select, masks, new, old))
        return count + 1, new

    def proceed(state: tuple[Array, list[Any]]) -> Bool[Array, ""]:
        return jnp.any(due(state[1])) & _is_down(flag, state[0])

    first = jnp.int32(0), operands[end:]
    if once:
        # XLA must still see that there is at most one trip, or it would move rare work out.
        return run_if(jnp.any(due(first[1])), lambda old: trip((first[0], old))[1], first[1])
    return lax.while_loop(proceed, trip, first)[1]


def _scan(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    params = equation.params
    if "ft_in" in params:  # from JAX 0.12
        shared, carried, _ = (len(list(part)) for part in params["ft_in"].update(operands).unpack())
    else:
        shared, carried = params["num_consts"], params["num_carry"]
    length = params["length"]
    first, rows = operands[shared : shared + carried], operands[shared + carried :]
    kept = [lax.empty(var.aval.shape, var.aval.dtype) for var in equation.outvars[carried:]]  # pyright: ignore[reportAttributeAccessIssue]

    def trip(state: tuple[Array, list[Any], list[Any]]) -> tuple[Array, list[Any], list[Any]]:
        count, carry, kept = state
        at = length - 1 - count if params["reverse"] else count
        inputs = *operands[:shared], *carry, *(item(row, at) for row in rows)
        results = replay(flag, params["jaxpr"], *inputs, nested=nested)
        put = functools.partial(
            lax.dynamic_update_index_in_dim, index=at, axis=0, allow_negative_indices=False
        )
        return count + 1, results[:carried], list(map(put, kept, results[carried:]))

    def proceed(state: tuple[Array, list[Any], list[Any]]) -> Bool[Array, ""]:
        return (state[0] < length) & _is_down(flag, state[0])

    _, last, kept = lax.while_loop(proceed, trip, (jnp.int32(0), first, kept))
    return [*last, *kept]


def _cond(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    branches = [
        functools.partial(replay, flag, branch, nested=nested)
        for branch in equation.params["branches"]
    ]
    return lax.switch(operands[0], branches, *operands[1:])


def _call(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    params = equation.params
    inner = params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    inner = inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())
    if params.get("name") != "one_kernel":
        return replay(flag, inner, *operands, nested=nested)

    # `as_one_kernel` marks this call, so it must stay one. XLA aborts if it finds the flag unused
    # there, as it would if the loops proved dead, so the smallest result depends on it.
    def one_kernel(flag: Flag, *operands: Any) -> list[Any]:
        results = replay(flag, inner, *operands, nested=nested)
        at = np.argmin([jnp.size(result) or math.inf for result in results])
        results[at] = lax.select(flag[0] == 0, results[at], jnp.zeros_like(results[at]))
        return results

    return jax.jit(one_kernel)(flag, *operands)
