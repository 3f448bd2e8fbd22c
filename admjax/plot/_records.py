"""The fields of a problem's states, also where its labels do not name them."""

from collections.abc import Sequence
from typing import Any

from ..models._labels import Labels, by_field, names_of_fields, record_type
from ..problems._episodic import TAXI_STATES, is_taxi


def fields_of(problem: Any) -> dict[str, Any]:
    """Each field's values, and which of them each state has. Empty if there are no fields."""
    if is_taxi(problem):
        return by_field(TAXI_STATES)
    # A problem of the catalogue that packs fields into a state's index says how in `_records`.
    return by_field(getattr(problem, "_records", None) or _named(getattr(problem, "states", ())))


def _named(states: Sequence[Any]) -> Sequence[Any]:
    """The states, with names for the parts of plain tuples that are all of one length."""
    if not isinstance(states, Labels) or names_of_fields(states):
        return states
    if len(lengths := {len(state) for state in states if type(state) is tuple}) != 1:
        return states
    record = record_type(tuple(f"part_{at}" for at in range(lengths.pop())))
    return Labels(record._make(state) if type(state) is tuple else state for state in states)
