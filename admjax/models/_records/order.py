"""The order in which the steps of a log took place."""

import datetime
import math
import re
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from .._labels.labels import GAP
from .columns import Columns, as_numbers
from .labels import labelled
from .moves import Moves
from .text import quoted

_CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d)(?::(\d\d))?(\.\d+)? ?([ap]m)?", re.IGNORECASE)
_MONTH = re.compile(r"\d{4}-\d\d")
_DAY = 24 * 3600


def episodes_in_order(
    columns: Columns, moves: Moves
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " episode"]]:
    """The rows by episode and then by time, and how many each episode has."""
    episodes = labelled(columns["episode"]).indices[:, 0]
    columns.refuse_gaps("episode", episodes == GAP)
    written, lengths = np.argsort(episodes, kind="stable"), np.bincount(episodes)
    if "step" not in columns:
        return written, lengths
    times, within = times_of(columns), np.diff(episodes[written]) == 0
    order = np.lexsort((times, episodes))
    unclear = np.isnan(times)
    if _is_time_of_day(columns["step"][0]):  # The episode may have run past midnight.
        unclear[order[1:]] |= within & (np.diff(times[order]) > _DAY / 2)
    if not unclear.any():
        return order, lengths
    if not follow_on(moves, written)[within].all():
        columns.refuse(
            unclear,
            lambda row: (
                f"The rows are not in order, and {quoted(columns['step'][row])} in the column "
                f"{columns.name('step')} does not show where this one belongs. Give a number, or "
                "a date and time such as 2024-01-31 09:05."
            ),
        )
    return written, lengths


def run_in_order(columns: Columns, moves: Moves) -> Int[np.ndarray, " n"] | None:
    """The rows of a log with no `episode`, if each follows on from the last or from a stop."""
    stops = moves.ends | columns.flags("truncated")
    orders = [np.argsort(times_of(columns), kind="stable")] if "step" in columns else []
    for order in *orders, np.arange(len(stops)):
        if (stops[order[:-1]] | follow_on(moves, order)).all():
            return order
    return None


def follow_on(moves: Moves, order: Int[np.ndarray, " n"]) -> Any:
    """Whether each of these rows but the last leads to the state of the next."""
    return moves.successors[order[:-1]] == moves.origins[order[1:]]


def times_of(columns: Columns) -> Float[np.ndarray, " n"]:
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
