"""Names for states and actions, and where states lie on a map."""

import contextlib
import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ...core._errors import name_of, suggestion

# The index of a value that is missing.
GAP = -1
# What each axis of a table is called, and its labels.
Axes = list[tuple[str, Sequence[Hashable]]]


class Labels(tuple[Hashable, ...]):
    """A tuple that hashes once and finds a label at once, since `jit` hashes it on every call."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    @functools.cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {label: position for position, label in enumerate(self)}

    @functools.cached_property
    def _mimic_indices(self) -> bool:
        """Whether some label is the index of another."""
        return any(self._positions.get(index, index) != index for index in range(len(self)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, range):
            return len(self) == len(other) and all(map(operator.eq, self, other))
        return self is other or super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, label: object) -> bool:
        try:
            return label in self._positions
        except TypeError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so the cached one must not travel.
        return Labels, (tuple(self),)

    def index(self, label: Hashable) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The position of `label`."""
        if label not in self:
            raise ValueError(f"There is no label {label!r}.")
        return self._positions[label]


class LazyLabels(Sequence[Any]):
    """Distinct labels that are worked out on demand, and so must never be listed unasked."""

    _mimic_indices = False


def as_list(labels: Iterable[Any]) -> list[Any]:
    """Labels as plain Python values, also when they come in an array."""
    if isinstance(labels, int):
        raise TypeError(f"Labels come in a sequence, such as range({labels}), not as a count.")
    return labels.tolist() if isinstance(labels, np.ndarray | jax.Array) else list(labels)


def as_labels(name: str, labels: Iterable[Hashable] | None, count: int) -> Sequence[Hashable]:
    """`count` distinct labels; the indices themselves by default."""
    if labels is None or (isinstance(labels, range) and labels == range(count)):
        return range(count)
    if not isinstance(labels, Labels | LazyLabels):
        labels = Labels(as_list(labels))
    if len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} labels, but the tables have {count} {name}.")
    if isinstance(labels, LazyLabels):
        return labels
    try:
        distinct = len(labels._positions)
    except TypeError as error:
        raise ValueError(f"Labels of {name} must be hashable, such as tuples: {error}.") from None
    if distinct < count:
        raise ValueError(f"{name} has the label {Counter(labels).most_common(1)[0][0]!r} twice.")
    return labels


def position(kind: str, labels: Sequence[Hashable], label: Any) -> int:
    """The index of `label`, or `label` itself if it is not a label but is an index.

    A JAX integer is an index, as in results. A NumPy integer may come from either.
    """
    if isinstance(label, np.integer):
        refuse_two_readings(kind, labels, int(label))
    counting = isinstance(labels, range) and labels == range(len(labels))
    if not isinstance(label, jax.Array) and not counting:
        known = labels if isinstance(labels, Labels | LazyLabels) else Labels(labels)
        if label in known:
            return known.index(label)
        # Beside the labels 1, 2 and 3, a 0 shows that the caller's other numbers are indices too.
        if isinstance(label, int | np.integer) and 0 <= label < len(known) and known._mimic_indices:
            raise ValueError(
                f"There is no {kind} {label}. The labels are integers, such as {labels[0]!r}, so "
                f"an integer is a label. For index i, pass {kind}s[i]."
            )
    with contextlib.suppress(TypeError):
        if 0 <= (index := operator.index(label)) < len(labels):
            return index
    raise ValueError(
        f"There is no {kind} {label!r}. Give a label, such as {labels[0]!r}, "
        f"or an index from 0 to {len(labels) - 1}."
    )


def place(axes: Axes, *at: Any) -> str:
    """`state 1, player 0's action 2`, for as many axes as there are indices."""
    return ", ".join(name_of(*axis, index) for axis, index in zip(axes, at, strict=False))


def offer(name: Any, known: Iterable[Hashable]) -> str:
    """A `suggestion` among labels, which may be many and need not be text."""
    return suggestion(str(name), map(str, known), labels=True)


def refuse_two_readings(
    kind: str, labels: Sequence[Hashable], number: int, as_label: str = "a Python int"
) -> None:
    """Refuse an integer that is the index of one item and the label of another."""
    if 0 <= number < len(labels) and number in labels and labels[number] != number:
        raise ValueError(
            f"The {kind} {number} could be that label, or the index of {labels[number]!r}. Pass "
            f"{as_label} for the label, or jnp.int32({number}) for the index."
        )


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where a model's states lie, for drawing it.

    Attributes:
        cells: The `(row, column)` of each state, row 0 on top; `None` for one off the map.
        arrows: One character for each action.
        hexagonal: Whether odd rows sit half a cell to the right.
    """

    cells: Sequence[tuple[int, int] | None] = dataclasses.field(repr=False)
    arrows: Sequence[str]
    hexagonal: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cells, Labels):
            cells = (cell and tuple(cell) for cell in as_list(self.cells))
            object.__setattr__(self, "cells", Labels(cells))
        object.__setattr__(self, "arrows", tuple(self.arrows))
