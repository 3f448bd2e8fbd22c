"""Leaps along the path of a slow iteration on tables (Varadhan and Roland's SQUAREM)."""

from typing import Any

from ._arithmetic import namespace
from ._parameters import normalized

Tables = dict[int, Any]


def extrapolated(first: Tables, second: Tables, third: Tables, reach: Any) -> tuple[Tables, Any]:
    """Where three iterates in a row are heading, and the leap's length, from 1 to `reach`.

    A length of 1 gives the third. No entry falls by more than a factor of 10, so none is lost.
    """
    xp = namespace(third[0])
    steps = {v: second[v] - first[v] for v in first}
    bends = {v: third[v] - second[v] - steps[v] for v in first}
    step, bend = (xp.sqrt(sum((x**2).sum() for x in each.values())) for each in (steps, bends))
    length = xp.maximum(step / xp.maximum(bend, step / reach + (step == 0)), 1)
    ahead = {v: first[v] + 2 * length * steps[v] + length**2 * bends[v] for v in first}
    tables = {v: normalized(xp.maximum(ahead[v], third[v] / 10), third[v].dtype) for v in first}
    return tables, length
