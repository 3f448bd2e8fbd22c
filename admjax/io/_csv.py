"""A table of outcomes, one to a row, as a sparse model."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._numerics.arrays import float_dtype
from ..core._errors import ROW_TOLERANCE
from ..models import SparseMDP
from ..models._entries import Entries, from_entries, refuse_huge_sparse
from ..models._validation import refuse
from ._numbers import decimal_marks, doubtful_mark, parse_column, parse_number
from ._sheet import COLUMNS, Sheet, read_sheet
from ._text import line_error, quoted

# Data frames write 3 as 3.0. A leading zero, as in 007, marks a name.
_INTEGER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:\.00?)?")
_INVISIBLE = re.compile("[\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}]")
# What a slip adds to a label: spacing, a comment mark, a full stop, or zeros around an integer.
_SLIPS = re.compile(r"[\s\x00]+|^#(?=.)|(?<=.)\.0*$|^(?=\d++$)0+(?=\d)")


class _Column(NamedTuple):
    """The distinct labels of a column, and the index and line of each cell."""

    labels: Sequence[Hashable]
    indices: Int[np.ndarray, " n"]
    lines: Int[np.ndarray, " n"]


def read_csv(text: str, keywords: dict[str, Any]) -> SparseMDP:
    """The model in a file of `state, action, next_state, probability, reward`."""
    sheet = read_sheet(text)
    _refuse_empty_cells(sheet)
    visited = [cell for move in zip(sheet.states, sheet.successors, strict=True) for cell in move]
    states = _labelled(visited, np.repeat(sheet.lines, 2))
    actions = _labelled(sheet.actions, np.array(sheet.lines))
    origins, successors = states.indices.reshape(-1, 2).T
    entries = Entries(origins, actions.indices, successors, *_numbers(sheet))

    shape = len(states.labels), len(actions.labels)
    refuse_huge_sparse(*shape)
    mask = np.zeros(shape, bool)
    mask[origins, actions.indices] = True
    acts, reached = mask.any(1), np.bincount(successors, minlength=shape[0]) > 0
    declared = _terminal_flags(keywords.get("terminal", ()), states.labels)
    _refuse_lookalikes("state", states, meant=(acts & reached) | declared)
    _refuse_lookalikes("action", actions, meant=mask.sum(0) == acts.sum())
    _refuse_bad_sums(entries, states, actions, ignored=declared)

    keywords = {"gamma": 1.0} | keywords | {"terminal": declared | ~acts}
    if "start" in keywords:
        keywords["start"] = _start(keywords["start"], states.labels)
    return from_entries(
        entries,
        shape,
        mask=None if mask[acts].all() else mask,
        states=states.labels,
        actions=actions.labels,
        **keywords,
    )


def _refuse_rows(sheet: Sheet, faults: Any, describe: Callable[[int], str]) -> None:
    refuse(faults, lambda row: str(line_error(sheet.lines[row], describe(row))))


def _refuse_empty_cells(sheet: Sheet) -> None:
    empty = np.array([[not cell.strip() for cell in column] for column in sheet[:5]])
    _refuse_rows(
        sheet,
        empty.any(0),
        lambda row: (
            f"The {COLUMNS[empty[:, row].argmax()]} is missing. Fill in all five cells, or delete "
            "the row; a terminal state needs none."
        ),
    )


def _labelled(cells: list[str], lines: Int[np.ndarray, " n"]) -> _Column:
    """Labels in order of first appearance, or in numeric order if all are integers."""
    label_of: dict[str, Any] = {cell: _tidy(cell) for cell in dict.fromkeys(cells)}
    integers = [_INTEGER.fullmatch(x.replace("\N{MINUS SIGN}", "-")) for x in label_of.values()]
    if all(integers):
        label_of = {cell: int(n[1]) for cell, n in zip(label_of, integers, strict=True) if n}
        labels = sorted(set(label_of.values()))
    else:
        labels = list(dict.fromkeys(label_of.values()))
    position = {label: index for index, label in enumerate(labels)}
    index_of = {cell: position[label] for cell, label in label_of.items()}
    return _Column(labels, np.fromiter(map(index_of.get, cells), np.int32), lines)


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", cell).strip())


def _numbers(sheet: Sheet) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The probabilities and the rewards."""
    probs, rewards = parse_column(sheet.probs), parse_column(sheet.rewards)
    _refuse_rows(
        sheet,
        # A formula such as 1 - 0.9 - 0.1 lands a little below 0.
        ~((probs > -1e-12) & (probs <= 1 + ROW_TOLERANCE)),
        lambda row: (
            f"The probability {quoted(sheet.probs[row])} is not a number from 0 to 1, "
            "such as 0.25, 25% or 1/4."
        ),
    )
    _refuse_rows(
        sheet,
        ~(abs(rewards) <= float(np.finfo(float_dtype()).max)),
        lambda row: f"The reward {quoted(sheet.rewards[row])} is not a finite number.",
    )
    _refuse_doubtful_rewards(sheet)
    return np.maximum(probs, 0), rewards


def _refuse_doubtful_rewards(sheet: Sheet) -> None:
    """Read 1,234 or 1.234 as a decimal only where the file has that decimal mark and no other."""
    doubtful = {cell: mark for cell in sheet.rewards if (mark := doubtful_mark(cell))}
    if not doubtful:
        return
    # Spreadsheets separate by semicolons where the comma is taken, so a point is no safe default.
    marks = decimal_marks(sheet.probs + sheet.rewards) or (
        {"."} if sheet.delimiter != ";" else None
    )
    for line, cell in zip(sheet.lines, sheet.rewards, strict=True):
        if (mark := doubtful.get(cell)) and marks != {mark}:
            value = parse_number(cell)
            raise line_error(
                line,
                f"The reward {quoted(cell)} is ambiguous, as {mark!r} could mark thousands or "
                f"decimals. Write {1000 * value:g} or {f'{value:.4f}'.replace('.', mark)}.",
            )


def _refuse_lookalikes(kind: str, column: _Column, meant: Bool[np.ndarray, " label"]) -> None:
    """Refuse two labels that differ by a slip, unless both are used as if they were `meant`."""
    seen: dict[str, int] = {}
    for index, label in enumerate(column.labels):
        plain = unicodedata.normalize("NFKC", str(label)).casefold()
        twin = seen.setdefault(_SLIPS.sub("", plain), index)
        if twin != index and not (meant[twin] and meant[index]):
            suspect, other = (twin, index) if meant[index] else (index, twin)
            line, other_line = (int(column.lines[column.indices == i][0]) for i in (suspect, other))
            raise line_error(
                line,
                f"The {kind}s {quoted(column.labels[suspect])} and {quoted(column.labels[other])} "
                f"(line {other_line}) are so alike that one is probably a typo. Spell them the "
                "same, or make them differ by more than letter case and spacing.",
            )


def _refuse_bad_sums(
    entries: Entries, states: _Column, actions: _Column, ignored: Bool[np.ndarray, " s"]
) -> None:
    """The constructor's check, made here so that it can name the lines."""
    pairs = entries.states.astype(np.int64) * len(actions.labels) + entries.actions
    _, firsts, groups = np.unique(pairs, return_index=True, return_inverse=True)
    sums = np.bincount(groups, entries.probs)

    def describe(group: int) -> str:
        lines = [str(line) for line in actions.lines[groups == group]]
        listed = ", ".join(lines if len(lines) <= 8 else [*lines[:6], "...", lines[-1]])
        state, action = divmod(int(pairs[firsts[group]]), len(actions.labels))
        return (
            f"line{'s' * (len(lines) > 1)} {listed}: The probabilities of state "
            f"{quoted(states.labels[state])}, action {quoted(actions.labels[action])} "
            f"sum to {sums[group]:.6g}, not 1."
        )

    refuse((abs(sums - 1) > ROW_TOLERANCE) & ~ignored[entries.states[firsts]], describe)


def _start(start: Any, states: Sequence[Hashable]) -> Any:
    if isinstance(start, Mapping):
        given = dict(zip(_indices("start", start, states), start.values(), strict=True))
        return [given.get(index, 0) for index in range(len(states))]
    return _indices("start", [start], states)[0] if np.ndim(start) == 0 else start


def _terminal_flags(terminal: Any, states: Sequence[Hashable]) -> Bool[np.ndarray, " s"]:
    given = np.atleast_1d(list(terminal) if isinstance(terminal, set | frozenset) else terminal)
    if given.dtype == bool and given.shape == (len(states),):
        return given
    return np.isin(np.arange(len(states)), _indices("terminal", given.tolist(), states))


def _indices(keyword: str, labels: Iterable[Any], states: Sequence[Hashable]) -> list[int]:
    """Labels match as text, since a file does not say whether its 3 is a number."""
    position = {str(label): index for index, label in enumerate(states)}
    names = [_tidy(str(label)) for label in labels]
    for name in names:
        if name not in position:
            nearest = get_close_matches(name, position, n=1, cutoff=0)[0]
            raise ValueError(
                f"{keyword} names {name!r}, which is not a state. The nearest is {quoted(nearest)}."
            )
    return [position[name] for name in names]
