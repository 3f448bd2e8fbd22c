"""A table of outcomes, one to a row, as a sparse model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from ...core._errors import ROW_TOLERANCE
from .._checks.validation import refuse
from .._mdp.entries import Entries
from .._mdp.sparse import SparseMDP
from .columns import Columns, as_numbers, is_gap
from .moves import Moves, read_moves, to_model
from .naming import with_records
from .settings import settings
from .text import quoted


def from_outcomes(columns: Columns, keywords: dict[str, Any]) -> SparseMDP:
    """The model in rows of `state, action, next_state, probability, reward`."""
    columns = with_records(columns)
    has_start, keywords = "start" in keywords, settings(columns, keywords)
    if not (offered := columns.flags("available", default=True)).any():
        raise columns.header_error(f"The column {columns.name('available')} leaves no action.")
    # A whole table keeps the labels of these rows, since the other actions' indices rest on them.
    if not offered.all() and not columns.is_whole:
        columns, offered = columns.where(offered), offered[offered]
    if "truncated" in columns:
        columns.refuse(
            columns.flags("truncated"),
            lambda _: f"Only a log has the column {columns.name('truncated')}. Pass horizon=.",
        )
    moves = read_moves(columns, keywords.get("terminal"))
    if "start" in columns and not has_start:
        keywords["start"] = _start(columns, moves, stated="start" in keywords)
    if "final_reward" in columns:
        keywords["final_reward"] = _by_state(
            columns, moves, "final_reward", "a number", np.isfinite
        )
    if not offered.all():
        columns, moves = columns.where(offered), moves.with_rows(lambda rows: rows[offered])
    probs = _probabilities(columns)
    _refuse_bad_sums(columns, moves, probs)
    entries = Entries(moves.origins, moves.choices, moves.successors, probs, moves.rewards)
    return to_model(moves, entries, moves.ends, keywords, by_pair=columns.is_whole)


def _start(columns: Columns, moves: Moves, stated: bool) -> Float[np.ndarray, " s"]:
    name, wanted = columns.name("start"), "a probability. To name a state, pass start="
    if stated:
        raise columns.header_error(f"Both a title and the column {name} give the start.")
    start = _by_state(columns, moves, "start", wanted, lambda p: (p >= 0) & (p <= 1))
    if abs(start.sum() - 1) > ROW_TOLERANCE:
        raise columns.header_error(
            f"The column {name} sums to {start.sum():.6g} over the states, not 1. Correct it, or "
            "pass start=."
        )
    return start


def _by_state(
    columns: Columns, moves: Moves, role: str, wanted: str, valid: Callable[[Any], Any]
) -> Float[np.ndarray, " s"]:
    """A number for each state, on which those of its rows that give one agree. Otherwise 0."""
    gaps = set(filter(is_gap, set(columns[role])))
    filled = np.array([cell not in gaps for cell in columns[role]])
    columns, origins = columns.where(filled) if gaps else columns, moves.origins[filled]
    values, table = columns.amounts(role, wanted, valid), np.zeros(moves.shape[0])
    states, firsts = np.unique(origins, return_index=True)
    table[states] = values[firsts]
    columns.refuse(
        values != table[origins],
        lambda row: (
            f"The column {columns.name(role)} has {values[row]:g} here, but "
            f"{table[origins[row]]:g} in an earlier row of the state "
            f"{quoted(moves.states.labels[origins[row]])}."
        ),
    )
    return table


def _probabilities(columns: Columns) -> Float[np.ndarray, " n"]:
    cells = columns["probability"]
    whole = 100 if "%" in columns.name("probability") and (as_numbers(cells) > 1.5).any() else 1
    probs = columns.numbers(
        "probability",
        f"a number from 0 to {whole}" + ", such as 0.25, 25% or 1/4" * (whole == 1),
        # A formula such as 1 - 0.9 - 0.1 lands a little below 0.
        lambda probs: (probs > -1e-12) & (probs <= whole * (1 + ROW_TOLERANCE)),
    )
    return np.maximum(probs, 0) / whole


def _refuse_bad_sums(columns: Columns, moves: Moves, probs: Float[np.ndarray, " n"]) -> None:
    """The constructor's check, made here so that it can name the lines."""
    _, firsts, groups = np.unique(moves.pairs, return_index=True, return_inverse=True)
    sums = np.bincount(groups, probs)

    def describe(row: int) -> str:
        places = [str(place) for place in columns.places[groups == groups[row]]]
        listed = ", ".join(places if len(places) <= 8 else [*places[:6], "...", places[-1]])
        return (
            f"{columns.unit}{'s' * (len(places) > 1)} {listed}: The probabilities of state "
            f"{quoted(moves.states.labels[moves.origins[row]])}, action "
            f"{quoted(moves.actions.labels[moves.choices[row]])} sum to "
            f"{sums[groups[row]]:.6g}, not 1."
        )

    faults = np.zeros(len(probs), bool)
    faults[firsts] = abs(sums - 1) > ROW_TOLERANCE
    refuse(faults & ~moves.declared[moves.origins], describe)
