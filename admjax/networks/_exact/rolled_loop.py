"""A long, repetitive plan as one loop, so that each kind of step is compiled only once.

A plan with one output is a tree, and runs here on a short stack. Every slot is stored flat and
padded to one length.
"""

import collections
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .arithmetic import Axes, local_axes
from .inputs import Values, axes_by_evidence, indicator, table_input
from .plan import ONE, ROWS, Plan, Scope

# A loop pays from this many steps, if each kind of step recurs and little of a slot is padding.
_LONG, _REPEATS, _PADDING = 24, 4, 8


class _Kind(NamedTuple):
    """Multiply the stack's entry by an input or by the entry above; with no `scopes`, load one."""

    scopes: Axes | None
    shapes: tuple[tuple[int, ...], ...]
    takes_input: bool


def is_repetitive(plan: Plan) -> bool:
    """Whether `run_rolled` suits this plan."""
    if len(plan.outputs) > 1 or len(plan.steps) < _LONG:
        return False
    kinds = {kind for kind, _, _ in _instructions(plan, 1)}
    entries = [math.prod(_shape(plan, scope, 1)) for scope in plan.scopes]
    compact = max(entries) * len(entries) <= _PADDING * sum(entries)
    return compact and len(kinds) * _REPEATS <= len(plan.steps)


def run_rolled(plan: Plan, tables: dict[int, Array], values: Values, arithmetic: Any) -> Any:
    """The plan's one output."""
    cases = values.shape[1]
    length = max(math.prod(_shape(plan, scope, cases)) for scope in plan.scopes)
    kinds, levels, slots = zip(*_instructions(plan, cases), strict=True)
    number = {kind: at for at, kind in enumerate(dict.fromkeys(kinds))}
    inputs = _stacked_inputs(plan, tables, values, length)

    def shaped(flat: Any, shape: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda part: part[: math.prod(shape)].reshape(shape), flat)

    def branch(kind: _Kind) -> Any:
        def apply(own: Any, above: Any, given: Array) -> Any:
            other = arithmetic.lift(given) if kind.takes_input else above
            if kind.scopes is None:
                return other
            result = arithmetic.contract(*map(shaped, (own, other), kind.shapes), kind.scopes)
            return jax.tree.map(lambda part: _padded(part.ravel(), length), result)

        return apply

    @jax.checkpoint
    def result_of(kind: Array, *operands: Any) -> Any:
        return lax.switch(kind, list(map(branch, number)), *operands)

    def entry(stack: Any, level: Any) -> Any:
        return jax.tree.map(lambda part: part[level], stack)

    def step(stack: Any, instruction: tuple[Array, Array, Array]) -> tuple[Any, None]:
        kind, level, given = instruction
        result = result_of(kind, entry(stack, level), entry(stack, level + 1), given)
        return jax.tree.map(lambda part, new: part.at[level].set(new), stack, result), None

    empty = arithmetic.lift(jnp.ones((max(levels) + 2, length), inputs.dtype))
    branches = np.array([number[kind] for kind in kinds])
    program: Any = branches, np.array(levels), inputs[np.array(slots)]
    stack = lax.scan(step, empty, program)[0]
    return shaped(entry(stack, 0), _shape(plan, plan.scopes[plan.outputs[0]], cases))


def _shape(plan: Plan, scope: Scope, cases: int) -> tuple[int, ...]:
    return tuple(cases if v == ROWS else plan.structure.sizes[v] for v in scope)


def _padded(flat: Array, length: int) -> Array:
    return jnp.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, length - flat.shape[-1])])


def _instructions(plan: Plan, cases: int) -> list[tuple[_Kind, int, int]]:
    """Each step's kind, its level on the stack and the input that it reads."""
    first = len(plan.scopes) - len(plan.steps)
    # The operand that needs the taller stack goes first, which keeps the height logarithmic.
    height, operands = [0] * first, {}
    for slot, pair in enumerate(plan.steps, first):
        left, right = operands[slot] = sorted(pair, key=height.__getitem__, reverse=True)
        height.append(max(height[left], height[right] + 1))
    backwards, pending = [], [(plan.outputs[0], 0)]
    while pending:
        slot, level = pending.pop()
        if slot < first:
            backwards.append((_Kind(None, (), True), level, slot))
            continue
        left, right = operands[slot]
        scopes = plan.scopes[left], plan.scopes[right], plan.scopes[slot]
        local: Any = tuple(
            tuple(ROWS if v == ROWS else axis for v, axis in zip(*each, strict=True))
            for each in zip(scopes, local_axes(*scopes), strict=True)
        )
        kind = _Kind(local, tuple(_shape(plan, scope, cases) for scope in scopes), right < first)
        backwards.append((kind, level, right if kind.takes_input else ONE))
        pending += [(left, level)] if kind.takes_input else [(left, level), (right, level + 1)]
    return backwards[::-1]


def _stacked_inputs(
    plan: Plan, tables: dict[int, Array], values: Values, length: int
) -> Float[Array, "inputs length"]:
    """The first slots of the plan. Those that are alike are built together."""
    structure, row = plan.structure, {v: at for at, v in enumerate(plan.observed)}
    dtype = np.result_type(*{table.dtype for table in tables.values()})
    alike, by_size = collections.defaultdict(dict), collections.defaultdict(dict)
    for slot, v in enumerate(plan.tables, 2):
        roles = tuple((u in plan.sliced, u in plan.padded) for u in structure.family(v))
        alike[tables[v].shape, roles, *axes_by_evidence(plan, v)][slot] = v
    for slot, v in enumerate(plan.indicators, 2 + len(plan.tables)):
        by_size[structure.sizes[v]][slot] = row[v]

    slots, parts = [0, 1], [jnp.ones((2, length), dtype)]
    for group in alike.values():
        members = list(group.values())
        families = np.array(list(map(structure.family, members))).T.tolist()
        seen = {
            us[0]: values[np.array([row[u] for u in us])] for us in families if us[0] in plan.sliced
        }
        build = jax.vmap(functools.partial(table_input, plan, members[0]))
        parts.append(build(jnp.stack([tables[v] for v in members]), seen))
        slots += group
    for size, group in by_size.items():
        build = jax.vmap(functools.partial(indicator, size=size))
        parts.append(build(values[np.array(list(group.values()))]).astype(dtype))
        slots += group
    flat = [_padded(part.reshape(len(part), math.prod(part.shape[1:])), length) for part in parts]
    return jnp.concatenate(flat)[np.argsort(slots)]
