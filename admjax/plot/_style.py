"""What every picture shares: axes, colours, literal text and legends."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core._errors import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# Okabe and Ito's colours for colour-blind readers, with grey for the yellow that white swallows.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#999999")
BLUE, RED, GREEN, ORANGE = COLOURS[:4]
INK, GREY, PALE = "#222222", "#777777", "#E8E8E8"
SCALE = "viridis"
# Text properties under which a user's label is not read as TeX.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
SIZE = (6.4, 4.2)
_LEGEND_ROWS = 17
DASHES, _MARKERS = ("-", "--", "-.", ":"), "osD^vP*X"


class Unsized(NamedTuple):
    """Stands for axes on this figure, which is to take the size that suits the picture."""

    figure: Any


def axes(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    """`ax`, or the axes of a new pyplot figure."""
    if isinstance(ax, Unsized):
        figure: Any = ax.figure
        figure.set_size_inches(size)
        return figure.add_subplot()
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
        return ax
    require_extra("matplotlib", "plot")
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="compressed")[1]


def detached(**options: Any) -> Any:
    """An `ax` that pyplot knows nothing of: it opens no window, and any thread may draw it."""
    require_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    return Unsized(Figure(**options))


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_style(index: int) -> dict[str, Any]:
    """A colour, with dashes once the colours run out."""
    return {"color": colour(index), "linestyle": DASHES[index // len(COLOURS) % len(DASHES)]}


def marker(index: int) -> str:
    """A shape that differs between any two of the first 64 series that share a colour."""
    return _MARKERS[(index + index // len(COLOURS)) % len(_MARKERS)]


def tint(shade: str, strength: float) -> tuple[float, ...]:
    """A colour mixed with white."""
    from matplotlib.colors import to_rgb

    return tuple(1 - strength * (1 - part) for part in to_rgb(shade))


def wrapped(label: object, width: int = 28, lines: int = 2) -> str:
    """A label in a few short lines. One that is longer still loses its middle."""
    # Matplotlib's own wrapping reads the text as TeX, and fonts have no tab.
    text = whole = str(label).replace("\t", " ")
    lines = max(lines, min(len(whole.splitlines()), 4))
    for kept in range(min(len(whole), width * lines) // 2, 0, -1):
        parts = [part for line in text.splitlines() for part in textwrap.wrap(line, width) or [""]]
        if len(parts) <= lines:
            return "\n".join(parts)
        text = f"{whole[:kept]}\N{HORIZONTAL ELLIPSIS}{whole[-kept:]}"
    return text


def with_gaps(label: object, values: np.ndarray) -> str:
    """Matplotlib leaves out what is not finite, which a reader should be told."""
    if np.isfinite(values).all():
        return str(label)
    return f"{label} ({'partly ' * bool(np.isfinite(values).any())}not finite)".lstrip()


def name_axes(ax: Axes, xlabel: object, ylabel: object) -> Axes:
    ax.set_xlabel(wrapped(xlabel, 64), **LITERAL)
    ax.set_ylabel(wrapped(ylabel, 44), **LITERAL)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def name_ticks(axis: Any, labels: Sequence[Any], most: int = 32) -> None:
    """Put labels at 0, 1, 2 and so on, skipping evenly if there are too many."""
    if isinstance(labels, range) and labels.start == 0:
        return whole_ticks(axis)
    places = range(0, len(labels), -(-len(labels) // most))
    texts = [wrapped(labels[at]) for at in places]
    small = {"size": 8} if any("\n" in text for text in texts) else {}
    axis.set_ticks(places, texts, **small, **LITERAL)


def rows(
    ax: Axes | None, labels: Sequence[Any], xlabel: str, ylabel: str, each: float = 0.3
) -> Axes:
    """Axes with a named row for each label, from the top down, and `each` inches for a row."""
    ax = axes(ax, (SIZE[0], min(1.4 + each * len(labels), 12)))
    name_ticks(ax.yaxis, labels, most=64)
    ax.set(ylim=(len(labels) - 0.5, -0.5), axisbelow=True)
    ax.grid(color=PALE)
    return name_axes(ax, xlabel, ylabel)


def whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_x(ax: Axes) -> None:
    """A logarithmic x axis. On a short one, matplotlib's own labels would run together."""
    from matplotlib.ticker import LogLocator, NullFormatter

    ax.set_xscale("log")
    if ax.dataLim.x1 < 200 * ax.dataLim.x0:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())


def entries(ax: Axes) -> list[tuple[Any, str]]:
    """What the legend holds so far, so that a second call on the same axes adds to it."""
    if (old := ax.get_legend()) is None:
        return []
    return [(h, text.get_text()) for h, text in zip(old.legend_handles, old.texts, strict=True)]


def legend(
    ax: Axes,
    new: Iterable[tuple[Any, object]],
    *,
    beside: bool = False,
    above: bool = False,
    below: bool = False,
    title: str | None = None,
) -> None:
    """Add `(artist, label)` pairs to the legend. A long one goes beside the axes."""
    if not (pairs := [pair for pair in (*entries(ax), *new) if str(pair[1])]):
        return
    outside = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
    outside["ncols"] = -(-len(pairs) // _LEGEND_ROWS)
    place: Any = outside if beside or len(pairs) > 6 else {"loc": "best"}
    if above:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": len(pairs)}
    if below:
        from matplotlib.transforms import offset_copy

        # Clear of the ticks and the axis label, whatever the height of the axes.
        under = offset_copy(ax.transAxes, ax.get_figure(root=True), y=-32, units="points")
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under}
        place["ncols"] = min(len(pairs), 4)
    place |= {"title": title, "title_fontsize": 9, "alignment": "left"}
    # Matplotlib drops labels that start with an underscore, so the text goes in afterwards.
    box = ax.legend(
        [artist for artist, _ in pairs], ["-"] * len(pairs), edgecolor="none", fontsize=9, **place
    )
    for text, (_, label) in zip(box.texts, pairs, strict=True):
        text.set(text=wrapped(label, 30, 3), **LITERAL)


def swatch(shade: Any) -> Any:
    """A legend's patch of one colour."""
    from matplotlib.patches import Patch

    return Patch(facecolor=shade)


def colour_bar(ax: Axes, artist: Any, label: object) -> None:
    """A scale that is as tall as the axes, whatever their aspect."""
    bar = ax.figure.colorbar(artist, cax=ax.inset_axes((1.03, 0, 0.035, 1)))
    bar.set_label(wrapped(label, 32), **LITERAL)
