"""The columns of a file or a data frame by what they mean, and their cells as numbers or flags."""

import contextlib
import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from .._checks.validation import refuse
from .headings import field_columns, may_affect_model, missing_roles, repeated, roles_of
from .numbers import decimal_marks, doubtful_mark, parse_column, parse_number
from .text import line_error, quoted

_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "falsch", "faux"], False)
# What data frames and R write for a missing number.
_GAPS = "", "nan", "NaN", "NA", "<NA>", "None", "null", "NULL"
_NOTES = re.compile("note|comment|remark|description", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's cells, as text or as Python values.

    Attributes:
        headings: One for each column.
        cells: A list for each column.
        roles: The position of each column whose heading is known.
        places: The line of each row in a file, or its position in a frame.
        delimiter: What separates the cells of a file. A frame has none.
        header_line: Where the headings are in a file.
        remarks: The line and the cells of each title row and comment.
    """

    headings: Sequence[Any]
    cells: Sequence[list[Any]]
    roles: dict[str, int]
    places: Int[np.ndarray, " n"]
    delimiter: str | None = None
    header_line: int | None = None
    remarks: Sequence[tuple[int, list[str]]] = ()

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    def __getitem__(self, role: str) -> list[Any]:
        return self.cells[self.roles[role]]

    @property
    def unit(self) -> str:
        """What `places` counts."""
        return "row" if self.delimiter is None else "line"

    @property
    def unknown(self) -> list[int]:
        """The columns that have a heading, but not a known one."""
        fields = itertools.chain(*field_columns(self.headings))
        known = {*self.roles.values(), *(at for _, at in fields)}
        return [at for at, name in enumerate(self.headings) if at not in known and name != ""]

    @property
    def is_whole(self) -> bool:
        """Whether this is a table as `to_frame` writes it, whose cells are the very labels."""
        return self.roles.keys() >= {"state_order", "action_order", "probability"}

    def with_cells(self, cells: Mapping[int, list[Any]]) -> Self:
        """With other cells in the columns at these positions."""
        return dataclasses.replace(self, cells=[cells.get(*each) for each in enumerate(self.cells)])

    def name(self, role: str) -> str:
        """A column's heading as it was written, in quotes."""
        return quoted(self.headings[self.roles[role]])

    def where(self, kept: Bool[np.ndarray, " n"]) -> Self:
        """Only these rows."""
        cells = [list(itertools.compress(column, kept.tolist())) for column in self.cells]
        return dataclasses.replace(self, cells=cells, places=self.places[kept])

    def header_error(self, message: str) -> ValueError:
        """An error about a whole column."""
        return line_error(self.header_line, message) if self.header_line else ValueError(message)

    def refuse(self, faults: Any, describe: Callable[[int], str]) -> None:
        """Raise at the first row that has a fault."""
        refuse(np.asarray(faults), lambda row: f"{self.unit} {self.places[row]}: {describe(row)}")

    def refuse_gaps(self, role: str, gaps: Any) -> None:
        """Raise at the first row that lacks this cell."""
        advice = "Fill in the cell, or delete the row; a terminal state needs none."
        self.refuse(gaps, lambda _: f"The {role} is missing. {advice}")

    def numbers(self, role: str, wanted: str, valid: Callable[[Any], Any]) -> Float[Any, " n"]:
        """A column of numbers, each of which is `valid`."""
        cells = self[role]
        values = as_numbers(cells)
        if np.isnan(values).any():
            self.refuse_gaps(role, [cell is None or not str(cell).strip() for cell in cells])
        self.refuse(~valid(values), lambda row: f"The {role} {quoted(cells[row])} is not {wanted}.")
        return values

    def amounts(self, role: str, wanted: str, valid: Callable[[Any], Any]) -> Float[Any, " n"]:
        """`numbers` that may be large. 1,234 is a decimal only if the table has no other mark."""
        values, cells = self.numbers(role, wanted, valid), self[role]
        # Few decimals are a mark of such a number, which spares most cells the slower test.
        is_short = abs(values.clip(-1e6, 1e6).round(5) - values) < 1e-12
        short = itertools.compress(cells, is_short.tolist())
        doubtful = {cell: mark for cell in _texts(short) if (mark := doubtful_mark(cell))}
        if not doubtful:
            return values
        beside = [self[other] for other in ("probability", "reward", "cost") if other in self]
        # Spreadsheets separate by semicolons where the comma is taken, so a point is no default.
        marks = decimal_marks(_texts(*beside)) or ({"."} if self.delimiter != ";" else None)

        def describe(row: int) -> str:
            mark, value = doubtful[cells[row]], values[row]
            return (
                f"The {role} {quoted(cells[row])} is ambiguous, as {mark!r} could mark thousands "
                f"or decimals. Write {1000 * value:g} or {f'{value:.4f}'.replace('.', mark)}."
            )

        if unclear := {cell for cell, mark in doubtful.items() if marks != {mark}}:
            self.refuse([cell in unclear for cell in cells], describe)
        return values

    def flags(self, role: str, default: bool = False) -> Bool[np.ndarray, " n"]:
        """A column of true and false. Empty cells are `default`, unless the rest all are."""
        if role not in self:
            return np.full(len(self.places), default)
        cells = self[role]
        meaning = {cell: _flag(cell) for cell in set(cells)}
        blank = default and (False in meaning.values() or True not in meaning.values())
        meaning = {cell: blank if is_gap(cell) else flag for cell, flag in meaning.items()}
        if None in meaning.values():
            self.refuse(
                [meaning[cell] is None for cell in cells],
                lambda row: (
                    f"The column {self.name(role)} takes true or false, not {quoted(cells[row])}."
                ),
            )
        return np.fromiter(map(meaning.get, cells), bool)

    def refuse_unread(self) -> None:
        """Refuse a column that is not known, if leaving it out could change the model."""
        for at in self.unknown:
            heading, cells = self.headings[at], self.cells[at]
            # Beside `terminated` and `truncated`, `done` only says that one of them holds.
            spare = "truncated" in self and "done" in str(heading).lower()
            spare &= "terminated" in self and "termina" in self.name("terminated").lower()
            spare |= any(cells == self[r] for r in ("terminated", "truncated") if r in self)
            if may_affect_model(heading, self.roles) and not spare:
                self._refuse_if_numeric(heading, cells)
            if self.delimiter == "," and at - 1 in self.roles.values() and _NOTES.match(heading):
                self._refuse_split(heading, self.cells[at - 1], cells)

    def _refuse_if_numeric(self, heading: Any, cells: list[Any]) -> None:
        idle = {cell for cell in set(cells) if is_gap(cell)}
        if all(_flag(c) is not None or not math.isnan(as_number(c)) for c in set(cells) - idle):
            self.refuse(
                [cell not in idle for cell in cells],
                lambda _: (
                    f"The column {quoted(heading)} seems to bear on the model, but its meaning is "
                    "not known. Work it into a column such as reward, cost, terminated, available "
                    "or count, or else delete or rename it."
                ),
            )

    def _refuse_split(self, heading: str, before: list[str], cells: list[str]) -> None:
        split = re.compile(r"\W?\d+,\d+(\.\d+)?")
        joined = list(map(",".join, zip(before, cells, strict=True)))
        # A column of notes that holds nothing but numbers is meant that way.
        faults = [split.fullmatch(text) is not None for text in joined]
        if not all(faults) or len(faults) == 1:
            self.refuse(
                faults,
                lambda row: (
                    f"{quoted(joined[row])} may be one number that runs on into the column "
                    f"{quoted(heading)}. Put it in quotes, or add a word to the note."
                ),
            )


def frame_columns(frame: Any) -> Columns:
    """The columns of a table of outcomes or a log, in a data frame or a mapping from headings."""
    frame, headings = _with_headings(frame)
    roles = roles_of(headings)
    if missing := missing_roles(roles):
        raise ValueError(f"There is no column named {' or '.join(missing)}, only {headings}.")
    for heading in repeated(headings, roles):
        raise ValueError(f"Two columns are named {quoted(heading)}. Rename one.")
    cells = list(listed_columns(frame).values())
    fields = (at for _, at in itertools.chain(*field_columns(headings)))
    for at in {roles["state"], roles["next_state"], *fields}:
        # The float32 nearest to 0.1 must match the 0.1 of a wider column.
        if str(getattr(frame[headings[at]], "dtype", "")).lower() == "float32":
            short = {x: float(str(np.float32(x))) for x in set(cells[at]) if isinstance(x, float)}
            cells[at] = [short.get(cell, cell) for cell in cells[at]]
    if not cells[0]:
        raise ValueError("There are no rows.")
    return Columns(headings, cells, roles, np.arange(len(cells[0])))


def listed_columns(frame: Any) -> dict[Any, list[Any]]:
    """Any frame of pandas or Polars, or any mapping of columns, as lists of one length."""
    frame, headings = _with_headings(frame)
    for heading in (heading for heading in headings if headings.count(heading) > 1):
        raise ValueError(f"Two columns are named {quoted(heading)}. Rename one.")
    columns = {heading: _listed(heading, frame[heading]) for heading in headings}
    for heading, column in columns.items():
        if len(column) != (count := len(columns[headings[0]])):
            raise ValueError(f"The column {quoted(heading)} has {len(column)} rows, not {count}.")
    return columns


def _with_headings(frame: Any) -> tuple[Any, list[Any]]:
    if any(getattr(getattr(frame, "index", None), "names", ())):  # pandas can hide columns there
        frame = frame.reset_index(allow_duplicates=True)
        frame = frame.loc[:, ~frame.columns.duplicated()]
    is_frame = hasattr(frame, "shape") and hasattr(frame, "columns")
    if not (is_frame or isinstance(frame, Mapping)):
        raise TypeError(
            f"Expected a data frame, a mapping of columns or a path, not {type(frame).__name__}."
        )
    return frame, list(frame if isinstance(frame, Mapping) else frame.columns)


def is_gap(cell: Any) -> bool:
    """Whether a cell that should hold a number or a flag holds nothing."""
    return cell is None or (isinstance(cell, str) and cell.strip() in _GAPS)


def as_number(cell: Any) -> float:
    """The value of a cell, or NaN if it is not a number."""
    if isinstance(cell, str):
        return parse_number(cell)
    return float(cell) if isinstance(cell, numbers.Number | np.bool_) else math.nan  # pyright: ignore[reportArgumentType]


def as_numbers(cells: list[Any]) -> Float[np.ndarray, " n"]:
    """`as_number` of every cell."""
    kinds = set(map(type, cells))
    if kinds == {str}:
        return parse_column(cells)
    if kinds <= {float, int, bool}:
        return np.array(cells, float)
    return np.fromiter(map(as_number, cells), float)


def _texts(*columns: Iterable[Any]) -> set[str]:
    return {cell for cell in set().union(*columns) if isinstance(cell, str)}


def _flag(cell: Any) -> bool | None:
    if (flag := _FLAGS.get(str(cell).strip().lower())) is None:
        return {0: False, 1: True}.get(as_number(cell))  # pyright: ignore[reportArgumentType]
    return flag


def _listed(heading: Any, column: Any) -> list[Any]:
    """Hashable Python values, with `None` for each that is missing or masked."""
    if hasattr(column, "isna"):
        column = column.astype(object).where(~column.isna(), None) if column.hasnans else column
    if isinstance(column, str) or not np.iterable(column):
        raise ValueError(f"The column {quoted(heading)} must have a cell for each row.")
    read = getattr(column, "to_list", None) or getattr(column, "tolist", None)
    cells = read() if read else list(column)
    kinds = set(map(type, cells))
    if kinds <= {str, int, bool} or (kinds == {float} and not math.isnan(sum(cells))):
        return cells
    return list(map(_plain, cells))


def _plain(cell: Any) -> Any:
    if isinstance(cell, float):
        return None if cell != cell else float(cell)
    with contextlib.suppress(AttributeError):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return tuple(cell.items())
    return tuple(map(_plain, cell)) if isinstance(cell, list) else cell
