"""Loops of small steps, shaped so that an accelerator needs few kernels for them.

A step over a few thousand runs is too little work to fill a GPU, so its time goes on launches.
Each turn of a loop needs several, and steps that are written out one after another share them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr
from jaxtyping import PyTree

from . import entrywise
from .backend import backend_of
from .survey import operations, survey

_Carry = TypeVar("_Carry")

# The most operations in a turn. The time to compile grows steeply with those of one kernel, so a
# turn may hold more if its steps read tables, which parts them into kernels.
_MOST_FUSED, _MOST_PARTED = 2000, 5000
# In the units of `survey`, which count each operation as a hundred numbers or more.
_WORK_OF_A_WAIT, _MOST_SMALL = 1e6, 2**12
# A step with one of these needs kernels of its own, so little is gained by writing it out.
_MOST_STEPS = {"dot_general": 4, "sort": 1, "cond": 1, "scan": 1, "while": 1}


def scan(
    step: Callable[[_Carry, Any], tuple[_Carry, Any]], first: _Carry, inputs: PyTree
) -> tuple[_Carry, Any]:
    """`lax.scan`, with as many steps to a turn as suit the backend and the size of `step`."""
    if (most := backend_of().steps_per_turn) == 1:
        return lax.scan(step, first, inputs)
    row = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), inputs)
    program, shapes = jax.make_jaxpr(step, return_shape=True)(first, row)
    leaves, carried = jax.tree.flatten(first)

    def written_out(carry: list[Any], row: PyTree) -> tuple[list[Any], list[Any]]:
        results = entrywise.evaluate(program, *carry, *jax.tree.leaves(row))
        carry, records = results[: len(carry)], results[len(carry) :]
        return list(map(entrywise.apart, carry)), list(map(entrywise.whole, records))

    unroll = _steps_per_turn(program.jaxpr, len(jax.tree.leaves(inputs)[0]), most)
    last, records = lax.scan(written_out, list(map(entrywise.apart, leaves)), inputs, unroll=unroll)
    last = carried.unflatten(map(entrywise.whole, last))
    return last, jax.tree.structure(shapes[1]).unflatten(records)


def repeat(sweep: Callable[[_Carry], _Carry], first: _Carry, count: int) -> _Carry:
    """`sweep`, so many times. Each stays a kernel of its own, and is not computed twice."""
    if backend_of().steps_per_turn == 1:
        return lax.fori_loop(0, count, lambda _, last: sweep(last), first)
    unroll = _steps_per_turn(jax.make_jaxpr(sweep)(first).jaxpr, count, count)
    return lax.fori_loop(
        0, count, lambda _, last: lax.optimization_barrier(sweep(last)), first, unroll=unroll
    )


def costs_less_than_a_wait(change: Callable[[_Carry], _Carry], value: _Carry) -> bool:
    """Whether the device makes this change sooner than it could ask the host if it should."""
    if not is_small(*jax.tree.leaves(value)):
        return False
    program = jax.make_jaxpr(change)(value)
    calls_out = any("callback" in name or name == "while" for name in operations(program.jaxpr))
    whole = survey(program.jaxpr)
    return not (calls_out or whole.sharded) and whole.work <= _WORK_OF_A_WAIT


def sweeps_per_wait(values: Any) -> int:
    """How many sweeps of these values a loop should make between its tests."""
    return backend_of().sweeps_per_check if is_small(values) else 1


def is_small(*arrays: Any) -> bool:
    """Whether this is an accelerator, and a few waits would outlast the work on these arrays."""
    return backend_of().fixed_loops and all(jnp.size(each) <= _MOST_SMALL for each in arrays)


def _steps_per_turn(step: Jaxpr, length: int, most: int) -> int:
    """As many as are allowed, in turns of about equal length."""
    names = operations(step)
    room = _MOST_PARTED if names & {"dynamic_slice", "gather"} else _MOST_FUSED
    limits = [_MOST_STEPS[name] for name in names & _MOST_STEPS.keys()]
    most = min(most, room // (survey(step).size + 1), *limits)
    return max(length, 1) // max(-(-length // max(most, 1)), 1)
