"""The tidy table of results."""

import csv
import json
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io._atomic import draft_of
from ._jobs import Trial
from ._trial import Series


class Record(NamedTuple):
    """A finished trial."""

    label: str
    trial: Trial
    metrics: dict[str, Series]


def write_table(path: Path, axes: Iterable[str], records: Iterable[Record]) -> None:
    """One row for each number."""
    with draft_of(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        header = ["method", "point", *axes, "seed", "metric", "step", "index", "value"]
        writer.writerow(map(cell, header))
        for label, (point, settings, seed), metrics in records:
            head = [cell(label), point, *(cell(settings.get(axis, "")) for axis in axes), seed]
            for name, series in sorted(metrics.items()):
                writer.writerows([*head, cell(name), *row] for row in _rows(series))


def cell(value: Any) -> Any:
    """A value as a spreadsheet shows it. An apostrophe keeps text from being run as a formula.

    Text that starts with one gets another, so dropping the first always gives the text back.
    """
    if isinstance(value, str):
        first = unicodedata.normalize("NFKC", value).lstrip()[:1]
        return f"'{value}" if first in tuple("=+-@'") else value
    return value if type(value) in (int, float) else json.dumps(value, default=str)


def _rows(series: Series) -> Iterator[tuple[Any, ...]]:
    values = np.asarray(series.values)
    values = values.astype(int) if values.dtype == bool else values
    if series.steps is None:
        by_step = [(None, values)]
    else:
        by_step = zip(np.asarray(series.steps).tolist(), values, strict=True)
    for step, entries in by_step:
        for index, value in enumerate(entries.ravel().tolist()):
            yield step, index if entries.ndim else None, value
