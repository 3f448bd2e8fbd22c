"""From the values that users write, which are labels, indices and gaps, to indices.

Arrays of numbers hold indices, with -1 for a gap. Any other value is a label if it is one, and
otherwise an index. The cells of a data frame also match a label by their text, since its reader
turned `01` and `TRUE` into numbers. Other integers that could be read both ways are refused, unless
they are in a JAX array, as the library's own indices are.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ..._numerics.arrays import is_traced
from ...core._errors import raise_if
from .labels import GAP, Labels, offer

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Likely labels that `pandas.read_csv` turns into NaN unless it is told not to.
_READ_AS_MISSING = "None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan"


def as_indices(name: Hashable, labels: Sequence[Hashable], values: Any) -> Int[Any, "..."]:
    """One value or many, as indices. The caller checks the range of traced ones."""
    values = _unmasked(values)
    if isinstance(values, str | int | np.generic) or values is None:
        [index] = _indices(name, labels, [_plain(values)])
        if index == GAP and isinstance(values, int):
            raise ValueError(f"{name!r} has no value {values}. Pass None if it is not observed.")
        return np.array(index, np.int32)
    if isinstance(values, jax.Array | list | tuple) and is_traced(values):
        return _traced_indices(name, labels, jnp.asarray(values))
    if _holds_indices(values):
        if isinstance(values, np.ndarray) and (found := _misread(labels, values)) is not None:
            raise ValueError(_ambiguous(name, labels, found))
        return _checked_indices(name, len(labels), np.asarray(values))
    distinct, codes = _distinct(name, values)
    if is_series(values) and (codes == GAP).any():
        _refuse_lost_label(name, labels, values, distinct)
    if is_series(values):
        indices = [index_by_text(name, labels, cell) for cell in distinct]
    else:
        indices = _indices(name, labels, distinct)
    return np.array([*indices, GAP], np.int32)[codes]


def _indices(name: Hashable, labels: Sequence[Hashable], cells: list[Any]) -> list[int]:
    """The distinct Python values of a column, whose integers are all labels or all indices."""
    numbers, integers = _numbers(labels), [cell for cell in cells if type(cell) is int]
    if not (numbers and integers):
        return [_index(name, labels, cell) for cell in cells]
    moved = [each for each in integers if numbers.get(each, each) != each]
    others = [each for each in integers if each not in numbers and each != GAP]
    if others and (named := [each for each in moved if each in labels]):
        raise ValueError(
            f"For {name!r}, {named[0]} is a label but {others[0]} is not. Give labels throughout, "
            "or pass indices as an array."
        )
    texts = [] if others else [each for each in moved if each not in labels]
    if texts and all(GAP <= each < len(labels) for each in integers):
        raise ValueError(_ambiguous(name, labels, texts[0]))
    return [
        numbers[cell] if type(cell) is int and cell in texts else _index(name, labels, cell)
        for cell in cells
    ]


def _misread(labels: Sequence[Hashable], values: np.ndarray) -> int | None:
    """An index among `values` that is another value's label, if all of them could be labels."""
    numbers = _numbers(labels)
    moved = [int(each) for each, at in numbers.items() if each != at and _is_index(each, labels)]
    if not moved:
        return None
    seen = {each for each in np.unique(values).tolist() if each == each}
    could_be_labels = seen <= {*numbers, GAP}
    return next((each for each in moved if could_be_labels and each in seen), None)


def refuse_misread(name: str, indices: np.ndarray, labels: Any) -> None:
    """Refuse Python or NumPy integers, where indices are due, that may be meant as labels."""
    found = _misread(labels, indices)
    if found is not None and found >= 0:
        raise ValueError(
            f"In {name}, {found} could be the label {found} or the index of {labels[found]!r}. "
            "Indices are expected: to say that these are, pass them as a JAX array."
        )


def from_numbers(name: str, labels: Sequence[Hashable], column: np.ndarray) -> np.ndarray:
    """The indices in a column of numbers, which holds labels only if every entry is one."""
    if labels == range(len(labels)):
        return column
    labels, (seen, places) = Labels(labels), np.unique(column, return_inverse=True)
    numbers = _numbers(labels)
    if not numbers.keys() >= set(seen.tolist()):
        return column
    if np.isin(seen, range(len(labels))).all() and (found := _misread(labels, seen)) is not None:
        raise ValueError(
            f"The {name} {found} is ambiguous: it is an index, and also the label of "
            f"index {numbers[found]}. Give labels as text, or all columns as JAX arrays of indices."
        )
    return np.array([numbers[each] for each in seen.tolist()])[places]


def _is_index(number: float, labels: Sequence[Hashable]) -> bool:
    return number.is_integer() and GAP <= number < len(labels)


def _ambiguous(name: Hashable, labels: Sequence[Hashable], number: Any) -> str:
    label, other = labels[_numbers(labels)[int(number)]], labels[int(number)]
    return (
        f"For {name!r}, {number} could be the label {label!r} or "
        f"{'a gap' if number == GAP else f'the index of {other!r}'}. Write labels as in .labels, "
        "alone or in a list, or pass indices as a JAX array."
    )


def _numbers(labels: Sequence[Hashable]) -> dict[float, int]:
    """The position of each label that is a number or reads as one."""
    return _numbers_among(labels) if isinstance(labels, Labels) else {}


@functools.lru_cache(maxsize=1024)
def _numbers_among(labels: Labels) -> dict[float, int]:
    texts = (str(int(label) if isinstance(label, bool) else label) for label in labels)
    return {float(text): at for at, text in enumerate(texts) if _NUMBER.fullmatch(text)}


def _refuse_lost_label(
    name: Hashable, labels: Sequence[Hashable], column: Any, seen: list[Any]
) -> None:
    """A column with gaps that never shows a label such as "None" may have lost it to its reader."""
    seen = list(column.cat.categories) if hasattr(column, "cat") else seen
    for label in _READ_AS_MISSING if isinstance(labels, Labels) else ():
        if label in labels and label not in seen:
            raise ValueError(
                f"The missing values of {name!r} could be its label {label!r}, which pandas reads "
                "as missing. Read the file with keep_default_na=False, or mark true gaps with "
                "frame.fillna('')."
            )


def labels_in(name: Hashable, values: Any) -> Sequence[Hashable]:
    """The labels that a column of data implies: its categories, or its sorted distinct values."""
    if is_traced(values):
        raise ValueError(f"Traced data does not show how many values {name!r} has. Pass labels=.")
    if is_series(values) and hasattr(values, "cat") and len(values.cat.categories):
        return Labels(map(_storable, values.cat.categories.tolist()))
    seen = [cell for cell in _distinct(name, _unmasked(values))[0] if not _is_gap(cell)]
    if not seen:
        raise ValueError(
            f"{name!r} is never observed. Pass its labels, or their number, in labels=."
        )
    for cell in seen:
        if isinstance(cell, float):
            raise ValueError(f"{name!r} has the value {cell}. Put continuous data in bins first.")
    if not is_series(values) and all(type(cell) is int for cell in seen):
        return range(max(*seen, 0) + 1)
    labels = sorted(seen, key=lambda cell: (0, cell) if isinstance(cell, int) else (1, str(cell)))
    counting = all(type(label) is int and label == at for at, label in enumerate(labels))
    return range(len(labels)) if counting else Labels(map(_storable, labels))


def _storable(cell: Any) -> Hashable:
    """A bin, a date or the like as its text, which a file can hold and the cell still matches."""
    if not type(cell).__module__.startswith(("pandas", "datetime")):
        return cell
    # In a column with gaps, pandas turns whole edges into floats.
    return re.sub(r"\.0(?=[,)\]])", "", str(cell))


def as_written(labels: Sequence[Hashable], column: Any) -> list[Any]:
    """Each label in the form that it has in a column."""
    cells = getattr(getattr(column, "cat", None), "categories", column)
    written = {_storable(cell): cell for cell in _distinct("", _unmasked(cells))[0]}
    return [written.get(label, label) if isinstance(label, str) else label for label in labels]


def is_series(values: Any) -> bool:
    """Whether this is a column of a data frame, told without importing pandas."""
    return hasattr(values, "to_numpy")


def index_by_text(name: Hashable, labels: Sequence[Hashable], cell: Any) -> int:
    """The label that is or reads as `cell`. Failing that an index, if no label is a number."""
    if isinstance(labels, Labels) and cell not in labels and not _is_gap(cell):
        fold = str.lower if isinstance(cell, bool) else str
        texts = [fold(str(label)) for label in labels]
        if fold(str(cell)) in texts:
            return texts.index(fold(str(cell)))
        numbers = {at: float(text) for at, text in enumerate(texts) if _NUMBER.fullmatch(text)}
        if numbers:
            equal = [
                at for at in numbers if _NUMBER.fullmatch(str(cell)) and numbers[at] == float(cell)
            ]
            if len(equal) != 1:
                raise _unknown(name, labels, cell)
            return equal[0]
    is_text = isinstance(cell, str) and cell not in labels and cell.isdecimal()
    return _index(name, labels, int(cell) if is_text else cell)


def _index(name: Hashable, labels: Sequence[Hashable], cell: Any) -> int:
    if isinstance(labels, Labels) and cell in labels:
        return labels.index(cell)
    if isinstance(labels, Labels) and _storable(cell) in labels:
        return labels.index(_storable(cell))
    if _is_gap(cell):
        return GAP
    if isinstance(cell, bool) and isinstance(labels, Labels):
        # As an index, True would pick the second of ("true", "false").
        for at, label in enumerate(labels):
            if str(label).lower() in (("true", "yes") if cell else ("false", "no")):
                return at
    elif isinstance(cell, int) and GAP <= cell < len(labels):
        return int(cell)
    raise _unknown(name, labels, cell)


def _unknown(name: Hashable, labels: Sequence[Hashable], cell: Any) -> ValueError:
    indices = f"Its indices run from 0 to {len(labels) - 1}."
    hint = indices if isinstance(labels, range) else offer(cell, labels)
    return ValueError(f"{name!r} has no value {cell!r}. {hint}")


def _is_gap(cell: Any) -> bool:
    return cell is None or cell == ""


def _plain(cell: Any) -> Any:
    """A Python value: `None` for NaN and its kin, and an integer for a whole float."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if type(cell).__name__ in ("NAType", "NaTType") or cell != cell:
        return None
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _unmasked(values: Any) -> Any:
    """A masked array as a plain one, with gaps where it is masked."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    gap = np.float64("nan") if _holds_indices(values) else np.array(None)
    return np.where(np.ma.getmaskarray(values), gap, values.data)


def _holds_indices(values: Any) -> bool:
    return isinstance(values, np.ndarray | jax.Array) and values.dtype.kind in "iuf"


def _distinct(name: Hashable, values: Any) -> tuple[list[Any], Int[np.ndarray, "..."]]:
    """The distinct cells, and which one each cell is. The code -1 is a gap."""
    if hasattr(values, "factorize"):
        codes, distinct = values.factorize()
        return list(map(_plain, distinct)), np.asarray(codes)
    if _holds_indices(values):
        distinct, codes = np.unique(np.asarray(values), return_inverse=True)
        return list(map(_plain, distinct)), codes
    cells, seen = np.asarray(values, object), {}
    try:
        codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells.flat), np.intp)
    except TypeError:
        raise ValueError(f"The values of {name!r} must be labels or indices.") from None
    return list(map(_plain, seen)), codes.reshape(cells.shape)


def _checked_indices(name: Hashable, size: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), GAP, values)
    faults = (values < GAP) | (values >= size)
    if values.dtype.kind == "f":
        faults |= values != values.round()
    if faults.any():
        where = f" in row {np.argmax(faults)}" if values.ndim else ""
        raise ValueError(
            f"{name!r} has no index {values[faults][0]}{where}. An array of numbers holds indices "
            f"from 0 to {size - 1}, or -1 for a gap; labels go in a list or a data frame."
        )
    return values.astype(np.int32)


def _traced_indices(name: Hashable, labels: Sequence[Hashable], values: jax.Array) -> jax.Array:
    if values.dtype.kind not in "biu":
        raise ValueError(f"Traced values of {name!r} must be integers, not {values.dtype}.")
    if values.dtype == bool:
        return jnp.where(values, *(np.int32(_index(name, labels, flag)) for flag in (True, False)))
    indices = values.astype(jnp.int32)
    if values.weak_type and isinstance(labels, Labels):
        # It was a Python integer before `jit` saw it, so it must mean what it means outside.
        for number, at in _numbers(labels).items():
            if number != at and number.is_integer() and abs(number) < 2**31:
                found = values == int(number)
                if number not in labels and _is_index(number, labels):
                    raise_if(found.any(), functools.partial(_ambiguous, name, labels, int(number)))
                indices = jnp.where(found, at, indices)
    return indices
