"""The curve of what can be earned of two rewards."""

import numpy as np

from .. import mdps
from . import _checks as checks
from . import _style as style
from ._style import Axes

_MOST_NUMBERED, _MOST_MARKED = 12, 60


def trade_off(
    curve: "mdps.TradeOff",
    *,
    xlabel: str = "First reward",
    ylabel: str = "Second reward",
    ax: Axes | None = None,
) -> Axes:
    """The curve of `mdps.trade_off`, with what it beats shaded. Few corners show their index."""
    if not isinstance(curve, mdps.TradeOff):
        raise TypeError(
            f"trade_off draws what mdps.trade_off returns, not {type(curve).__name__}. "
            "For an array of costs, use plot.pareto."
        )
    points = checks.finite("values", curve.values, 2)
    ax = style.axes(ax)
    from matplotlib.patches import Polygon

    look = style.line_style(len(ax.lines))
    ax.plot(*points.T, marker="o" if len(points) <= _MOST_MARKED else "", ms=5, zorder=3, **look)
    ax.margins(0.1)
    # The shade runs off the axes, so it must not widen them.
    far = points.min(0) - 100 * (np.ptp(points, axis=0) + abs(points).max(0) + 1)
    outline = [(points[0, 0], far[1]), *points, (far[0], points[-1, 1]), far]
    ax.add_artist(Polygon(outline, color=look["color"], alpha=0.12, lw=0, in_layout=False))
    if len(points) <= _MOST_NUMBERED:
        for index, point in enumerate(points):
            ax.annotate(str(index), tuple(point), (5, 4), textcoords="offset points", size=8)
    ax.grid(color=style.PALE)
    ax.set_axisbelow(True)
    return style.name_axes(ax, xlabel, ylabel)
