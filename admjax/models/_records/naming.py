"""Labels that are more than found: records from their fields, and those whose order is given."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from .._labels.labels import GAP, Labels, as_labels, as_list, offer
from .._labels.records import Records, record_type
from .._mdp.entries import refuse_huge_sparse
from .columns import Columns
from .headings import field_columns
from .labels import Labelled, labelled, meaning, refuse_lookalikes
from .text import quoted

_BOOLEANS = {"true": True, "false": False}


def with_records(columns: Columns) -> Columns:
    """With a record in each cell of the states, if columns such as `state.age` give fields."""
    now, then = field_columns(columns.headings)
    if not now:
        return columns
    names = [name for name, _ in now]
    spelt = {name.lower(): name for name in names} | {name: name for name in names}
    later = {spelt.get(name, spelt.get(name.lower())): at for name, at in then}
    if later.keys() != set(names) or not len(later) == len(now) == len(then):
        raise columns.header_error(
            f"The state has the fields {names!r:.200}, but the next state has "
            f"{[name for name, _ in then]!r:.200}. Give each field one column in both."
        )
    make = record_type(tuple(names))._make
    fields = [(columns.cells[at], columns.cells[later[name]]) for name, at in now]
    if columns.is_whole:
        cells = [list(map(make, zip(*side, strict=True))) for side in zip(*fields, strict=True)]
    else:
        found = [_field(columns, *each) for each in zip(names, fields, strict=True)]
        # Each distinct record is made once, however many rows have it.
        which = np.zeros(found[0].indices.size, np.int64)
        for field in found:
            keys = which * (len(field.labels) + 1) + field.indices.ravel() - GAP
            _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        places = zip(*(field.indices.ravel()[firsts].tolist() for field in found), strict=True)  # pyright: ignore[reportPossiblyUnboundVariable]
        records = [
            None if GAP in at else make(f.labels[i] for f, i in zip(found, at, strict=True))
            for at in places
        ]
        cells = [list(map(records.__getitem__, side)) for side in which.reshape(-1, 2).T.tolist()]
    return columns.with_cells({now[0][1]: cells[0], then[0][1]: cells[1]})


def as_ordered(columns: Columns, ends: Bool[np.ndarray, " n"]) -> tuple[Labelled, Labelled]:
    """The states and actions of a whole table, just as they are written."""
    states, actions = _in_order(columns, "state"), _in_order(columns, "action")
    reached = columns["next_state"]
    rowless = [cell for cell in dict.fromkeys(reached) if cell is not None and cell not in states]
    if rowless:
        columns.refuse(
            ~ends & [cell is not None and cell not in states for cell in reached],
            lambda row: (
                f"The next state {quoted(reached[row])} has no row of its own. Correct it or, if "
                "it ends the episode, say so in the column terminated."
            ),
        )

    def indexed(labels: Labels, *cells: list[Any]) -> Labelled:
        index_of = {None: GAP} | {label: at for at, label in enumerate(labels)}
        indices = [np.fromiter(map(index_of.get, column), np.int32) for column in cells]
        return Labelled(labels, np.stack(indices, 1))

    every = Labels([*states, *rowless])
    return indexed(every, columns["state"], reached), indexed(actions, columns["action"])


def as_these(
    columns: Columns,
    kind: str,
    given: Iterable[Hashable] | None,
    cells: list[list[Any]],
    apart: set[str],
) -> Labelled:
    """The cells among the labels that are `given` or, with none, among those that they hold.

    Integers of which none is a label are indices, as in what `rollout` records.
    """
    if given is None:
        return labelled(*cells, apart=apart)
    if isinstance(given, range | Records):
        refuse_huge_sparse(len(given), 1)
    labels = given if isinstance(given, Labels | Records) else Labels(as_list(given))
    if not as_labels(f"{kind}s", labels, len(labels)):
        raise ValueError(f"{kind}s is empty.")
    texts = () if isinstance(labels, Records) else (x for x in labels if isinstance(x, str))
    found = labelled(*cells, apart=apart.union(texts))
    places = list(map(finder(labels), found.labels))
    numbered = all(type(label) is int and 0 <= label < len(labels) for label in found.labels)
    if numbered and set(places) == {None} and not _has_numbers(labels):
        places = list(found.labels)
    unknown = np.array([*(place is None for place in places), False])[found.indices]

    def describe(row: int) -> str:
        label = found.labels[found.indices[row, unknown[row].argmax()]]
        hint = f"They are {labels!r}." if isinstance(labels, Records) else offer(label, labels)
        return f"The {kind} {quoted(label)} is not among the model's {kind}s. {hint}"

    columns.refuse(unknown.any(1), describe)
    return Labelled(labels, np.array([*places, GAP], np.int32)[found.indices])


def finder(labels: Sequence[Hashable]) -> Callable[[Any], int | None]:
    """From a label, as a file or a frame may spell it, to its position; `None` if it has none."""
    if isinstance(labels, Records):
        fields = list(map(finder, labels.fields.values()))

        def find_record(record: Any) -> int | None:
            names = getattr(record, "_fields", ())
            if set(names) == labels.fields.keys():
                record = tuple(getattr(record, name) for name in labels.fields)
            elif names or not isinstance(record, tuple) or len(record) != len(fields):
                return None
            places: Any = [find(value) for find, value in zip(fields, record, strict=True)]
            return None if None in places else int(np.ravel_multi_index(places, labels.shape))

        return find_record
    known, by_text = Labelled(Labels(labels), np.zeros((0, 0), int)), {}

    def find(label: Any) -> int | None:
        if (place := known.find(label)) is not None:
            return place
        if not by_text:  # A file spells a tuple or a Boolean as text.
            others = ((at, x) for at, x in enumerate(labels) if not isinstance(x, str))
            by_text.update({None: None} | {_squeezed(x): at for at, x in others})
        return by_text.get(_squeezed(label))

    return find


def _has_numbers(labels: Sequence[Hashable]) -> bool:
    return isinstance(labels, Labels) and any(type(meaning(x)) in (int, float) for x in labels)


def _squeezed(label: Any) -> str:
    return str(label).replace(" ", "").lower()


def _field(columns: Columns, name: str, cells: tuple[list[Any], list[Any]]) -> Labelled:
    """One field's values, as numbers or Booleans if they all are."""
    found = labelled(*cells)
    on_both_sides = np.isin(np.arange(len(found.labels)), np.intersect1d(*found.indices.T))
    refuse_lookalikes(columns, f"{name} value", found, meant=on_both_sides)
    for read in meaning, lambda label: _BOOLEANS.get(str(label).lower()):
        if all(isinstance(value, int | float) for value in map(read, found.labels)):
            return Labelled(list(map(read, found.labels)), found.indices)
    return found


def _in_order(columns: Columns, kind: str) -> Labels:
    """The distinct labels of a column, by the number that goes with each of them."""
    cells, role = columns[kind], f"{kind}_order"
    numbers = columns.numbers(role, "a number", np.isfinite)
    rank = dict(zip(cells[::-1], numbers[::-1].tolist(), strict=True))
    owner = dict(zip(numbers[::-1].tolist(), cells[::-1], strict=True))
    faults = np.fromiter(map(rank.get, cells), float) != numbers
    if len(owner) < len(rank):
        faults |= [owner[rank[cell]] != cell for cell in cells]

    def describe(row: int) -> str:
        label, number = cells[row], numbers[row]
        other = owner[number] if rank[label] == number else label
        return (
            f"The {kind} {quoted(label)} has {number:g} in the column {columns.name(role)}, but in "
            f"an earlier row {quoted(other)} has {rank[other]:g}. Each needs a number of its own."
        )

    columns.refuse(faults, describe)
    return Labels(sorted(rank, key=rank.__getitem__))
