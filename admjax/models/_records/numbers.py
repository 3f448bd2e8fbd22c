"""Numbers as spreadsheets display them."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([,.' ])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d*)?")
# One mark before three digits: a decimal mark in some countries, and thousands in the others.
_TWO_WAYS = re.compile(r"\D*[1-9]\d{0,2}([.,])\d{3}\D*")
_FRACTION = re.compile(r"([+-]?\d+) */ *([1-9]\d*)")
_SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | dict.fromkeys("$€£¥")
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'"}
)


def parse_number(cell: str) -> float:
    """The value of a cell, or NaN if it is not a number. A lone point or comma is a decimal mark.

    Example:
        >>> [parse_number(cell) for cell in ("0,25", "25 %", "1/4", "($1,234.50)", "n/a")]
        [0.25, 0.25, 0.25, -1234.5, nan]
    """
    cell = cell.translate(_SYMBOLS).strip()
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1].strip()
    if cell.endswith("%"):
        return _decimal(cell[:-1]) / 100
    if fraction := _FRACTION.fullmatch(cell):
        return float(fraction[1]) / float(fraction[2])
    return _decimal(cell)


def parse_column(cells: list[str]) -> Float[np.ndarray, " n"]:
    """`parse_number` of every cell, at NumPy's speed where all are plain."""
    if "_" not in "".join(cells):  # which Python alone reads in a number
        with contextlib.suppress(ValueError):
            return np.array(cells, float)
    return np.fromiter(map(functools.cache(parse_number), cells), float)


def doubtful_mark(cell: str) -> str | None:
    """The mark in a number such as 1,234, which could as well separate thousands."""
    match = _TWO_WAYS.fullmatch(cell)
    return match[1] if match else None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these numbers use, beyond doubt, before their decimals."""
    marks: set[str] = set()
    for cell in cells:
        mark = "," if cell.rfind(",") > cell.rfind(".") else "."
        if mark not in marks and cell.count(mark) == 1 and not doubtful_mark(cell):
            marks.add(mark)
    return marks


def _decimal(text: str) -> float:
    text = text.strip()
    if not doubtful_mark(text) and (grouped := _GROUPED.fullmatch(text)):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    text = text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else math.nan
