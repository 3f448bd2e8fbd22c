"""The maximum-likelihood model of a log of transitions."""

import datetime
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from .._labels.labels import GAP
from .._mdp.entries import Entries
from .._mdp.sparse import SparseMDP
from .columns import Columns, as_numbers, frame_columns
from .labels import labelled
from .moves import Moves, read_moves, to_model
from .settings import settings
from .sheet import read_sheet
from .text import quoted, read_text

_CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d)(?::(\d\d))?(\.\d+)? ?([ap]m)?", re.IGNORECASE)
_MONTH = re.compile(r"\d{4}-\d\d")
_DAY = 24 * 3600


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
    if not counts.all():
        columns, counts = columns.where(counts > 0), counts[counts > 0]
    moves = read_moves(columns, keywords.get("terminal"))
    if "start" not in keywords and (firsts := _first_rows(columns, moves)) is not None:
        visits = np.bincount(moves.origins[firsts], counts[firsts], moves.shape[0])
        keywords["start"] = visits / visits.sum()
    entries, ends = _outcomes(moves, counts)
    stuck = _truncated_states(columns, moves)
    # This reward per step makes no state look better than one that the log knows.
    worst = min(float(moves.rewards.min()), 0.0)
    loops = stuck, 0 * stuck, stuck, np.ones(len(stuck)), np.full(len(stuck), worst)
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
        order, lengths = _episodes_in_order(columns, moves)
        return order[lengths.cumsum() - lengths]
    steps = _times_of(columns) if "step" in columns else None
    if steps is not None and np.count_nonzero(steps == steps.min()) > 1 and steps.min() in (0, 1):
        return np.flatnonzero(steps == steps.min())
    stops = moves.ends | columns.flags("truncated")
    # In a shuffled log, the row after an ending starts nothing.
    if stops.any() and (order := _run_in_order(columns, moves)) is not None:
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
        if (order := _run_in_order(columns, moves)) is not None:
            cut[order[-1]] = len(np.unique(moves.pairs)) < len(cut)
        return cut
    order, lengths = _episodes_in_order(columns, moves)
    lasts = order[lengths.cumsum() - 1][lengths == lengths.max()]
    # There is a limit if one of the longest episodes stops in a state where others go on.
    cut[lasts] = np.isin(moves.successors[lasts], moves.origins).any()
    return cut


def _episodes_in_order(
    columns: Columns, moves: Moves
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " episode"]]:
    """The rows by episode and then by time, and how many each episode has."""
    episodes = labelled(columns["episode"]).indices[:, 0]
    columns.refuse_gaps("episode", episodes == GAP)
    written, lengths = np.argsort(episodes, kind="stable"), np.bincount(episodes)
    if "step" not in columns:
        return written, lengths
    times, within = _times_of(columns), np.diff(episodes[written]) == 0
    order = np.lexsort((times, episodes))
    unclear = np.isnan(times)
    if _is_time_of_day(columns["step"][0]):  # The episode may have run past midnight.
        unclear[order[1:]] |= within & (np.diff(times[order]) > _DAY / 2)
    if not unclear.any():
        return order, lengths
    if not _follow_on(moves, written)[within].all():
        columns.refuse(
            unclear,
            lambda row: (
                f"The rows are not in order, and {quoted(columns['step'][row])} in the column "
                f"{columns.name('step')} does not show where this one belongs. Give a number, or "
                "a date and time such as 2024-01-31 09:05."
            ),
        )
    return written, lengths


def _run_in_order(columns: Columns, moves: Moves) -> Int[np.ndarray, " n"] | None:
    """The rows of a log with no `episode`, if each follows on from the last or from a stop."""
    stops = moves.ends | columns.flags("truncated")
    orders = [np.argsort(_times_of(columns), kind="stable")] if "step" in columns else []
    for order in *orders, np.arange(len(stops)):
        if (stops[order[:-1]] | _follow_on(moves, order)).all():
            return order
    return None


def _follow_on(moves: Moves, order: Int[np.ndarray, " n"]) -> Any:
    """Whether each of these rows but the last leads to the state of the next."""
    return moves.successors[order[:-1]] == moves.origins[order[1:]]


def _times_of(columns: Columns) -> Float[np.ndarray, " n"]:
    """The column `step` as numbers, with dates and times in seconds. NaN is a cell not read."""
    cells = columns["step"]
    if not np.isnan(times := as_numbers(cells)).all():
        return times
    seconds = {cell: _seconds(cell) for cell in set(cells)}
    return np.fromiter(map(seconds.get, cells), float)


def _seconds(cell: Any) -> float:
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    text = str(cell).strip()
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds, part = (float(x or 0) for x in clock.groups()[:5])
        if clock[6]:
            hours = hours % 12 + 12 * (clock[6].lower() == "pm")
        return days * _DAY + 3600 * hours + 60 * minutes + seconds + part
    try:
        moment = datetime.datetime.fromisoformat(text + "-01" * bool(_MONTH.fullmatch(text)))
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _is_time_of_day(cell: Any) -> bool:
    clock = not isinstance(cell, datetime.timedelta) and _CLOCK.fullmatch(str(cell).strip())
    return bool(clock and not clock[1])
