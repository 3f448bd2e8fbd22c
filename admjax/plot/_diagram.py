"""Drawing labelled nodes and arrows. Lengths are in units of the text's size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _style as style
from ._layout import layered
from ._style import Axes

_LETTER, _LINE, _HEAD, _LOOP = 0.62, 1.2, 0.65, 1.3
# The corners of each shape, for a half width and a half height of 1.
_TURNS = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_CIRCLE = np.stack([np.cos(_TURNS), np.sin(_TURNS)], 1)
_SHAPES = {
    "oval": np.sign(_CIRCLE) * abs(_CIRCLE) ** 0.7,
    "box": np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)]),
    "diamond": np.array([(1, 0), (0, 1), (-1, 0), (0, -1)]),
}


class Node(NamedTuple):
    text: str
    fill: Any = style.PALE
    shape: str = "oval"
    outline: str = "-"  # a line style, or nothing for bare text

    @property
    def half_size(self) -> np.ndarray:
        lines = self.text.splitlines() or [""]
        size = np.array([_LETTER * max(map(len, lines)) + 1.6, _LINE * len(lines) + 0.9]) / 2
        return np.maximum(size, size[1]) * (1.4 if self.shape == "diamond" else 1)


class Arrow(NamedTuple):
    tail: int
    head: int
    look: Any = None
    text: str = ""
    directed: bool = True


def diagram(
    ax: Axes | None, nodes: Sequence[Node], arrows: Sequence[Arrow], order: Sequence[int]
) -> Axes:
    """Lay the graph out from the top down, in `order`, and draw it."""
    halves = np.array([node.half_size for node in nodes])
    links = [arrow for arrow in arrows if arrow.tail != arrow.head]
    loops = [arrow for arrow in arrows if arrow.tail == arrow.head]
    looping = np.bincount([arrow.tail for arrow in loops], minlength=len(nodes))
    widths = 2 * halves[:, 0] + 2 * _LOOP * looping
    centres, routes = layered(widths.tolist(), [arrow[:2] for arrow in links], order)
    # A wide graph gets taller levels, or its arrows would lie nearly flat.
    across = np.ptp(np.concatenate([centres, *routes])[:, 0])
    pitch = 2 * halves[:, 1].max() + np.clip(0.4 * across / max(centres[:, 1].max(), 1), 3, 9)
    centres = centres * (1, -pitch)
    paths = [_smooth(route * (1, -pitch)) for route in routes]
    turns = np.linspace(0, 2 * np.pi, 100)
    for arrow in loops:
        (width, height), level = halves[arrow.tail], looping[arrow.tail]
        looping[arrow.tail] -= 1
        reach = (width + _LOOP * level) / 2 * (1 - np.cos(turns))
        lift = height * (0.4 + 0.45 * level) * np.sin(turns) * np.sin(turns / 2) ** 2 * 1.5
        paths.append(centres[arrow.tail] + np.stack([reach, lift], 1))
    points = np.concatenate([centres - halves, centres + halves, *paths])
    low, high = points.min(0) - 0.6, points.max(0) + 0.6
    inches = (high - low) * min(10 / 72, 13 / (high - low).max())
    ax = style.axes(ax, (max(inches[0] + 1.6, 4), max(inches[1] + 0.4, 2)))
    from matplotlib.path import Path

    from ._artists import ScaledText

    outlines = [c + h * _SHAPES[n.shape] for c, h, n in zip(centres, halves, nodes, strict=True)]
    for node, centre, outline in zip(nodes, centres, outlines, strict=True):
        if node.outline:
            ax.fill(*outline.T, fc=node.fill, ec=style.INK, ls=node.outline, lw=0.8, zorder=3)
        ScaledText(ax, centre, node.text, 1, color=style.INK, zorder=4)
    for arrow, path in zip(links + loops, paths, strict=True):
        inside = [Path(outlines[end]).contains_points(path) for end in arrow[:2]]
        path = path[~(inside[0] | inside[1])]
        look = {"color": "#555555", "lw": 1.1} | (arrow.look or {})
        if arrow.directed:
            path = _with_head(ax, path, look["color"])
        ax.plot(*path.T, **look)
        if arrow.text:
            box = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
            ScaledText(ax, path[len(path) // 2], arrow.text, 0.75, bbox=box, zorder=4)
    # A small graph keeps its size on large axes.
    slack = np.maximum((16, 10) - (high - low), 0) / 2
    xlim, ylim = zip(low - slack, high + slack, strict=True)
    ax.set(xlim=xlim, ylim=ylim, aspect="equal")
    ax.set_axis_off()
    return ax


def _smooth(route: np.ndarray) -> np.ndarray:
    from scipy.interpolate import PchipInterpolator

    steps = len(route) - 1
    return PchipInterpolator(np.arange(steps + 1), route)(np.linspace(0, steps, 60 * steps))


def _with_head(ax: Axes, path: np.ndarray, shade: Any) -> np.ndarray:
    """Draw a head on the end of a path, and return the shaft."""
    far = np.flatnonzero(np.hypot(*(path - path[-1]).T) > _HEAD)
    neck = far[-1] if len(far) else 0
    back = path[neck] - path[-1]
    back *= _HEAD / np.hypot(*back)
    side = 0.38 * back[::-1] * (1, -1)
    ax.fill(*(path[-1] + [0 * back, back + side, back - side]).T, color=shade, lw=0, zorder=2.5)
    return path[: neck + 2]
