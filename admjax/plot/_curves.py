"""Means over runs, with their uncertainty."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _checks as checks
from . import _style as style
from ._style import Axes

_MOST_MARKERS = 20


def curves(
    series: Mapping[Any, tuple[Any, Any]], *, xlabel: str, ylabel: str, ax: Axes | None = None
) -> Axes:
    """The mean over runs of each series, in a band that is Student's 95% interval for it.

    Few points get markers, and a geometric `x` gets a log scale.

    Args:
        series: `{label: (x[t], y[run, t])}`. A `y[t]` is one run, and has no band.
    """
    checked = {}
    for label, pair in checks.labelled("series", series, "(x, y)").items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"The series {label!r} must be a pair (x, y).")
        x = checks.finite(f"x of {label!r}", pair[0], 1)
        y = np.atleast_2d(checks.numbers(f"y of {label!r}", pair[1], 1, 2))
        if y.shape[1] != len(x):
            raise ValueError(f"y of {label!r} must have shape (runs, {len(x)}), not {y.shape}.")
        order = np.argsort(x, kind="stable")
        checked[label] = x[order], y[:, order]
    ax, lines = style.axes(ax), []
    for index, (label, (x, y)) in enumerate(checked.items(), len(style.entries(ax))):
        mean, reach = _mean_and_reach(y)
        marker = style.marker(index) if len(x) <= _MOST_MARKERS else ""
        (line,) = ax.plot(x, mean, marker=marker, markersize=4.5, **style.line_style(index))
        if len(y) > 1:
            ax.fill_between(x, mean - reach, mean + reach, color=line.get_color(), alpha=0.2, lw=0)
        lines.append((line, style.with_gaps(label, mean)))
    if all(_is_geometric(x) for x, _ in checked.values()):
        ax.set_xscale("log")
    elif ax.get_xscale() == "linear" and all((x == x.round()).all() for x, _ in checked.values()):
        style.whole_ticks(ax.xaxis)
    ax.grid(color=style.PALE)
    ax.set_axisbelow(True)
    style.legend(ax, lines)
    return style.name_axes(ax, xlabel, ylabel)


def intervals(samples: Mapping[Any, Any], *, xlabel: str, ax: Axes | None = None) -> Axes:
    """A row for each label, with the mean of its samples and Student's 95% interval for it."""
    checked = {
        label: np.atleast_1d(checks.numbers(f"The samples of {label!r}", values, 0, 1))
        for label, values in checks.labelled("samples", samples, "samples").items()
    }
    means, reaches = np.transpose([_mean_and_reach(values) for values in checked.values()])
    ax = style.rows(ax, list(map(style.with_gaps, checked, means)), xlabel, "", 0.35)
    ax.errorbar(means, np.arange(len(means)), xerr=reaches, fmt="o", color=style.BLUE, capsize=3)
    return ax


def _mean_and_reach(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and half the width of its 95% interval; 0 for one run."""
    from scipy.special import stdtrit

    runs = np.where(np.isfinite(runs), runs, np.nan)
    if len(runs) == 1:
        return runs[0], 0 * runs[0]
    return runs.mean(0), stdtrit(len(runs) - 1, 0.975) * runs.std(0, ddof=1) / len(runs) ** 0.5


def _is_geometric(x: np.ndarray) -> bool:
    """Whether `x` spans a wide range, and is more evenly spaced on a log scale."""
    x = np.unique(x)
    if len(x) < 3 or not 0 < 8 * x[0] <= x[-1]:
        return False
    plain, logged = np.diff(x), np.diff(np.log(x))
    return bool(1.5 * logged.max() / logged.sum() < plain.max() / plain.sum())
