"""From the cells that name states or actions to labels and indices."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ...core._errors import suggestion
from .._checks.validation import as_array
from .._labels.labels import GAP, Labels
from .._labels.records import Record, by_field
from .columns import Columns
from .text import quoted

# A leading zero, as in 007, marks a name, and so does an exponent with no sign, as in 2E5.
_NUMBER = re.compile(
    r"[+-]?(?:(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,30})?|\.[0-9]{1,30})(?:[eE][+-][0-9]{2})?"
)
_WHOLE = re.compile("[1-9][0-9]{0,17}")
_INVISIBLE = re.compile("[\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}]")
# What a slip adds to a label: spacing, a comment mark, a full stop, or zeros around a number.
_SLIPS = re.compile(r"[\s\x00]+|^#(?=.)|(?<=.)\.0*$|^(?=\d++$)0+(?=\d)")
_DECIMAL_ZEROS = re.compile(r"^(-?\d+,\d*?)0+$")
# Computed labels differ in their last digits, as 0.1 + 0.2 and 0.3 do.
_DIGITS = 14
_NOT_NUMBERS = {"nan", "NaN", "NA", "<NA>"}
# A spreadsheet's formula gave no label.
_ERRORS = "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"


@dataclasses.dataclass(frozen=True)
class Labelled:
    """The distinct labels of some cells, and each cell's index among them: `GAP` if it is empty."""

    labels: Any
    indices: Int[np.ndarray, "n column"]

    @functools.cached_property
    def _by_meaning(self) -> dict[Hashable, int]:
        return {meaning(label): at for at, label in reversed(list(enumerate(self.labels)))}

    def find(self, label: Any) -> int | None:
        """A label's index. It may come as text, since a file does not say if its 3 is a number."""
        if label in self.labels:
            return self.labels.index(label)
        if isinstance(label, list) or getattr(label, "ndim", 0):
            return None
        text = str(label)
        keys = meaning(text), text.replace(" ", ""), text.lower() * isinstance(label, bool)
        return next((self._by_meaning[key] for key in keys if key in self._by_meaning), None)

    def index(self, keyword: str, label: Any) -> int:
        """`find`, or an error that names the keyword."""
        if (index := self.find(label)) is None:
            names = [str(each)[:60] for each in self.labels[:10_000]]
            hint = suggestion(str(label)[:60], names, labels=True)
            raise ValueError(f"{keyword} names {quoted(str(label))}, which is not a state. {hint}")
        return index

    def start(self, start: Any) -> Any:
        """Probabilities by state: from those, from a label, or from a mapping of labels."""
        if not hasattr(start, "items"):
            if self.find(start) is None and np.ndim(start):
                return as_array("start", start)
            start = {start.item() if hasattr(start, "item") else start: 1}
        shares: list[Any] = [0] * len(self.labels)
        for label, share in start.items():
            shares[self.index("start", label)] += share
        return as_array("start", shares)

    def terminal(self, terminal: Any) -> Bool[np.ndarray, " s"]:
        """A flag for each state: from those, from a label, or from several."""
        count = len(self.labels)
        given = terminal.tolist() if hasattr(terminal, "tolist") else terminal
        is_label = isinstance(given, tuple) and self.find(given) is not None
        if is_label or isinstance(given, str) or not np.iterable(given):
            given = [given]
        elif isinstance(given, Mapping):
            given = [label for label, flag in given.items() if flag]
        elif isinstance(given, Sequence) and len(given) == count and set(given) <= {0, 1}:
            return np.array(given, bool)
        return np.isin(np.arange(count), [self.index("terminal", label) for label in given])


def labelled(*columns: list[Any], apart: Any = ()) -> Labelled:
    """Labels in order of first appearance, row by row, or in numeric order if all are numbers.

    Cells that spell the same number are one label, unless they are among those kept `apart`.
    Records are sorted by their fields.
    """
    cells: list[Any] = [None] * (len(columns) * len(columns[0]))
    for at, column in enumerate(columns):
        cells[at :: len(columns)] = column
    keys = {cell: tidy(cell) if cell in apart else meaning(cell) for cell in dict.fromkeys(cells)}
    label_of: dict[Any, Any] = {}
    for cell, key in keys.items():
        label_of.setdefault(key, key if isinstance(cell, float) else tidy(cell))
    # Among numbers, NaN and NA are what a program wrote for a missing one.
    numeric = all(type(key) in (int, float) for key in label_of.keys() - {None, *_NOT_NUMBERS})
    missing = _NOT_NUMBERS if numeric and label_of.keys() - _NOT_NUMBERS else ()
    for key in None, *_ERRORS, *missing:
        label_of.pop(key, None)
    if all(type(key) is int for key in label_of):
        label_of = {key: key for key in label_of}
    if all(type(label) in (int, float) for label in label_of.values()):
        label_of = {key: label_of[key] for key in sorted(label_of)}
    if label_of and all(isinstance(label, Record) for label in label_of.values()):
        records = Labels(label_of.values())
        ranks = [places for _, places in by_field(records).values()] or [range(len(records))]
        label_of = {records[at]: records[at] for at in np.lexsort(ranks[::-1])}
    position = {key: index for index, key in enumerate(label_of)}
    index_of = {cell: position.get(key, GAP) for cell, key in keys.items()}
    indices = np.fromiter(map(index_of.get, cells), np.int32).reshape(-1, len(columns))
    return Labelled(Labels(label_of.values()), indices)


def meaning(cell: Any) -> Hashable:
    """What all the spellings of a label share: its number, if it is one. `None` is no label."""
    if isinstance(cell, str):
        text = tidy(cell)
        if _WHOLE.fullmatch(text):  # A log may number a million episodes.
            return int(text)
        if not _NUMBER.fullmatch(number := text.replace("\N{MINUS SIGN}", "-")):
            return text or None
        cell = Decimal(number)
    elif not isinstance(cell, float) or not math.isfinite(cell):
        return cell
    if cell == int(cell):
        return int(cell)
    rounded = float(f"{float(cell):.{_DIGITS}g}")
    return int(rounded) if rounded.is_integer() else rounded


def spelling_variants(*columns: list[Any]) -> list[list[str]]:
    """The groups of cells that spell one fraction in several ways, such as 1.1 and 1.10."""
    groups: dict[float, list[str]] = {}
    for cell in set().union(*columns):
        if isinstance(cell, str) and "." in cell and isinstance(key := meaning(cell), float):
            groups.setdefault(key, []).append(cell)
    return [group for group in groups.values() if len(set(map(tidy, group))) > 1]


def refuse_lookalikes(
    columns: Columns, kind: str, named: Labelled, meant: Bool[np.ndarray, " label"]
) -> None:
    """Refuse two labels that differ by a slip, unless both are used as if they were `meant`."""
    seen: dict[str, int] = {}
    for index, label in enumerate(named.labels):
        if not isinstance(label, str):
            continue
        plain = _SLIPS.sub("", unicodedata.normalize("NFKC", label).casefold())
        plain = _DECIMAL_ZEROS.sub(r"\1", plain) if columns.delimiter == ";" else plain
        twin = seen.setdefault(plain, index)
        if twin != index and not (meant[twin] and meant[index]):
            suspect, other = (twin, index) if meant[index] else (index, twin)
            here, there = (columns.places[(named.indices == i).any(1)][0] for i in (suspect, other))
            raise ValueError(
                f"{columns.unit} {here}: The {kind}s {quoted(named.labels[suspect])} and "
                f"{quoted(named.labels[other])} ({columns.unit} {there}) are so alike that one is "
                "probably a typo. Spell them the same, or make them differ by more than letter "
                "case and spacing."
            )


def tidy(cell: Any) -> Any:
    """Text without its padding and invisible marks, and with accents in one form."""
    if not isinstance(cell, str):
        return cell
    if cell.isascii():
        return cell.strip()
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", cell).strip())
