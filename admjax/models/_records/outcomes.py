"""A table of outcomes, one to a row, as a sparse model."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ...core._errors import ROW_TOLERANCE
from .._checks.validation import refuse
from .._mdp.entries import Entries
from .._mdp.sparse import SparseMDP
from .columns import Columns, as_numbers
from .moves import Moves, read_moves, to_model
from .settings import settings
from .text import quoted


def from_outcomes(columns: Columns, keywords: dict[str, Any]) -> SparseMDP:
    """The model in rows of `state, action, next_state, probability, reward`."""
    keywords = settings(columns, keywords)
    if not (offered := columns.flags("available", default=True)).all():
        if not offered.any():
            raise columns.header_error(f"The column {columns.name('available')} leaves no action.")
        columns = columns.where(offered)
    if "truncated" in columns:
        columns.refuse(
            columns.flags("truncated"),
            lambda _: f"Only a log has the column {columns.name('truncated')}. Pass horizon=.",
        )
    moves, probs = read_moves(columns, keywords.get("terminal")), _probabilities(columns)
    _refuse_bad_sums(columns, moves, probs)
    entries = Entries(moves.origins, moves.choices, moves.successors, probs, moves.rewards)
    return to_model(moves, entries, moves.ends, keywords)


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
