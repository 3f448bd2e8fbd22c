"""The Bayesian Interchange Format, as JavaBayes, bnlearn, pgmpy and aGrUM write it."""

import graphlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core._errors import ROW_TOLERANCE
from ...models import BayesNet, DecisionNetwork
from ...models._labels import Labels
from ...models._network import MOST_ENTRIES, too_large
from ...models._records import line_error, quoted
from .._text.notes import Notes, NoteWriter
from .._text.words import expected, is_integer, nearest
from .._text.writing import decimals, require_at_most, require_kind, require_valid

# An array has at most 32 axes in some of NumPy's functions.
MOST_PARENTS = 30

# A name or a number that needs no quotes.
_WORD = r"""(?:[^\s,|;(){}\[\]"/]|/(?![/*]))++"""
# An escaped quote opens nothing, or a line of them would be searched once for each.
_STRING = r'(?<!\\)"(?:[^"\\\n]|\\.)*+"'
_SPACE = r"(?:\s|//[^\n]*|/\*(?s:.*?)\*/)*+"
# A bin such as (18, 40] or [1_5], as R and pandas name them, or the brackets of f(x).
_BIN = r"""[\[(][^\s,;(){}\[\]"]{1,40}+(?:, ?[^\s,;(){}\[\]"]{1,40}+)?[\])]"""
_VARIABLE = rf"(?:{_WORD}|{_BIN}|[\[\]])++"
_LABEL = rf"{_VARIABLE}(?:\|{_VARIABLE})*+"
_TOKEN, _VARIABLE_TOKEN, _LABEL_TOKEN = (
    re.compile(rf"{_SPACE}({_STRING}|{word}|/\*|\S|\Z)") for word in (_WORD, _VARIABLE, _LABEL)
)
_PROPERTY = re.compile(rf"(?:{_STRING}|[^;])*+;")
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d++)?", re.IGNORECASE)
_NAME = re.compile(f"{_STRING}|{_LABEL}")
# What must follow a keyword for it to open a block. Any other text between blocks is a comment.
_OPENS = {
    "network": re.compile(rf"(?:{_STRING}|[^{{}}\n]){{,200}}+{_SPACE}\{{"),
    "variable": re.compile(rf"{_SPACE}(?:{_STRING}|{_VARIABLE}){_SPACE}\{{"),
    "probability": re.compile(rf"{_SPACE}\("),
}
# The format's words. aGrUM takes no quoted name, and pgmpy drops the quotes.
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_INTEGER = re.compile(r"[0-9]{1,9}")
# pgmpy takes `table` or `default` before a character of a number for a keyword, even inside a name.
_RESERVED = re.compile(
    r"(?i:network|variable|type|discrete|probability|property|table|default)"
    r"|.*(?:table|default)[-0-9eE].*"
)


class _Entry(NamedTuple):
    """A line of a probability block: `table`, `default`, or the row for some parents' labels."""

    at: int
    kind: str
    labels: list[str]
    numbers: list[float]


class _Parser:
    """Positions are offsets into the text, and become lines only for an error."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self.end = text, 0, 0
        self.variables: dict[str, tuple[int, Labels]] = {}
        self.blocks: dict[str, tuple[int, list[str], list[_Entry]]] = {}

    def error(self, message: str, at: int | None = None) -> ValueError:
        return line_error(self.text.count("\n", 0, self.at if at is None else at) + 1, message)

    def take(self, token: re.Pattern[str] = _TOKEN) -> str:
        """The next token, or nothing at the end."""
        match: Any = token.match(self.text, self.end)
        if match[1]:
            self.at, self.end = match.span(1)
        if match[1] == "/*":
            raise self.error("This comment is never closed.")
        return match[1]

    def unexpected(self, wanted: str, token: str) -> ValueError:
        return self.error(expected(wanted, token))

    def expect(self, *words: str) -> None:
        for word in words:
            if (token := self.take()).lower() != word:
                raise self.unexpected(repr(word), token)

    def items(
        self, closer: str, valid: Callable[[str], Any], wanted: str, kind: re.Pattern[str] = _TOKEN
    ) -> list[str]:
        """The tokens up to `closer`, commas included."""
        tokens = []
        while (token := self.take(kind)) != closer:
            if token not in (",", "|") and not valid(token):
                raise self.unexpected(f"{wanted} or {closer!r}", token)
            tokens.append(token)
        return tokens

    def labels(self, closer: str, count: int) -> list[str]:
        """A bar inside a word is part of a label, unless the labels then come out too few."""
        tokens = self.items(closer, _NAME.fullmatch, "a label", _LABEL_TOKEN)
        if len(labels := _names(tokens, count)) >= count:
            return labels
        parts = (re.split(r"(\|)", token) if token[0] != '"' else [token] for token in tokens)
        return _names([part for each in parts for part in each if part], count)

    def numbers(self) -> list[float]:
        tokens = self.items(";", _NUMBER.fullmatch, "a number")
        return [float(token) for token in tokens if token not in (",", "|")]

    def statements(self) -> Iterator[str]:
        """The first token of each statement of a block, properties aside."""
        while (token := self.take()) != "}":
            if token.lower() == "property":
                if not (match := _PROPERTY.match(self.text, self.end)):
                    raise self.error("This property has no ';' at its end.")
                self.end = match.end()
            elif not token:
                raise self.unexpected("'}'", token)
            elif token != ";":
                yield token

    def read(self) -> None:
        while token := self.take().lower():
            if token not in _OPENS or not (match := _OPENS[token].match(self.text, self.end)):
                continue
            if token == "variable":
                self.variable()
            elif token == "probability":
                self.end = match.end()
                self.probability()
            else:
                self.end = match.end()
                for statement in self.statements():
                    raise self.unexpected("'property' or '}'", statement)

    def variable(self) -> None:
        at, name, labels = self.at, _unquoted(self.take(_VARIABLE_TOKEN)), None
        self.expect("{")
        for token in self.statements():
            if token.lower() != "type" or labels is not None:
                raise self.unexpected("'}'" if labels else "'type'", token)
            self.expect("discrete", "[")
            if not is_integer(size := self.take()) or not int(size):
                raise self.unexpected("the number of values", size)
            self.expect("]", "{")
            labels = self.labels("}", int(size))
            if len(labels) != int(size) or len(set(labels)) < len(labels):
                raise self.error(
                    f"{quoted(name)} needs {size} different labels, but has {len(set(labels))}"
                    f" among {len(labels)}."
                )
        if labels is None:
            raise self.error(f"{quoted(name)} has no type.", at)
        if name in self.variables:
            raise self.error(f"The variable {quoted(name)} is declared twice.", at)
        self.variables[name] = at, Labels(labels)

    def probability(self) -> None:
        at = self.at
        family = _names(self.items(")", _NAME.fullmatch, "a variable", _VARIABLE_TOKEN), None)
        if not family:
            raise self.unexpected("a variable", ")")
        if family[0] in self.blocks:
            raise self.error(f"{quoted(family[0])} has a second probability block.", at)
        self.expect("{")
        entries = []
        for token in self.statements():
            start, labels = self.at, []
            if token == "(":
                labels = self.labels(")", len(family) - 1)
            elif token.lower() not in ("table", "default"):
                raise self.unexpected("'(', 'table', 'default' or '}'", token)
            entries.append(_Entry(start, token.lower(), labels, self.numbers()))
        self.blocks[family[0]] = at, family[1:], entries

    def check_families(self) -> None:
        """Before any table is built, since with `default` a short file can ask for huge ones."""
        entries, names = 0, list(self.variables)
        for name, (at, parents, _) in self.blocks.items():
            for member in name, *parents:
                if member not in self.variables:
                    hint = nearest(member, names)
                    raise self.error(f"No variable {quoted(member)} is declared. {hint}", at)
            if len({name, *parents}) <= len(parents):
                raise self.error(f"The block of {quoted(name)} names a variable twice.", at)
            if len(parents) > MOST_PARENTS:
                message = f"{len(parents):,} parents are past the limit of {MOST_PARENTS}."
                raise self.error(message, at)
            entries += math.prod(len(self.variables[member][1]) for member in (name, *parents))
            if entries > MOST_ENTRIES:
                what = f"With the table of {quoted(name)}, the network"
                raise self.error(too_large(what, entries), at)
        for name, (at, _) in self.variables.items():
            if name not in self.blocks:
                raise self.error(f"{quoted(name)} has no probability block.", at)
        try:
            graphlib.TopologicalSorter({name: self.blocks[name][1] for name in names}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            at = max(self.blocks[name][0] for name in cycle)
            raise self.error(f"The network has a cycle: {' -> '.join(cycle)}.", at) from None

    def table(self, name: str) -> np.ndarray:
        """One variable's table. Rows override `table`, which overrides `default`."""
        at, parents, entries = self.blocks[name]
        labels = [self.variables[parent][1] for parent in parents]
        *shape, size = *map(len, labels), len(self.variables[name][1])

        def row_name(row: Any) -> str:
            given = ", ".join(str(each[index]) for each, index in zip(labels, row, strict=True))
            return f"{quoted(name)} given {quoted(given)}" if parents else quoted(name)

        given: dict[tuple[str, Any], _Entry] = {}
        for entry in sorted(entries, key=lambda entry: ("default", "table", "(").index(entry.kind)):
            count = size * math.prod(shape if entry.kind == "table" else ())
            if len(entry.numbers) != count:
                message = f"{quoted(name)} needs {count} numbers here, not {len(entry.numbers)}."
                raise self.error(message, entry.at)
            row = self.row(entry, parents) if entry.kind == "(" else ...
            if given.setdefault((entry.kind, row), entry).numbers != entry.numbers:
                message = f"This entry of {quoted(name)} contradicts an earlier one."
                raise self.error(message, entry.at)
        if all(kind == "(" for kind, _ in given):
            for row in itertools.product(*map(range, shape)):
                if ("(", row) not in given:
                    raise self.error(f"There is no row for {row_name(row)}, and no default.", at)
        table, origin = np.zeros((*shape, size)), np.zeros(shape, np.int32)
        for (kind, row), entry in given.items():
            numbers = np.array(entry.numbers).clip(-1e100, 1e100)  # so that sums are finite
            if kind == "table":  # the variable's own value changes slowest
                numbers = np.moveaxis(numbers.reshape(size, *shape), 0, -1)
            table[row], origin[row] = numbers, entry.at
        faults = (abs(table.sum(-1) - 1) > ROW_TOLERANCE) | (table.min(-1) < 0)
        if faults.any():
            total = table[row := np.unravel_index(faults.argmax(), shape)].sum()
            negative = table[row].min() < 0
            fault = "are not all 0 or more" if negative else f"sum to {total:.6g}, not 1"
            raise self.error(f"The probabilities of {row_name(row)} {fault}.", int(origin[row]))
        return table

    def row(self, entry: _Entry, parents: list[str]) -> tuple[int, ...]:
        if len(entry.labels) != len(parents):
            message = f"This row needs {len(parents)} labels, not {len(entry.labels)}."
            raise self.error(message, entry.at)
        row = []
        for parent, label in zip(parents, entry.labels, strict=True):
            if label not in (labels := self.variables[parent][1]):
                message = f"{quoted(parent)} has no label {quoted(label)}. {nearest(label, labels)}"
                raise self.error(message, entry.at)
            row.append(labels.index(label))
        return tuple(row)


def _unquoted(token: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", token[1:-1]) if token.startswith('"') else token


def _names(tokens: list[str], count: int | None) -> list[str]:
    """Commas are optional. They decide only where names hold spaces, and so come out too many."""
    groups: list[list[str]] = [[]]
    for token in tokens:
        if token in (",", "|"):
            groups.append([])
        else:
            groups[-1].append(_unquoted(token))
    words, phrases = [w for group in groups for w in group], [" ".join(g) for g in groups if g]
    return phrases if len(words) != count == len(phrases) > 0 else words


def read_bif(text: str, keywords: dict[str, Any]) -> BayesNet:
    """The network in a file. Its variables keep the order of their declarations."""
    for keyword in keywords:
        raise ValueError(f"A Bayesian network has no {keyword}.")
    parser = _Parser(text)
    parser.read()
    if not parser.variables:
        raise line_error(1, "There is no block such as `variable A { ... }`, so this is not BIF.")
    parser.check_families()
    notes, names = Notes(text, "//"), Labels(parser.variables)
    variables = dict(zip(names, notes.labels(["variable"], names, alike=True), strict=True))
    parents, cpt, labels = {}, {}, {}
    for name, (_, own) in parser.variables.items():
        variable = variables[name]
        parents[variable] = [variables[parent] for parent in parser.blocks[name][1]]
        cpt[variable], labels[variable] = parser.table(name), notes.labels(["value", name], own)
    notes.finish()
    return BayesNet(parents, cpt, labels)


def bif_lines(network: Any) -> Iterator[str]:
    """The file of a network, with a row of a table on each line."""
    fits = isinstance(network, BayesNet) and not isinstance(network, DecisionNetwork)
    require_kind(".bif", network, fits, "a BayesNet")
    require_valid(network)
    parents, notes = network.parents, NoteWriter()
    require_at_most(MOST_PARENTS, max(map(len, parents.values())), "parents of one variable")
    # pgmpy confuses variables that differ only in letter case.
    spelled = notes.names(["variable"], network.variables, _is_name, fold=str.lower)
    names = dict(zip(network.variables, spelled, strict=True))
    labels = {
        variable: notes.names(["value", names[variable]], own, _is_label)
        for variable, own in network.labels.items()
    }
    yield from ("network unknown {", "}", *notes.lines("// "))
    for variable, own in labels.items():
        yield f"variable {names[variable]} {{"
        yield from (f"  type discrete [ {len(own)} ] {{ {', '.join(own)} }};", "}")
    for variable, table in network.cpt.items():
        given = ", ".join(names[parent] for parent in parents[variable])
        yield f"probability ( {names[variable]}{given and ' | '}{given} ) {{"
        keys = itertools.product(*(labels[parent] for parent in parents[variable]))
        rows = decimals(np.asarray(table).clip(0).reshape(-1, table.shape[-1]))
        for key, row in zip(keys, rows, strict=True):
            start = f"({', '.join(key)})" if key else "table"
            yield f"  {start} {', '.join(row)};"
        yield "}"


def _is_name(text: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(text)) and not _RESERVED.fullmatch(text)


def _is_label(text: str) -> bool:
    return _is_name(text) or bool(_INTEGER.fullmatch(text))
