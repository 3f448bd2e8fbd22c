"""Finding the five columns of a transition table among whatever else a spreadsheet saves."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ._numbers import parse_number
from ._text import line_error, quoted

# The headings of each column, best first, without case, spaces or punctuation.
_HEADINGS = {
    "state": "state currentstate fromstate statefrom states from source src s",
    "action": "action actions act a",
    "next_state": "nextstate tostate stateto newstate statenext nextstates successor next to "
    "destination dest dst target state' s' sprime snext nexts sp s2",
    "probability": "probability transitionprobability probabilities probs prob pr p",
    "reward": "reward rewards payoff rew r",
}
# Brackets hold units, as in "Reward (EUR)".
_DECORATION = re.compile(r"\(.{0,40}?\)|\[.{0,40}?\]|[^\w']|_")
_DIGIT = re.compile(r"\d")
COLUMNS = tuple(_HEADINGS)
_FOOTERS = ("total", "subtotal", "grand total", "sum")
_MOST_TITLE_ROWS = 100

# A row's first line and its cells.
_Row = tuple[int, list[str]]


class Sheet(NamedTuple):
    """The cells of each column as they were written, and the line of each row."""

    states: list[str]
    actions: list[str]
    successors: list[str]
    probs: list[str]
    rewards: list[str]
    lines: list[int]
    delimiter: str


def read_sheet(text: str) -> Sheet:
    """The data rows of delimited text."""
    delimiter, first_line = _find_table(text)
    positions, width = list(range(len(COLUMNS))), len(COLUMNS)
    cells: list[str] = []
    lines: list[int] = []
    for line, row in _rows(text, delimiter):
        if line < first_line:
            continue
        picked = [row[position] if position < len(row) else "" for position in positions]
        # A probability has a digit and its heading has none, which spares data the slower test.
        maybe_header = line == first_line or not _DIGIT.search(picked[3])
        if maybe_header and len(header := _header(line, row)) == len(COLUMNS):
            positions, width = list(header.values()), len(row)
        elif len(row) > width and "".join(row[width:]).strip():
            raise line_error(
                line,
                f"The row has {len(row)} cells, but the table has {width} columns. "
                f"Put quotes around any label or number that contains {delimiter!r}.",
            )
        elif picked[1] or picked[2] or picked[0].strip(": ").casefold() not in _FOOTERS:
            cells += picked
            lines.append(line)
    if not lines:
        raise line_error(first_line, "No rows follow the header.")
    states, actions, successors, probs, rewards = (cells[column::5] for column in range(5))
    return Sheet(states, actions, successors, probs, rewards, lines, delimiter)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Every row that is neither blank nor a comment."""
    # The blank line at the end comes back as an empty row unless an open quote swallows it.
    source = itertools.chain(io.StringIO(text), ["\n"])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    line = last_line = 1
    row: list[str] = []
    try:
        for row in reader:
            content = "".join(row).strip()
            # A label may be "#1", so a comment has a space after its mark or fills one cell.
            comment = content[:1] == "#" and (
                re.match(r"#\s+\S", row[0]) or row[0].strip() == content
            )
            if content and not comment:
                yield line, row
            last_line, line = line, reader.line_num + 1
    except csv.Error as error:
        raise line_error(line, f"The row cannot be read ({error}). Is a quote left open?") from None
    if row:
        raise line_error(last_line, "A quote opens here and never closes.")


def _find_table(text: str) -> tuple[str, int]:
    """The delimiter, and the line of the header or, where there is none, of the first row."""
    declared = re.match(r'"?sep=([^\w"\n])', text, re.IGNORECASE)
    tops: dict[str, list[_Row]] = {}
    for delimiter in declared[1] if declared else "\t;,":
        top = tops[delimiter] = []
        # A wrong delimiter can break the quoting. If the right one does, reading reports it.
        with contextlib.suppress(ValueError):
            top.extend(itertools.islice(_rows(text[: 2**20], delimiter), _MOST_TITLE_ROWS + 1))
    found = [
        (_header(line, row), line, delimiter) for delimiter in tops for line, row in tops[delimiter]
    ]
    header, line, delimiter = max(found, key=lambda item: len(item[0]), default=({}, 1, ","))
    if len(header) == len(COLUMNS):
        return delimiter, line

    for delimiter, top in tops.items():
        # With no header, only a lone cell is taken for a title: anything more could be data.
        wide = ((at, row) for at, row in top if sum(bool(cell.strip()) for cell in row) > 1)
        at, row = next(wide, (1, []))
        if _is_bare_row(row):
            return delimiter, at
    missing = " or ".join(column for column in COLUMNS if column not in header)
    if len(header) > 1:
        raise line_error(line, f"The header has no column named {missing}.")
    raise line_error(
        1,
        f"Expected a header that names {', '.join(COLUMNS)}, or rows of just those five, "
        "separated by commas, semicolons or tabs.",
    )


def _is_bare_row(row: list[str]) -> bool:
    return (
        len(row) >= len(COLUMNS)
        and not "".join(row[len(COLUMNS) :]).strip()
        and not math.isnan(parse_number(row[3]) + parse_number(row[4]))
    )


def _header(line: int, row: list[str]) -> dict[str, int]:
    """The position of each column that this row names."""
    names = [_DECORATION.sub("", cell).casefold() for cell in row]
    header = {}
    for column, headings in _HEADINGS.items():
        if best := next((heading for heading in headings.split() if heading in names), None):
            header[column] = names.index(best)
    for position in header.values():
        if len(header) == len(COLUMNS) and names.count(names[position]) > 1:
            raise line_error(line, f"Two columns are named {quoted(row[position])}. Rename one.")
    return header
