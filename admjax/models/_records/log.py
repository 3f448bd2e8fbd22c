"""The maximum-likelihood model of a log of transitions."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from .._labels.labels import GAP
from .._mdp.entries import Entries
from .._mdp.sparse import SparseMDP
from .columns import Columns, frame_columns
from .moves import Moves, read_moves, to_model
from .order import episodes_in_order, run_in_order, times_of
from .settings import settings
from .sheet import read_sheet
from .text import read_text


def from_log(
    log: Any,
    gamma: ArrayLike,
    *,
    start: Any = None,
    terminal: Any = None,
    horizon: int | None = None,
    encoding: str = "utf-8-sig",
) -> SparseMDP:
    """The maximum-likelihood model of logged steps (book, section 16.1). Runs on the host.

    An outcome's probability is its share of the steps from its state and action, and it pays the
    mean of its rewards. An action that was never tried in a state is unavailable there. A state in
    which the log breaks off, and which it never shows being left, stays where it is and pays the
    log's worst reward, or 0 if that is less.

    Args:
        log: A data frame of pandas or Polars, a mapping from headings to columns, or the path of a
            CSV file. It has a row for each step, with `state`, `action`, `reward` and `next_state`
            or the short `s, a, r, sp`. It may have `episode`, `step`, `terminated`, `truncated`,
            `cost`, `count` and `propensity`.
        gamma: The discount, from 0 to 1.
        start: A state's label, or `{label: probability}`. By default the episodes' first states
            or, if the log does not show its episodes, uniform.
        terminal: The labels of further states that end an episode.
        horizon: The number of steps after which every episode ends.
        encoding: The encoding of a file.

    Raises:
        ValueError: If a cell is missing or not valid. The message names its row or line.

    Example:
        >>> import admjax as adm
        >>> log = {
        ...     "episode": [1, 1, 2, 2],
        ...     "state": ["new", "worn", "new", "new"],
        ...     "action": ["run", "fix", "run", "run"],
        ...     "reward": [4, -3, 5, 2],
        ...     "next_state": ["worn", "new", "new", "worn"],
        ... }
        >>> adm.models.from_log(log, 0.9).row("new", "run")
        next state  probability  reward
        new         0.333333     5
        worn        0.666667     3
    """
    given = {"gamma": gamma, "start": start, "terminal": terminal, "horizon": horizon}
    keywords = {name: value for name, value in given.items() if value is not None}
    if not isinstance(log, str | os.PathLike):
        return fit_log(frame_columns(log), keywords)
    try:
        return fit_log(read_sheet(read_text(Path(log), encoding)), keywords)
    except ValueError as error:
        raise ValueError(f"{log}: {error}") from None


def fit_log(columns: Columns, keywords: dict[str, Any]) -> SparseMDP:
    """`from_log`, of columns that have been read."""
    if "probability" in columns:
        raise columns.header_error(
            f"The column {columns.name('probability')} belongs to a table of outcomes, which "
            "admjax.load reads. If it is the chance of the logged action, call it propensity."
        )
    columns.refuse(
        ~columns.flags("available", default=True),
        lambda _: (
            f"A log holds steps that were taken, but {columns.name('available')} is false here. "
            "Delete the row, or mark the end of an episode in a column called terminated."
        ),
    )
    keywords = settings(columns, keywords)
    counts = _counts(columns)
    columns, counts = (
        (columns, counts) if counts.all() else (columns.where(counts > 0), counts[counts > 0])
    )
    moves = read_moves(columns, keywords.get("terminal"))
    if "start" not in keywords and (firsts := _first_rows(columns, moves)) is not None:
        visits = np.bincount(moves.origins[firsts], counts[firsts], moves.shape[0])
        keywords["start"] = visits / visits.sum()
    entries, ends = _outcomes(moves, counts)
    stuck = _truncated_states(columns, moves)
    loops = stuck, 0 * stuck, stuck, np.ones(len(stuck)), np.full(len(stuck), _worst(moves))
    entries = Entries(*map(np.append, entries, loops))
    return to_model(moves, entries, np.pad(ends, (0, len(stuck))), keywords)


def _counts(columns: Columns) -> Float[np.ndarray, " n"]:
    """How many steps each row stands for."""
    if "count" not in columns:
        return np.ones(len(columns.places))
    counts = columns.amounts("count", "a number from 0 up", lambda n: (n >= 0) & (n < np.inf))
    if not counts.any():
        raise columns.header_error(f"The column {columns.name('count')} is 0 in every row.")
    return counts


def _outcomes(moves: Moves, counts: Float[np.ndarray, " n"]) -> tuple[Entries, Bool[Any, " m"]]:
    """One entry for each state, action, next state and whether it ended the episode."""
    keys = 2 * (moves.pairs * (moves.shape[0] + 1) + moves.successors - GAP) + moves.ends
    _, firsts, outcome = np.unique(keys, return_index=True, return_inverse=True)
    _, pair = np.unique(moves.pairs[firsts], return_inverse=True)
    seen = np.bincount(outcome, counts)
    # Averaging the differences returns equal rewards exactly.
    paid = moves.rewards[firsts]
    paid = paid + np.bincount(outcome, counts * (moves.rewards - paid[outcome])) / seen
    indices = moves.origins[firsts], moves.choices[firsts], moves.successors[firsts]
    return Entries(*indices, seen / np.bincount(pair, seen)[pair], paid), moves.ends[firsts]


def _first_rows(columns: Columns, moves: Moves) -> Int[np.ndarray, " episode"] | None:
    """The first row of each episode, if the log shows them."""
    if "episode" in columns:
        order, lengths = episodes_in_order(columns, moves)
        return order[lengths.cumsum() - lengths]
    steps = times_of(columns) if "step" in columns else None
    if steps is not None and np.count_nonzero(steps == steps.min()) > 1 and steps.min() in (0, 1):
        return np.flatnonzero(steps == steps.min())
    stops = moves.ends | columns.flags("truncated")
    # In a shuffled log, the row after an ending starts nothing.
    if stops.any() and (order := run_in_order(columns, moves)) is not None:
        return order[np.append(True, stops[order[:-1]])]
    return None


def _truncated_states(columns: Columns, moves: Moves) -> Int[np.ndarray, " m"]:
    """The states that the log never leaves, although no episode is known to end in them."""
    if "terminated" in columns or moves.ends.any():
        cut = ~moves.ends
    elif "truncated" in columns:
        cut = columns.flags("truncated")
    else:
        cut = _at_the_limit(columns, moves)
    known = moves.origins, moves.successors[~cut], np.flatnonzero(moves.declared)
    return np.setdiff1d(moves.successors[cut], np.concatenate(known))


def _at_the_limit(columns: Columns, moves: Moves) -> Bool[np.ndarray, " n"]:
    """In a log with no flags, the rows after which only the time seems to have run out."""
    cut = np.zeros(len(moves.origins), bool)
    if "episode" not in columns:
        # One unbroken run. With no pair twice, it could as well be a table of certain moves.
        if (order := run_in_order(columns, moves)) is not None:
            cut[order[-1]] = len(np.unique(moves.pairs)) < len(cut)
        return cut
    order, lengths = episodes_in_order(columns, moves)
    lasts = order[lengths.cumsum() - 1][lengths == lengths.max()]
    # There is a limit if one of the longest episodes stops in a state where others go on.
    cut[lasts] = np.isin(moves.successors[lasts], moves.origins).any()
    return cut


def _worst(moves: Moves) -> float:
    """A reward per step that makes no state look better than one that the log knows."""
    return min(float(moves.rewards.min()), 0.0)
