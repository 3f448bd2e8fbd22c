"""Telling a failed check which member of a batch it is in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import batching
from jaxtyping import Array, Int

from .axes import with_plain_types
from .boundary import is_callers_axis
from .callbacks import CHECK, NOTICE, Flat
from .equations import PLAIN_CALLS, callee, evaluate, redo_scan, redo_while, unchanged

_Result = TypeVar("_Result")


class Member(NamedTuple):
    """Given first to `check` or `on_host`, it gains an index from each batch, outermost first."""

    indices: tuple[Int[Array, ""], ...] = ()


def as_member(index: Int[Array, ""], function: Callable[[], _Result]) -> _Result:
    """`function()`, whose failures are those of this member of a batch."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.structure(shapes).unflatten(_run(index, program))


def _run(index: Array, program: ClosedJaxpr, *inputs: Any) -> list[Any]:
    def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        operation, params = equation.primitive, equation.params
        if not _can_fail(equation):
            return unchanged(equation, operands)
        if operation in (CHECK, NOTICE):
            return _bind_in(index, operation, operands, params)
        if operation.name == "cond":
            ways = [functools.partial(_run, index, branch) for branch in params["branches"]]
            return lax.switch(operands[0], ways, *operands[1:])
        if operation.name in ("while", "scan"):
            redo = redo_while if operation.name == "while" else redo_scan
            return redo(equation, operands, trip, (), None)[0]
        if operation.name in PLAIN_CALLS:
            return _run(index, callee(equation), *operands)
        return unchanged(equation, operands)

    def trip(body: ClosedJaxpr, inputs: list[Any], added: Any) -> tuple[list[Any], Any]:
        return _run(index, body, *inputs), added

    return evaluate(program, inputs, rule)


def _can_fail(equation: JaxprEqn) -> bool:
    if equation.primitive in (CHECK, NOTICE):
        return _takes_member(equation.params["function"])
    inner: Sequence[Jaxpr] = list(jaxprs_in_params(equation.params)) if equation.effects else ()
    return any(_can_fail(each) for jaxpr in inner for each in jaxpr.eqns)


def _takes_member(function: Flat) -> bool:
    values = function.tree.unflatten(range(function.tree.num_leaves))
    return bool(values) and isinstance(values[0], Member)


def _bind_in(index: Array, operation: Primitive, operands: Sequence[Any], params: Any) -> list[Any]:
    condition, *leaves = operands
    member, *rest = params["function"].tree.unflatten(leaves)
    leaves, tree = jax.tree.flatten((Member((index, *member.indices)), *rest))
    function = Flat(params["function"].function, tree)
    return operation.bind(condition, *leaves, **params | {"function": function})


def _tell_once(operation: Primitive, axis: Any, arrays: Any, axes: Any, **params: Any) -> Any:
    """Under `vmap`, a call is made for the first member whose condition holds."""

    def first(*arrays: Array) -> tuple[list[Array], None]:
        index = jnp.int32(0 if axes[0] is None else jnp.argmax(arrays[0]))
        own = [
            x if at is None else lax.dynamic_index_in_dim(x, index, at, keepdims=False)
            for x, at in zip(arrays, axes, strict=True)
        ]
        return [index, *own], None

    if all(at is None for at in axes):
        operation.bind(*arrays, **params)
    elif axis.size:
        index, *own = with_plain_types(first, arrays)[0]
        # An index among the episodes or the states of one call would mean nothing to its caller.
        if axes[0] is not None and is_callers_axis(axis) and _takes_member(params["function"]):
            _bind_in(index, operation, own, params)
        else:
            operation.bind(*own, **params)
    return [], []


for _operation in CHECK, NOTICE:
    batching.fancy_primitive_batchers[_operation] = functools.partial(_tell_once, _operation)
