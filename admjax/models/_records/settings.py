"""The discount, horizon, start and terminal states that a table states beside its rows."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .columns import Columns, as_number, as_numbers, is_gap
from .labels import labelled
from .text import line_error, quoted

_NUMBERS = {"gamma": "a number from 0 to 1", "horizon": "a whole number of steps"}
_MINIMISED = re.compile(r"(values?|objective|goal|sense)\W+(costs?|min\w*( .*)?)", re.IGNORECASE)
_SPOKEN = {"gamma": "discount", "terminal": "list of terminal states"}
_UNLIMITED = "inf", "infinite", "infinity", "none", "\N{INFINITY}"
_NAMES = {
    "gamma": "gamma|\N{GREEK SMALL LETTER GAMMA}|discount(?:[ _]?factor)?",
    "horizon": "(?:time[ _]?)?horizon|time[ _]?limit|max[ _]?(?:episode[ _]?)?steps",
    "start": "(?:start|starting|initial)(?:[ _]?state)?",
    "terminal": "terminal(?:[ _]?states?)?",
}
# These could be a discount or the opposite of one.
_RATES = "discounting|beta|\N{GREEK SMALL LETTER BETA}|(?:discount|interest)[ _]?rate"
_UNITS = r"(?: ?\([^)]{0,40}\))?"

_HEAD = rf"(?:{'|'.join(_NAMES.values())}){_UNITS}(?: *+[\t:=]| ++(?=[\d.]))"
_FIRST = re.compile(
    rf"(?:^|(?<=[\t,;])|(?<=[,;] )|\b(?=(?:{_NAMES['start']}|{_NAMES['terminal']}) *+=)){_HEAD}",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    rf"{_HEAD}\s*+.+?(?=(?<![\s,;])[\s,;]++(?:and )?{_HEAD}|$)", re.IGNORECASE | re.DOTALL
)
# Names with a number that is no setting: a version, as in "Beta 2", or a year among other words.
_YEAR = r"(?-i:Horizon|HORIZON) +20(?!00)\d\d\b"
_PROPER_NAMES = re.compile(
    rf"\b(?:{_NAMES['gamma']}|{_RATES}) ++(?:[2-9]|[1-9]\d++)(?![\d.,/]*+ ?(?:%|per ?cent|e-))(?!/)"
    rf"|\b(?:(?<=[a-z] )(?<!time ){_YEAR}|{_YEAR}(?=\W++\w))(?! *+(?:time ?)?(?:step|period|stage))"
    rf"(?!\W++(?:and )?{_HEAD})",
    re.IGNORECASE,
)
_DATE = re.compile(
    r"\b(?:(?:19|20)\d\d|\d+([-/.])\d+\1\d+|\d\d?:\d\d|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    r"|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|(?:sep|sept|nov|dec)(?:ember)?|oct(?:ober)?)\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W_]+")


def settings(columns: Columns, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords, and what the table states of those that are not among them."""
    for line, row in () if "cost" in columns else columns.remarks:
        if _MINIMISED.fullmatch(" ".join(row).strip("# ")):
            raise line_error(line, "Rewards are maximised. To minimise, call their column cost.")
    found = dict(keywords)
    for name in _NAMES:
        given = name in keywords
        # A keyword overrides one value, but it cannot stand for a value that varies by row.
        stated = [*(() if given else _in_remarks(columns, name)), *_in_column(columns, name, given)]
        remedy = f"rename the column {columns.name(name)}" if name in columns else "reword it"
        for place, value in stated:
            if value is None and not given:
                raise ValueError(
                    f"{columns.unit} {place}: This seems to state the {_SPOKEN.get(name, name)}, "
                    f"but not as {name!r} and then {_NUMBERS[name]}. Pass {name}=, or {remedy}."
                )
            if value != stated[0][1]:
                raise ValueError(
                    f"{columns.unit} {place}: The {_SPOKEN.get(name, name)} is {quoted(value)} "
                    f"here, but {quoted(stated[0][1])} in {columns.unit} {stated[0][0]}. A model "
                    f"has only one. If the word means something else here, {remedy}."
                )
            found.setdefault(name, value)
    return found


def is_setting(row: list[str]) -> bool:
    """Whether a row among the data holds only the name of a setting and its value."""
    cells = [cell.strip(": ") for cell in row if cell.strip()]
    names = f"{_NAMES['gamma']}|{_NAMES['horizon']}"  # A state may well be called start.
    return len(cells) == 2 and bool(re.fullmatch(names, cells[0], re.IGNORECASE))


def ends_by_discount(columns: Columns) -> Any:
    """The rows whose discount factor is 0 among others that are not, which marks an ending."""
    if "gamma" not in columns or _may_be_price(columns):
        return False
    discounts = as_numbers(columns["gamma"])
    return (discounts == 0) & (discounts >= 0.5).any()


def _may_be_price(columns: Columns) -> bool:
    """Whether the column of discounts has a heading that would suit money off as well."""
    return not re.search("gamma|\N{GREEK SMALL LETTER GAMMA}|factor", columns.name("gamma").lower())


def _in_column(columns: Columns, name: str, given: bool) -> Iterator[tuple[int, Any]]:
    """Each different cell in the column of a setting, with its first row."""
    if name not in columns or (name == "start" and (given or "probability" in columns)):
        return
    if name == "start":
        raise columns.header_error(
            f"The column {columns.name(name)} is not read. Pass the start as start=."
        )
    if name == "gamma" and given and _may_be_price(columns) and any(as_numbers(columns[name]) > 1):
        return  # No discount factor is above 1, so the column is a note.
    ends = name == "gamma" and np.any(ends_by_discount(columns))
    firsts = dict(zip(columns[name][::-1], columns.places[::-1].tolist(), strict=True))
    for cell, place in sorted(firsts.items(), key=lambda item: item[1]):
        if not (is_gap(cell) or _is_unlimited(name, cell) or (ends and as_number(cell) == 0)):
            value = _number(name, cell)
            low = name == "gamma" and _may_be_price(columns) and as_number(cell) < 0.5
            yield place, None if low and not given else value


def _in_remarks(columns: Columns, name: str) -> Iterator[tuple[int, Any]]:
    """What titles and comments say, such as `discount,0.9`. `None` is an unclear statement."""
    flags, word = re.IGNORECASE, f"(?:{_NAMES[name]}){_UNITS}"
    if name in _NUMBERS:
        clear = re.compile(rf"(?:^|\t){word}[\s:=]++([^\t]++)(?!\t\d)", flags)
        loose = rf"\b(?:{_NAMES[name]}{f'|{_RATES}' * (name == 'gamma')})"
        hinted = re.compile(rf"{loose}(?:\W++(?:is|of)\b)?\W++\d|(?:^|\t){word}(?:\t|$)", flags)
    else:
        clear = hinted = re.compile(rf"^{word} *+[\t:=]\s*+(.+)", flags)
    for line, text in _statements(columns):
        match = clear.search(text)
        if match and name not in _NUMBERS:
            if (states := _states(columns, name, line, match[1])) is not None:
                yield line, states
        elif match and (value := _number(name, match[1])) is not None:
            yield line, value
        elif hinted.search(text) and not (match and _is_unlimited(name, match[1])):
            yield line, None


def _states(columns: Columns, name: str, line: int, text: str) -> str | list[str] | None:
    """The start or the terminal states that a remark names, unless it is prose."""
    states = labelled(columns["state"], columns["next_state"])
    named = text.split("\t") if name == "terminal" else [text]
    try:
        for label in named:
            states.index(name, label)
    except ValueError as error:
        if _is_prose(text, map(str, states.labels)):
            return None
        raise line_error(line, f"{error} Reword the line, or pass {name}=.") from None
    return named if name == "terminal" else text


def _is_unlimited(name: str, cell: Any) -> bool:
    return name == "horizon" and str(cell).strip().lower() in _UNLIMITED


def _number(name: str, cell: Any) -> float | int | None:
    value = as_number(cell)
    if name == "horizon":
        return int(value) if 1 <= value < math.inf and value.is_integer() else None
    # A discount of 5% is a rate.
    return value if (0.5 if "%" in str(cell) else 0) <= value <= 1 else None


def _statements(columns: Columns) -> Iterator[tuple[int, str]]:
    """The remarks and their lines, cut before each setting's name, with tabs between cells."""
    for line, row in columns.remarks:
        if line == columns.header_line:  # The heading of a column with cells states nothing.
            row = [name for name, cells in zip(row, columns.cells, strict=False) if not any(cells)]
        text = "\t".join(filter(None, map(str.strip, row))).lstrip("# ")
        text = _PROPER_NAMES.sub("name", text)
        first = _FIRST.search(text)
        found = _STATEMENT.findall(text, first.start()) if first else []
        for part in [text[: first.start()], *found] if first and found else [text]:
            yield line, part


def _is_prose(text: str, labels: Iterator[str]) -> bool:
    """Whether what follows "Start:" is a date, or several words that have nothing of a label."""
    words = set(_WORD.findall(text.lower()))
    known = {word for label in labels for word in _WORD.findall(label.lower())}
    spelt = {word for word in words if not word.isdigit()}
    if _DATE.search(text):
        return not spelt & known
    return len(spelt) > 1 and not words & known
