"""Writing the Bayesian Interchange Format."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...models import BayesNet, DecisionNetwork
from .._text.notes import NoteWriter
from .._text.words import decimals
from .._text.writable import require_at_most, require_kind, require_valid
from .bif_reader import MOST_PARENTS

# The format's words. aGrUM takes no quoted name, and pgmpy drops the quotes.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_INTEGER = re.compile(r"[0-9]{1,9}")
# pgmpy takes `table` or `default` before a character of a number for a keyword, even inside a name.
_RESERVED = re.compile(
    r"(?i:network|variable|type|discrete|probability|property|table|default)"
    r"|.*(?:table|default)[-0-9eE].*"
)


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
    return bool(_NAME.fullmatch(text)) and not _RESERVED.fullmatch(text)


def _is_label(text: str) -> bool:
    return _is_name(text) or bool(_INTEGER.fullmatch(text))
