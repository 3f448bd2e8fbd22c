"""Labels that are records of named fields, and every combination of some fields' values."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int

from ...core._errors import check_keywords
from .fields import Values, as_values, find, positions_of, values_at
from .labels import GAP, Labels, LazyLabels

_MOST_RECORDS = 2**31 - 1


class Record:
    """The base of the named tuples that `record_type` makes."""

    __slots__ = ()

    def __repr__(self: Any) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _record, (self._fields, tuple(self))


@functools.cache
def record_type(names: tuple[str, ...]) -> Any:
    """The named tuple with these fields."""
    try:
        return type("Record", (Record, collections.namedtuple("Record", names)), {"__slots__": ()})
    except ValueError:
        raise ValueError(
            "Fields need distinct names that would do for a Python variable and start with a "
            f"letter, but they are {list(names)!r:.200}."
        ) from None


def _record(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return record_type(names)._make(values)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Records(LazyLabels):
    """Every combination of some fields' values, as labels for states. None of them is stored.

    It is a sequence of named tuples, in which the last field changes fastest. So an array by state
    has an axis for each field after `.reshape(records.shape)`. A plain tuple of the same values
    is the same label.

    Args:
        fields: The values of each field: a range, or any other sequence of distinct labels.

    Example:
        >>> import admjax as adm
        >>> states = adm.models.Records(stock=range(1, 4), season=["low", "high"])
        >>> len(states), states.shape, states[3]
        (6, (3, 2), (stock=2, season='high'))
        >>> states.encode(states[3], stock=3)
        5
    """

    _names: tuple[str, ...]
    _values: tuple[Values, ...]

    def __init__(self, /, **fields: Iterable[Hashable]) -> None:
        if not fields:
            raise ValueError("Records needs a field, as in Records(stock=range(10)).")
        object.__setattr__(self, "_names", record_type(tuple(fields))._fields)
        object.__setattr__(self, "_values", tuple(itertools.starmap(as_values, fields.items())))
        if (count := math.prod(self.shape)) > _MOST_RECORDS:
            raise ValueError(
                f"Fields of the sizes {self.shape} make {count:.3g} records, past the limit of "
                f"{_MOST_RECORDS:,}."
            )

    @property
    def fields(self) -> dict[str, Values]:
        """The values of each field, by its name."""
        return dict(zip(self._names, self._values, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values of each field."""
        return tuple(map(len, self._values))

    def decode(self, index: Int[ArrayLike, "..."]) -> Any:
        """The record of an index, or of an array of them. It works under `jit` and `vmap`.

        A field of numbers or Booleans comes as an array of its values. Any other can be compared
        with its labels, as in `record.season == "low"`, and has their position as `.index`.
        """
        if not isinstance(index, jax.Array):
            index = np.asarray(index)
            for outside in index[(index < 0) | (index >= len(self))].ravel()[:1]:
                raise ValueError(f"There is no record {outside}, only 0 to {len(self) - 1}.")
        return record_type(self._names)._make(map(values_at, self._values, self._split(index)))

    def encode(self, record: Sequence[Any] | None = None, /, **fields: Any) -> Any:
        """The index of `record` with these fields changed or, with none, of the fields alone.

        Fields may be arrays or lists, which broadcast. It works under `jit` and `vmap`.

        Raises:
            ValueError: If a field has no such value. For a value in a JAX array the index is -1
                instead, which the solvers and `check` report.
        """
        check_keywords(fields, self._names)
        if record is not None and len(record) != len(self._names):
            raise ValueError(f"A record has the fields {self._names}, but this has {len(record)}.")
        fields = dict(zip(self._names, () if record is None else record, strict=False)) | fields
        if missing := [name for name in self._names if name not in fields]:
            raise TypeError(f"encode needs {', '.join(missing)} too, or a record to start from.")
        places = [positions_of(name, values, fields[name]) for name, values in self.fields.items()]
        xp = jnp if any(isinstance(place, jax.Array) for place in places) else np
        places, index, known = xp.broadcast_arrays(*places), 0, True
        for place, size in zip(places, self.shape, strict=True):
            index, known = index * size + place, known & (place != GAP)
        index = xp.where(known, index, GAP).astype(np.int32)
        return index.item() if xp is np and not index.ndim else index

    def index(self, label: Any) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The position of a record, or of a plain tuple of its values."""
        if (index := self._find(label)) == GAP:
            raise ValueError(f"There is no label {label!r} in {self!r}.")
        return index

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return tuple(map(self.__getitem__, at))
        values = [own[place] for own, place in zip(self._values, self._split(at), strict=True)]
        return record_type(self._names)._make(values)

    def __iter__(self) -> Iterator[Any]:
        return map(record_type(self._names)._make, itertools.product(*self._values))

    def __contains__(self, label: object) -> bool:
        return self._find(label) != GAP

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Records):
            return (self._names, self._values) == (other._names, other._values)
        return isinstance(other, tuple) and len(other) == len(self) and other == tuple(self)

    def __hash__(self) -> int:
        return hash((self._names, self.shape))

    def __repr__(self) -> str:
        shown = (
            f"{name}={values!r}" if len(repr(values)) < 60 else f"{name}=<{len(values)} values>"
            for name, values in self.fields.items()
        )
        return f"Records({', '.join(shown)})"

    def _split(self, index: Any) -> list[Any]:
        """The position of each field's value."""
        places = []
        for size in self.shape[:0:-1]:
            index, place = divmod(index, size)
            places.append(place)
        return [index, *reversed(places)]

    def _find(self, label: Any) -> int:
        if not isinstance(label, tuple) or len(label) != len(self._names):
            return GAP
        index = 0
        for values, value in zip(self._values, label, strict=True):
            if (place := find(values, value)) == GAP:
                return GAP
            index = index * len(values) + place
        return index


def names_of_fields(labels: Sequence[Hashable]) -> tuple[str, ...]:
    """The fields that all the labels have which are named tuples or dataclasses, if they agree."""
    if not isinstance(labels, Labels):
        return labels._names if isinstance(labels, Records) else ()
    found = set(map(_names_in, set(map(type, labels)))) - {()}
    return found.pop() if len(found) == 1 else ()


def by_field(labels: Sequence[Hashable]) -> dict[str, tuple[Values, Int[np.ndarray, " s"]]]:
    """Each field's values, and which of them each label has: `GAP` if it is no record."""
    if isinstance(labels, Records):
        places = labels._split(np.arange(len(labels), dtype=np.int32))
        return dict(zip(labels._names, zip(labels._values, places, strict=True), strict=True))
    if not (names := names_of_fields(labels)):
        return {}
    kinds = set(filter(_names_in, set(map(type, labels))))
    rows, fields = [at for at, label in enumerate(labels) if type(label) in kinds], {}
    for name in names:
        cells = [getattr(labels[at], name) for at in rows]
        distinct = list(dict.fromkeys(cells))
        numeric = all(isinstance(value, int | float | np.number) for value in distinct)
        values = Labels(sorted(distinct) if numeric else distinct)
        fields[name] = values, np.full(len(labels), GAP)
        fields[name][1][rows] = list(map(values.index, cells))
    return fields


def compact(labels: Labels) -> Sequence[Hashable]:
    """`Records` in place of labels that are just those, in their order."""
    if not labels or not all(isinstance(label, Record) for label in labels):
        return labels
    columns = [list(dict.fromkeys(column)) for column in zip(*labels, strict=False)]  # pyright: ignore
    if math.prod(map(len, columns)) != len(labels) or not (names := names_of_fields(labels)):
        return labels
    records = Records(**dict(zip(names, columns, strict=True)))
    return records if records == labels else labels


def _names_in(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()
