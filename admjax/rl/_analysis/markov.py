"""Whether logged rewards depend on history that the observation leaves out."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int, Shaped

from ..._numerics.arrays import is_traced
from ...core._errors import as_count, counted
from ...core._pytrees import summary
from ...models._checks import as_array, refuse
from .logs import Log, Logs

_ROWS_SHOWN = 10


class HistorySplit(eqx.Module):
    """One row for each comparison, with the most visited cells first. `print` gives a table.

    Attributes:
        observations: The observation of the row's cell.
        actions: Its action.
        fields: The value of the history field that is compared with all its others.
        counts: The cell's steps without that value, and with it.
        means: Their mean rewards.
        gaps: The second mean less the first.
        t: Welch's t statistic of the gap.
        p_value: For all rows together, by Bonferroni's bound: the chance of such gaps if the
            observation is Markov. Each row counts with the weaker of Welch's and Student's tests,
            as either alone is misled by rare rewards.
    """

    observations: Shaped[np.ndarray, "row ..."]
    actions: Shaped[np.ndarray, "row ..."]
    fields: Shaped[np.ndarray, "row ..."]
    counts: Int[np.ndarray, "row 2"]
    means: Float[np.ndarray, "row 2"]
    gaps: Float[np.ndarray, " row"]
    t: Float[np.ndarray, " row"]
    p_value: Float[np.ndarray, ""]

    __repr__ = summary

    def __str__(self) -> str:
        table = [("observation", "action", "field", "steps", "others", "gap", "t")]
        for row in range(min(len(self.t), _ROWS_SHOWN)):
            cell = self.observations[row], self.actions[row], self.fields[row]
            numbers = *self.counts[row, ::-1], f"{self.gaps[row]:.4g}", f"{self.t[row]:.2f}"
            table.append(tuple(map(str, (*cell, *numbers))))  # pyright: ignore[reportArgumentType]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in table]
        count = counted(len(self.t), "comparison")
        lines += [f"... and {len(self.t) - _ROWS_SHOWN} more"] * (len(self.t) > _ROWS_SHOWN)
        return "\n".join([*lines, f"p = {self.p_value:.3g} over {count}"])


def history_split(logs: Logs, field: Any, *, min_count: int = 30) -> HistorySplit:
    """Group steps by observation and action, and compare mean rewards across a history field.

    A real gap shows that the observation is not Markov. No gap shows only that this field adds
    nothing to the mean reward. Put another outcome in place of the rewards to test that. It runs
    on the host.

    Args:
        logs: Recorded `Rollouts`, or `(observations, actions, rewards)`. Each of those is one
            sequence of steps, an `[episode, step]` array, or a list of episodes of any lengths.
            Observations and actions are anything that repeats: numbers, vectors or strings.
        field: Something known before each step, with a few values, laid out like the observations.
            Where a cell has two values the larger is compared with the smaller; where it has more,
            each is compared with the rest.
        min_count: The fewest steps on either side of a comparison.

    Example:
        >>> import admjax as adm
        >>> logs = ["dry"] * 4, ["sow"] * 4, [1.0, 2.0, 5.0, 6.0]
        >>> adm.rl.history_split(logs, [False, False, True, True], min_count=2).gaps.tolist()
        [4.0]
    """
    # Loading SciPy's special functions takes a while.
    from scipy.special import stdtr

    if is_traced(logs, field):
        raise TypeError("history_split runs on the host, so it cannot be traced.")
    if field is None or callable(field):
        raise TypeError("field must hold a value for each step, laid out like the observations.")
    least = as_count("min_count", min_count, least=2)
    log = Log(logs, ("observations", "actions", "rewards"))
    columns = [*map(log.column, log.given), log.column("field", field)]
    observations, actions, rewards, fields = (column[log.taken] for column in columns)
    rewards = as_array("rewards", rewards).astype(float)
    if rewards.ndim != 1:
        raise ValueError(f"Each reward must be one number, not of shape {rewards.shape[1:]}.")
    episode, time = log.episode[log.taken], log.time[log.taken]
    refuse(
        ~np.isfinite(rewards),
        lambda at: f"The reward of episode {episode[at]}, step {time[at]} is {rewards[at]}.",
    )
    for name, column in ("observation", observations), ("action", actions), ("field", fields):
        for at in np.flatnonzero(_is_missing(column))[:1]:
            raise ValueError(f"The {name} of episode {episode[at]}, step {time[at]} is missing.")

    cell_heads, cell = _groups(observations, actions)
    heads, group = _groups(cell, fields)
    parent = cell[heads]
    # Measured from one of its own rewards, a cell that always pays the same has no gap at all.
    origins = rewards[cell_heads]
    powers = (rewards - origins[cell])[None] ** np.arange(3)[:, None]
    inside = np.stack([np.bincount(group, power) for power in powers])
    whole = np.stack([np.bincount(parent, sums) for sums in inside])[:, parent]
    sides = np.stack([whole - inside, inside], -1)

    mirrored = (np.bincount(parent)[parent] == 2) & (np.diff(parent, prepend=-1) > 0)
    rows = np.flatnonzero((sides[0].min(-1) >= least) & ~mirrored)
    if not rows.size:
        raise ValueError(
            f"No observation and action has {least} steps on both sides of the field. Log more, "
            "lower min_count, or put continuous values in bins."
        )
    rows = rows[np.argsort(-whole[0, rows], kind="stable")]
    counts, sums, squares = sides[:, rows]
    means, spreads = sums / counts, np.maximum(squares - sums**2 / counts, 0)
    gaps, errors = means[:, 1] - means[:, 0], spreads / (counts - 1) / counts
    pooled = spreads.sum(1) / (counts.sum(1) - 2) * (1 / counts).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        welch, student = np.where(gaps == 0, 0, gaps / np.sqrt([errors.sum(1), pooled]))
        freedom = np.fmax(errors.sum(1) ** 2 / (errors**2 / (counts - 1)).sum(1), 1)
    tails = np.maximum(stdtr(freedom, -abs(welch)), stdtr(counts.sum(1) - 2, -abs(student)))
    return HistorySplit(
        observations[heads[rows]],
        actions[heads[rows]],
        fields[heads[rows]],
        counts.astype(int),
        means + origins[parent[rows], None],
        gaps,
        welch,
        np.asarray(min(2 * len(rows) * tails.min(), 1.0)),
    )


def _is_missing(column: np.ndarray) -> np.ndarray:
    """Which steps hold NaN or, among Python objects, anything that marks a gap."""
    entries = column.reshape(len(column), -1)
    if column.dtype == object:
        # pandas' own marker of a gap compares as neither true nor false.
        known = np.vectorize(lambda x: x is not None and str(x == x) == "True")
        return ~known(entries).all(1)
    return (entries != entries).any(1)


def _groups(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A first step of each distinct combination of entries, in sorted order, and each step's."""
    heads = code = np.zeros(len(columns[0]), np.int64)
    for part in (part for column in columns for part in column.reshape(len(code), -1).T):
        values, rank = np.unique(part, return_inverse=True)
        _, heads, code = np.unique(code * len(values) + rank, True, True)
    return heads, code
