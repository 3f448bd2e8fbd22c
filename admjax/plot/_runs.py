"""Learning, regret and trade-offs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import policy_search, rl, validation
from ..core import Learning
from . import _checks as checks
from . import _style as style
from ._curves import curves
from ._style import Axes

if TYPE_CHECKING:
    from ..rl import Comparison

# The corners of the triangle: left, right and top.
_CORNERS = np.array([(0, 0), (1, 0), (0.5, 3**0.5 / 2)])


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
