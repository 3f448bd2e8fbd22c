"""A table of outcomes, or a log of transitions, in delimited text."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core import Problem
from ...models import SparseMDP
from ...models._records import (
    Column,
    Columns,
    field_columns,
    fit_log,
    from_outcomes,
    listed_columns,
    outcome_columns,
    quoted,
    read_sheet,
)
from .._text.writing import decimals, require_kind, require_valid
from .cells import as_label, as_shown, label_cell


def read_csv(text: str, keywords: dict[str, Any]) -> SparseMDP:
    """The model in a file. With no column of probabilities, each row is a step that was seen."""
    columns = read_sheet(text)
    if "probability" in columns:
        return from_outcomes(_with_labels(columns) if columns.is_whole else columns, keywords)
    # Counting the rows of a table whose probabilities have some other heading would be wrong.
    doubtful = [columns.roles["step"]] if "step" in columns and "episode" not in columns else []
    for at in columns.unknown + doubtful:
        heading = quoted(columns.headings[at])
        raise columns.header_error(
            f"The header has no column named probability. If that is {heading}, rename it. If the "
            "rows are a log of steps, read them with admjax.models.from_log."
        )
    return fit_log(columns, keywords)


def csv_lines(value: Any, delimiter: str = ",") -> Iterator[str]:
    """The file of a finite MDP, or of a data frame such as a solution's."""
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        table = {name: _shown(value, name, x) for name, x in listed_columns(value).items()}
    else:
        hint = "For a solution, save models.to_frame(mdp, solution). An .adm file holds any model."
        require_kind(".csv", value, isinstance(value, Problem), "a finite MDP or a frame", hint)
        columns = outcome_columns(value)
        require_valid(value)
        columns["gamma"] = np.full(len(columns["reward"]), np.asarray(value.gamma))
        table = {name: _written(name, column) for name, column in columns.items()}

    @functools.cache
    def enclosed(cell: str) -> str:
        needs_quotes = any(mark in cell for mark in (delimiter, *',;"'))
        return '"{}"'.format(cell.replace('"', '""')) if needs_quotes else cell

    cells = [map(enclosed, [as_shown(name), *column]) for name, column in table.items()]
    return map(delimiter.join, zip(*cells, strict=True))


def _written(heading: str, column: Column | np.ndarray) -> list[str]:
    if isinstance(column, Column):
        kind = "action" if heading == "action" else "state"
        cells = np.array([label_cell(kind, label) for label in column.labels], object)
        return cells[column.indices].tolist()
    return (decimals(column) if column.dtype.kind == "f" else column.astype(str)).tolist()


def _shown(frame: Any, heading: Any, cells: list[Any]) -> list[str]:
    """A frame's column. Float32 has only its own digits."""
    is_frame_column = isinstance(frame, Mapping) or heading in list(frame.columns)
    if is_frame_column and str(getattr(frame[heading], "dtype", "")).lower() == "float32":
        return ["" if cell is None else str(np.float32(cell)) for cell in cells]
    return list(map(functools.lru_cache(None, typed=True)(as_shown), cells))


def _with_labels(columns: Columns) -> Columns:
    """With the labels for which the cells of a whole table stand."""
    named = {columns.roles[role] for role in ("state", "action", "next_state")}
    named |= {at for _, at in itertools.chain(*field_columns(columns.headings))}
    read = functools.cache(functools.partial(as_label, decimal_comma=columns.delimiter == ";"))
    return columns.with_cells({at: list(map(read, columns.cells[at])) for at in named})
