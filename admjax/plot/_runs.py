"""Results of runs: means with their uncertainty, learning, regret and trade-offs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import policy_search, rl, validation
from ..core import Learning
from . import _checks as checks
from . import _style as style
from ._style import Axes

if TYPE_CHECKING:
    from ..rl import Comparison

# The corners of the triangle: left, right and top.
_CORNERS = np.array([(0, 0), (1, 0), (0.5, 3**0.5 / 2)])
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
        style.log_x(ax)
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


def learning(results: Any, *, ax: Axes | None = None) -> Axes:
    """Learning curves, with a 95% band over runs.

    A `Learning` shows the reward per step, or per episode, between its checkpoints; in a game,
    that of each player. A `Training` shows `history.value`, and one from `vmap` counts as runs.

    Args:
        results: What `learn` or a policy search returned, or a dict of them by label.
    """
    named = results if isinstance(results, Mapping) else {"": results}
    series, kinds = {}, set()
    for label, result in checks.labelled("results", named, "result").items():
        if isinstance(result, Learning):
            unit, history = "episode" if result._by_episode else "step", result.history
            clock = checks.numbers("The checkpoints", getattr(history, f"{unit}s"), 2)[0]
            totals = checks.numbers("The rewards", history.total_reward, 2, 3)
            spans = np.diff(clock, prepend=0)
            gains = np.diff(np.atleast_3d(totals), axis=1, prepend=0)[:, spans > 0]
            for player, gain in enumerate(np.moveaxis(gains, -1, 0)):
                name = f"{label} player {player}".strip() if totals.ndim == 3 else label
                series[name] = clock[spans > 0], gain / spans[spans > 0]
            kinds.add((unit.capitalize(), f"Reward per {unit}"))
        elif isinstance(result, policy_search.Training):
            value = checks.numbers("history.value", result.history.value, 1, 2)
            series[label] = np.arange(value.shape[-1]), value
            kinds.add(("Iteration", "Value"))
        else:
            raise TypeError(
                f"learning draws a Learning or a Training, not {type(result).__name__}."
            )
    if len(kinds) > 1:
        units = " and ".join(sorted(f"{unit.lower()}s" for unit, _ in kinds))
        raise ValueError(f"The results count {units}, so they cannot share an axis.")
    xlabel, ylabel = kinds.pop()
    return curves(series, xlabel=xlabel, ylabel=ylabel, ax=ax)


def regret(comparison: "Comparison", *, xlabel: str = "Step", ax: Axes | None = None) -> Axes:
    """Each agent's mean regret in `rl.compare`, with a 95% band.

    Args:
        xlabel: What the checkpoints count.
    """
    if not isinstance(comparison, rl.Comparison):
        raise TypeError(
            f"regret draws what rl.compare returns, not {type(comparison).__name__}. "
            "For an array of regrets, use plot.curves."
        )
    runs = zip(comparison.names, checks.numbers("regret", comparison.regret, 3), strict=True)
    series = {name: (comparison.checkpoints, own) for name, own in runs}
    return curves(series, xlabel=xlabel, ylabel="Regret", ax=ax)


def pareto(
    costs: Any,
    *,
    xlabel: str,
    ylabel: str,
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Designs by two costs, with a staircase through those that no other beats.

    Args:
        costs: By `[design, metric]`. Lower is better.
        labels: A name for each design. Those on the front are shown.
    """
    costs = checks.finite("costs", costs, 2)
    if costs.shape[1] != 2:
        raise ValueError(f"costs must have shape (designs, 2), not {costs.shape}.")
    if labels is not None and len(labels) != len(costs):
        raise ValueError(f"There are {len(labels)} labels for {len(costs)} designs.")
    best = np.asarray(validation.pareto_front(costs))
    front = np.flatnonzero(best)[np.argsort(costs[best, 0])]
    ax = style.axes(ax)
    (line,) = ax.step(*costs[front].T, "o-", where="post", color=style.BLUE, ms=5, zorder=3)
    named = [(line, "Pareto front")]
    if not best.all():
        (rest,) = ax.plot(*costs[~best].T, "o", color=style.GREY, fillstyle="none", ms=4)
        named.append((rest, "Dominated"))
    look: Any = {"textcoords": "offset points", "size": 8, **style.LITERAL}
    for design in front if labels is not None else ():
        ax.annotate(style.wrapped(labels[design]), tuple(costs[design]), (4, 4), **look)  # pyright: ignore
    ax.margins(0.08)
    ax.grid(color=style.PALE)
    style.legend(ax, named, above=True)
    return style.name_axes(ax, xlabel, ylabel)


def simplex(
    paths: Mapping[Any, Any], *, corners: Sequence[Any] = (0, 1, 2), ax: Axes | None = None
) -> Axes:
    """Paths of distributions over three things, such as strategies or beliefs.

    A ring marks each start, and a dot each end.

    Args:
        paths: `{label: probabilities[t, 3]}`. One distribution is a dot.
        corners: The names of the three things.
    """
    if len(corners) != 3:
        raise ValueError(f"A triangle has 3 corners, not {len(corners)}.")
    checked = {}
    for label, path in checks.labelled("paths", paths, "probabilities[t, 3]").items():
        rows = np.atleast_2d(checks.numbers(f"The path {label!r}", path, 1, 2))
        if rows.shape[1] != 3:
            raise ValueError(f"The path {label!r} must have shape (t, 3), not {rows.shape}.")
        checked[label] = checks.distributions(f"The path {label!r}", rows) @ _CORNERS
    ax = style.axes(ax, (5.6, 4.4))
    if not ax.has_data():
        _triangle(ax, corners)
    lines = []
    for index, (label, points) in enumerate(checked.items(), len(style.entries(ax))):
        look = style.line_style(index)
        (line,) = ax.plot(*points.T, lw=1.2, marker="o", markevery=[-1], clip_on=False, **look)
        ax.plot(*points[0], "o", color=look["color"], fillstyle="none", clip_on=False)
        lines.append((line, label))
    style.legend(ax, lines)
    return ax


def _triangle(ax: Axes, corners: Sequence[Any]) -> None:
    for turn in range(3):
        tip, *base = np.roll(_CORNERS, -turn, 0)
        for share in (0.2, 0.4, 0.6, 0.8):
            ax.plot(*(share * tip + (1 - share) * np.array(base)).T, color=style.PALE, lw=0.8)
        offset, align = ((0, 6), "bottom") if turn == 2 else ((0, -6), "top")
        look: Any = {"textcoords": "offset points", "ha": "center", "va": align, **style.LITERAL}
        ax.annotate(style.wrapped(corners[turn], 20), tip, offset, **look)
    ax.plot(*_CORNERS[[0, 1, 2, 0]].T, color=style.GREY, lw=1)
    ax.set(aspect="equal", xlim=(-0.08, 1.08), ylim=(-0.06, 0.93))
    ax.set_axis_off()
