"""One field of a record: from its values to their positions and back, also under `jit`."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int

from .labels import GAP, Labels, as_labels, as_list, offer

Values = range | Labels
# A computed number is a field's value if it is within this share of the gap to the next one.
_NEAR = 1e-3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """A field whose labels no array can hold. A bare position would silently equal none of them."""

    index: Int[ArrayLike, "..."]
    labels: Labels = dataclasses.field(metadata={"static": True})

    def __eq__(self, other: object) -> Any:
        return self.index == positions_of("The field", self.labels, other)

    def __ne__(self, other: object) -> Any:
        return self.index != positions_of("The field", self.labels, other)

    def __bool__(self) -> bool:
        raise TypeError("Compare the field with one of its labels, or take its .index.")


def as_values(name: str, given: Iterable[Hashable]) -> Values:
    """A field's distinct values. Evenly spaced integers become a range, which needs no table."""
    if isinstance(given, str):
        raise TypeError(f"The values of {name} come in a sequence, such as [{given!r}].")
    values: Any = given if isinstance(given, range) else Labels(as_list(given))
    if not values:
        raise ValueError(f"The field {name} has no values.")
    if isinstance(values, range):
        return values
    as_labels(name, values, len(values))
    if all(type(value) is int for value in values):
        step = values[1] - values[0] if len(values) > 1 else 1
        if values == (even := range(values[0], values[0] + step * len(values), step)):
            return even
    return values


def find(values: Values, value: Any) -> int:
    """The position of one plain value, or `GAP`."""
    if not isinstance(values, range):
        return values.index(value) if value in values else GAP
    # A range would search for anything but an int, item by item.
    if type(value) is not int:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            value = int(value) if int(value) == value else None
    return values.index(value) if type(value) is int and value in values else GAP


def values_at(values: Values, place: Any) -> Any:
    """The values at these positions."""
    if isinstance(values, range):
        return values.start + values.step * place
    if not _is_numeric(values):
        return Choice(place, values)
    return (jnp if isinstance(place, jax.Array) else np).asarray(np.array(values))[place]


def positions_of(name: str, values: Values, given: Any) -> Any:
    """The position of each value. One that is not there is `GAP` in a JAX array, else an error."""
    if isinstance(given, Choice):
        if given.labels != values:
            raise ValueError(f"{name} has the values {values}, not {given.labels}.")
        return given.index
    if isinstance(given, jax.Array):
        return _nearest(values, given, jnp)
    if isinstance(given, np.ndarray) and given.dtype.kind not in "biuf":
        given = given.tolist()
    if isinstance(given, list):
        places = [positions_of(name, values, item) for item in given]
        xp = jnp if any(isinstance(place, jax.Array) for place in places) else np
        return xp.stack(xp.broadcast_arrays(*places))
    is_number = isinstance(given, float | np.floating) and _is_numeric(values)
    by_number = is_number or isinstance(given, np.ndarray)
    place = _nearest(values, np.asarray(given), np) if by_number else find(values, given)
    if np.any(missing := np.equal(place, GAP)):
        value = np.asarray(given)[missing][0].item() if by_number else given
        is_range = isinstance(values, range)
        hint = f"Its values are {values}." if is_range else offer(value, values)
        raise ValueError(f"{name} has no value {value!r}. {hint}")
    return place


def _is_numeric(values: Values) -> bool:
    return isinstance(values, range) or all(
        isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value)
        for value in values
    )


def _nearest(values: Values, numbers: Any, xp: Any) -> Any:
    """The position of each number, or `GAP`. For other labels, the numbers are positions."""
    values = values if _is_numeric(values) else range(len(values))
    numbers = numbers.astype(int) if numbers.dtype.kind in "bu" else numbers
    if isinstance(values, range):
        offsets = numbers - values.start
        place = offsets // values.step
        known = (place * values.step == offsets) & (place >= 0) & (place < len(values))
    else:
        order = np.argsort(np.array(values, float))
        table = np.array(values, float)[order]
        gaps = np.diff(table) if len(table) > 1 else abs(table) + 1
        slack = _NEAR * np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))[: len(table)]
        rank = xp.searchsorted(xp.asarray((table[1:] + table[:-1]) / 2), numbers)
        known = abs(xp.asarray(table)[rank] - numbers) <= xp.asarray(slack)[rank]
        place = xp.asarray(order)[rank]
    return xp.where(known, place, GAP).astype(np.int32)
