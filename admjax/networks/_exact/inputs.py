"""The first slots of a plan: the tables, sliced by the evidence, and the indicators."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ...models._labels import GAP
from .arithmetic import namespace
from .plan import Plan

Values = Int[Any, "observed cases"]


def inputs(plan: Plan, tables: dict[int, Any], values: Values) -> Iterator[Any]:
    xp, rows = namespace(values), dict(zip(plan.observed, values, strict=True))
    dtype = np.result_type(np.float32, *{table.dtype for table in tables.values()})
    yield xp.ones((), dtype)
    yield xp.ones(values.shape[1], dtype)
    for v in plan.tables:
        yield table_input(plan, v, tables[v], rows)
    for v in plan.indicators:
        yield indicator(rows[v], plan.structure.sizes[v]).astype(dtype)


def table_input(plan: Plan, variable: int, table: Any, rows: dict[int, Any]) -> Any:
    """A table with its free axes in order, and one for the cases in place of the sliced ones."""
    if variable in plan.padded:
        xp = namespace(table)
        table = xp.concatenate([xp.ones_like(table[..., :1]), table], -1)
    axes, index = by_evidence(plan, variable, rows)
    table = table.transpose(axes)
    if index is None:
        return table
    free = sum(u not in plan.sliced for u in plan.structure.family(variable))
    return table.reshape(*table.shape[:free], -1).take(index, -1, mode="clip")


def axes_by_evidence(plan: Plan, variable: int) -> list[int]:
    """An order of a table's axes with the sliced ones last."""
    family = plan.structure.family(variable)
    return sorted(range(len(family)), key=lambda at: (family[at] in plan.sliced, family[at]))


def by_evidence(plan: Plan, variable: int, rows: dict[int, Any]) -> tuple[list[int], Any]:
    """That order, and each case's index into the sliced axes."""
    family, sizes = plan.structure.family(variable), plan.structure.sizes
    axes, index = axes_by_evidence(plan, variable), None
    for v in (family[at] for at in axes if family[at] in plan.sliced):
        padded = v in plan.padded
        value = rows[v] + 1 if padded else rows[v]
        index = value if index is None else index * (sizes[v] + padded) + value
    return axes, index


def indicator(values: Int[Any, " cases"], size: int) -> Bool[Any, "size cases"]:
    """Which values agree with each case. A gap agrees with all."""
    return (values[None] == np.arange(size, dtype=np.int32)[:, None]) | (values[None] == GAP)
