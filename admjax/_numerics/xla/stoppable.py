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
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, Bool, Int

from ..slices import item
from .equations import CALLS, callee, evaluate, redo_scan, redo_while, unchanged
from .interrupts import FLAG_BYTES, Flag
from .survey import BRIEF, runs_once, survey, survey_of

# A trip with more work than this hides the cost of reading the flag.
_HEAVY = 3e5


def replay(flag: Flag, program: ClosedJaxpr, *inputs: Any, nested: bool = False) -> list[Any]:
    """The program's outputs, which mean nothing if the flag was raised.

    Args:
        nested: Whether a loop of unknown length around this program reads the flag.
    """

    def rule(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not _must_stop(equation, nested):
            return unchanged(equation, operands)
        way = {"while": _loop, "scan": _loop, "cond": _cond}.get(equation.primitive.name, _call)
        return way(flag, equation, operands, nested)

    return evaluate(program, inputs, rule)


def _must_stop(equation: JaxprEqn, nested: bool) -> bool:
    """Whether this operation, or one inside it, is a loop that should read the flag."""
    name, params = equation.primitive.name, equation.params
    whole = survey_of(equation) if name in ("while", "scan", "cond", *CALLS) else None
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


def _loop(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    is_while = equation.primitive.name == "while"
    nested = nested or (is_while and not runs_once(equation))

    def trip(body: ClosedJaxpr, inputs: list[Any], _: None) -> tuple[list[Any], None]:
        return replay(flag, body, *inputs, nested=nested), None

    def is_down(trips: Int[Array, ""], _: None) -> Bool[Array, ""]:
        return item(flag, trips & (FLAG_BYTES - 1)) == 0

    return (redo_while if is_while else redo_scan)(equation, operands, trip, None, is_down)[0]


def _cond(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    branches = [
        functools.partial(replay, flag, branch, nested=nested)
        for branch in equation.params["branches"]
    ]
    return lax.switch(operands[0], branches, *operands[1:])


def _call(flag: Flag, equation: JaxprEqn, operands: list[Any], nested: bool) -> Sequence[Any]:
    inner = callee(equation)
    if equation.params.get("name") != "one_kernel":
        return replay(flag, inner, *operands, nested=nested)

    # `as_one_kernel` marks this call, so it must stay one. XLA aborts if it finds the flag unused
    # there, as it would if the loops proved dead, so the smallest result depends on it.
    def one_kernel(flag: Flag, *operands: Any) -> list[Any]:
        results = replay(flag, inner, *operands, nested=nested)
        at = np.argmin([jnp.size(result) or math.inf for result in results])
        results[at] = lax.select(flag[0] == 0, results[at], jnp.zeros_like(results[at]))
        return results

    return jax.jit(one_kernel)(flag, *operands)
