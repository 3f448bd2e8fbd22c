"""What the titles and comments of a table state, told apart from their prose."""

import re
from collections.abc import Iterator

from .columns import Columns

NAMES = {
    "gamma": "gamma|\N{GREEK SMALL LETTER GAMMA}|discount(?:[ _]?factor)?",
    "horizon": "(?:time[ _]?)?horizon|time[ _]?limit|max[ _]?(?:episode[ _]?)?steps",
    "start": "(?:start|starting|initial)(?:[ _]?state)?",
    "terminal": "terminal(?:[ _]?states?)?",
}
# These could be a discount or the opposite of one.
RATES = "discounting|beta|\N{GREEK SMALL LETTER BETA}|(?:discount|interest)[ _]?rate"
UNITS = r"(?: ?\([^)]{0,40}\))?"

_HEAD = rf"(?:{'|'.join(NAMES.values())}){UNITS}(?: *+[\t:=]| ++(?=[\d.]))"
_FIRST = re.compile(
    rf"(?:^|(?<=[\t,;])|(?<=[,;] )|\b(?=(?:{NAMES['start']}|{NAMES['terminal']}) *+=)){_HEAD}",
    re.IGNORECASE,
)
_STATEMENT = re.compile(
    rf"{_HEAD}\s*+.+?(?=(?<![\s,;])[\s,;]++(?:and )?{_HEAD}|$)", re.IGNORECASE | re.DOTALL
)
# Names with a number that is no setting: a version, as in "Beta 2", or a year among other words.
_YEAR = r"(?-i:Horizon|HORIZON) +20(?!00)\d\d\b"
_PROPER_NAMES = re.compile(
    rf"\b(?:{NAMES['gamma']}|{RATES}) ++(?:[2-9]|[1-9]\d++)(?![\d.,/]*+ ?(?:%|per ?cent|e-))(?!/)"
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


def statements(columns: Columns) -> Iterator[tuple[int, str]]:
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


def is_prose(text: str, labels: Iterator[str]) -> bool:
    """Whether what follows "Start:" is a date, or several words that have nothing of a label."""
    words = set(_WORD.findall(text.lower()))
    known = {word for label in labels for word in _WORD.findall(label.lower())}
    spelt = {word for word in words if not word.isdigit()}
    if _DATE.search(text):
        return not spelt & known
    return len(spelt) > 1 and not words & known
