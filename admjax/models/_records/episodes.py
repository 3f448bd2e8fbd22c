"""The episodes of a log: the order of its rows, where they start, and why they stop."""

import datetime
import math
import re
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from .._labels.labels import GAP
from .columns import Columns, as_numbers
from .labels import labelled
from .moves import Moves
from .text import quoted

_CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d)(?::(\d\d))?(\.\d+)? ?([ap]m)?", re.IGNORECASE)
_MONTH = re.compile(r"\d{4}-\d\d")
_DAY = 24 * 3600


def episodes_of(
    columns: Columns, moves: Moves
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " episode"]] | None:
    """The rows by episode and then by time, and how many each has, if the log shows that."""
    if "episode" in columns:
        return _episodes_in_order(columns, moves)
    stops = moves.ends | columns.flags("truncated")
    # In a shuffled log, the row after an ending starts nothing.
    if not stops.any() or (order := _run_in_order(columns, moves)) is None:
        return None
    return order, np.diff(np.flatnonzero(np.append(stops[order[:-1]], True)), prepend=-1)


def first_rows(columns: Columns, moves: Moves) -> Int[np.ndarray, " episode"] | None:
    """The first row of each episode, if the log shows them."""
    steps = _times_of(columns) if "step" in columns and "episode" not in columns else None
    if steps is not None and np.count_nonzero(steps == steps.min()) > 1 and steps.min() in (0, 1):
        return np.flatnonzero(steps == steps.min())
    if (episodes := episodes_of(columns, moves)) is None:
        return None
    order, lengths = episodes
    return order[lengths.cumsum() - lengths]


def truncated_states(columns: Columns, moves: Moves) -> Int[np.ndarray, " m"]:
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
