"""Finding a table among whatever else a spreadsheet saves."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from .columns import Columns
from .headings import missing_roles, repeated, roles_of
from .numbers import parse_number
from .settings import is_setting
from .text import line_error, quoted

# The columns of a table with no header.
_BARE = "state", "action", "next_state", "probability", "reward"
_FOOTERS = "total", "subtotal", "grand total", "sum"
_MOST_TITLE_ROWS = 100

# A row's first line and its cells.
_Row = tuple[int, list[str]]


def read_sheet(text: str) -> Columns:
    """The columns of delimited text."""
    delimiter, first_line, header = _find_table(text)
    headings = header or list(_BARE)
    roles, width = roles_of(headings), len(headings)
    state, action, successor = (roles[role] for role in _BARE[:3])
    paid, order = roles.get("reward", roles.get("cost", 0)), None
    cells, lines, remarks = [], [], []
    *head, body = text.split("\n", first_line)
    top = "\n".join(head)
    splits = header and len(head) == first_line and not top.count('"') % 2
    bulk = _plain_columns(body, delimiter, width, successor, paid) if splits else None
    for line, row in _rows(top if bulk else text, delimiter):
        # Nearly every row is plain data, which a number in the reward's column shows.
        plain = len(row) == width and row[successor] and row[paid][-1:].isdigit()
        if not plain or order or line <= first_line or row[0].lstrip()[:1] == "#":
            if header and line == first_line:
                # A sheet may have `gamma` and its value to the right of the headings.
                numbered = any(not math.isnan(parse_number(cell)) for cell in header)
                remarks += [(line, header)] * numbered
                continue
            if line < first_line or _is_comment(row) or is_setting(row):
                remarks.append((line, row))
                continue
            if not "".join(row).strip():
                continue
            if not any(map(str.isdigit, "".join(row[paid : paid + 1]))) and _is_header(row):
                order = _order(line, _trimmed(row), headings)
                continue
            if "".join(row[width:]).strip():
                raise _overrun(line, len(_trimmed(row)), width, delimiter)
            row = (row + [""] * width)[:width]
            row = [row[at] for at in order] if order else row
            if not (row[action] or row[successor]) and _is_footer(row[state], row[0]):
                continue
        cells += row
        lines.append(line)
    if not (lines or bulk):
        raise line_error(first_line, "No rows follow the header.")
    by_column = bulk or [cells[at::width] for at in range(width)]
    places = first_line + 1 + np.arange(len(bulk[0])) if bulk else np.array(lines)
    columns = Columns(headings, by_column, roles, places, delimiter, first_line, remarks)
    _refuse_headless(columns)
    return columns


def _plain_columns(
    body: str, delimiter: str, width: int, successor: int, paid: int
) -> list[list[str]] | None:
    """The columns in one split, if every line is plain data, as in a long log from a program."""
    if delimiter == " " or any(mark in body for mark in ('"', "#", f"{delimiter} ", "\n ")):
        return None
    body = body.rstrip("\n")
    if body[:1] == " " or {line.count(delimiter) for line in body.split("\n")} != {width - 1}:
        return None
    cells = body.replace("\n", delimiter).split(delimiter)
    columns = [cells[at::width] for at in range(width)]
    plain = all(columns[successor]) and all(cell[-1:].isdigit() for cell in set(columns[paid]))
    return columns if plain else None


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Every row that has a cell."""
    # The blank line at the end comes back as an empty row unless an open quote swallows it.
    source = itertools.chain(io.StringIO(text), ["\n"])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    line = last_line = 1
    row: list[str] = []
    try:
        for row in reader:
            if any(row):
                yield line, row
            last_line, line = line, reader.line_num + 1
    except csv.Error as error:
        raise line_error(line, f"The row cannot be read ({error}). Is a quote left open?") from None
    if row:
        raise line_error(last_line, "A quote opens here and never closes.")


def _is_comment(row: list[str]) -> bool:
    """A label may be "#1", so a comment has a space after its mark or fills one cell."""
    first = row[0].strip()
    return first[:1] == "#" and (first[1:2].isspace() or first == "".join(row).strip())


def _is_header(row: list[str]) -> bool:
    return not missing_roles(roles_of(row))


def _is_footer(*cells: str) -> bool:
    return any(cell.strip(": ").casefold() in _FOOTERS for cell in cells)


def _trimmed(row: list[str]) -> list[str]:
    """The cells without their padding, up to the last that holds anything."""
    cells = [cell.strip() for cell in row]
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _order(line: int, header: list[str], first: list[str]) -> list[int] | None:
    """Where a later header has each column of the first, if not in the same place."""
    now, before = roles_of(header), roles_of(first)
    rest = [at for at in range(len(header)) if at not in now.values()]
    if now.keys() != before.keys() or len(header) != len(first):
        raise line_error(line, "This header has other columns than the rows above it.")
    if now == before:
        return None
    moved = {before[role]: at for role, at in now.items()}
    return [moved[at] if at in moved else rest.pop(0) for at in range(len(first))]


def _overrun(line: int, count: int, width: int, delimiter: str) -> ValueError:
    return line_error(
        line,
        f"The row has {count} cells, but the header names {width} columns. Put quotes around any "
        f"label or number that contains {delimiter!r}, or give the further column a heading.",
    )


def _refuse_headless(columns: Columns) -> None:
    """Only the first columns may lack a heading: data frames put their index there."""
    for at in range(min(columns.roles.values()), len(columns.headings)):
        if not columns.headings[at] and "".join(cells := columns.cells[at]).strip():
            columns.refuse(
                [bool(cell.strip()) for cell in cells],
                lambda row, cells=cells: (
                    f"The cell {quoted(cells[row])} is in a column with no heading. Give it one, "
                    f"or put quotes around any label or number that contains {columns.delimiter!r}."
                ),
            )


def _find_table(text: str) -> tuple[str, int, list[str] | None]:
    """The delimiter, and the header with its line or, where there is none, the first row's line."""
    declared = re.match(r'"?sep=([^\w"\n])', text, re.IGNORECASE)
    tops: dict[str, list[_Row]] = {}
    comments: list[tuple[str, int, list[str]]] = []
    for delimiter in declared[1] if declared else "\t;,| ":
        top = tops[delimiter] = []
        # A wrong delimiter can break the quoting. If the right one does, reading reports it.
        with contextlib.suppress(ValueError):
            for line, row in _rows(text[: 2**20], delimiter):
                if _is_comment(row) or (delimiter == " " and row[0] == "#"):
                    comments.append((delimiter, line, _trimmed(row[row[0] == "#" :])))
                elif len(top) <= _MOST_TITLE_ROWS:
                    top.append((line, _trimmed(row)))
                else:
                    break

    def is_all_known(row: list[str]) -> bool:
        return len(row) >= 4 and len(roles_of(row)) == len(row)

    # Prose has words such as "state" too, so there every word must be a heading. NumPy's savetxt
    # writes the header as a comment.
    rows = [(mark, *row) for mark, top in tops.items() for row in top]
    rows = [each for each in rows if each[0] != " " or is_all_known(each[2])]
    rows += [each for each in comments[:1000] if is_all_known(each[2])]
    for delimiter, line, row in rows:
        if len(row) >= 4 and _is_header(row):
            for heading in repeated(row, roles_of(row)):
                raise line_error(line, f"Two columns are named {quoted(heading)}. Rename one.")
            return delimiter, line, row

    for delimiter, top in tops.items():
        # With no header, only a lone cell is taken for a title: anything more could be data.
        line, row = next((each for each in top if sum(map(bool, each[1])) > 1), (1, []))
        if len(row) == len(_BARE) and not math.isnan(parse_number(row[3]) + parse_number(row[4])):
            return delimiter, line, None
    found = [(missing_roles(roles_of(row)), line) for _, line, row in rows]
    missing, line = min(found, key=lambda each: len(each[0]), default=(_BARE, 1))
    if len(missing) <= 2:
        raise line_error(line, f"The header has no column named {' or '.join(missing)}.")
    raise line_error(
        1,
        f"Expected a header that names {', '.join(_BARE)}, or rows of just those five, "
        "separated by commas, semicolons or tabs.",
    )
