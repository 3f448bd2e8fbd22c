"""Labels as cells that a spreadsheet neither runs nor turns into a number or a date.

A word stands for itself. Other text follows an apostrophe. Any other label is JSON, as is text
that a cell could not keep.
"""

import json
import re
from collections.abc import Hashable
from typing import Any

from ...models._records import tidy
from .._text.notes import from_json, restorable, to_json

# Text that starts with a letter, and yet would be read as something else.
_NOT_A_WORD = re.compile(
    r"(true|false|wahr|falsch|vrai|faux|null|nan|inf|infinity)$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\W{0,2}\d",
    re.IGNORECASE,
)
# Where semicolons separate the cells, what follows one would be a cell of its own.
_HIDDEN_FORMULA = re.compile(r";\W")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def label_cell(kind: str, label: Hashable) -> str:
    """The cell from which `as_label` gives the label back."""
    label = restorable(kind, label)
    if not isinstance(label, str):
        return _escaped(label)
    if label != tidy(label) or not label.isprintable() or _HIDDEN_FORMULA.search(label):
        return _escaped(label)
    return label if label[:1].isalpha() and not _NOT_A_WORD.match(label) else f"'{label}"


def as_label(cell: str, decimal_comma: bool) -> Hashable:
    """The label in a cell, also once a spreadsheet has saved it again; `None` if it is empty."""
    text = tidy(cell)
    if not text or text[0] == "'":
        return text[1:] if text else None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text[0].isalpha() and not _NOT_A_WORD.match(text):
        return text
    is_decimal = decimal_comma and _DECIMAL_COMMA.fullmatch(text)
    try:
        label = from_json(json.loads(text.replace(",", ".") if is_decimal else text))
    except (ValueError, RecursionError):
        return text
    return label if label == label else None


def as_shown(value: Any) -> str:
    """Any cell of a frame, for people to read."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    text = str(value)
    return text if isinstance(value, tuple) and _is_inert(text) else label_cell("cell", text)


def _is_inert(text: str) -> bool:
    return text[:1] == "(" and text.isprintable() and ";" not in text


def _escaped(label: Hashable) -> str:
    return to_json(label).replace(";", r"\u003b")
