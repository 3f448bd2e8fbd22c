"""Values and actions over two fields of states that are records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core._errors import suggestion
from ..mdps import AverageSolution
from ..models._labels import GAP, offer
from . import _checks as checks
from . import _style as style
from ._board import terminal_states
from ._records import fields_of
from ._style import Axes
from ._values import policy_table

# The most cells along an axis that get a mark each, and the most actions that get a shape each.
_MOST_MARKS, _MOST_SHAPES = 24, len(style.COLOURS)
# The most cells along an axis that leave room for a percentage.
_MOST_CHANCES = 16
# The most letters that fit side by side under an axis.
_MOST_LETTERS = 60
_TERMINAL = -1
_BOX = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.8}


def fields(
    problem: Any,
    U: Any = None,
    policy: Any = None,
    *,
    x: str | None = None,
    y: str | None = None,
    at: Mapping[str, Any] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Values and actions over two fields of the state, with any others held.

    Values are colours, on which lines and marks show the actions. With no `U`, the actions are the
    colours. A random policy shows its likeliest action, with its chance if the cells have room. A
    `TimedPolicy` shows its first step.

    Args:
        problem: A finite problem whose states are `Records`, named tuples or dataclasses. The
            fields of plain tuples are called `part_0`, `part_1` and so on.
        U: A solution, or a number for each state.
        policy: A table, a policy that `admjax.evaluate` takes, or a solution; by default that of
            `U`.
        x, y: The fields to draw; by default the first that are not in `at`.
        at: The value at which to hold each other field; by default the first that occurs.
        label: What the numbers are, if not values.
    """
    checks.require_one(problem)
    (x, across), (y, up), states, held = _slice(problem, x, y, dict(at or {}))
    label = label or ("Relative value" if isinstance(U, AverageSolution) else "Value")
    if hasattr(U, "policy"):
        U, policy = getattr(U, "U", None), U if policy is None else policy
    if U is None and policy is None:
        raise ValueError("There is nothing to draw. Give U, a policy or a solution.")
    if U is not None and len(U := checks.numbers("U", U, 1)) != problem.n_states:
        raise ValueError(f"U has {len(U)} values, but the problem has {problem.n_states} states.")
    chosen, chances, title = None, None, "Action"
    if policy is not None:
        table = policy_table(problem, policy, states)
        if table.ndim == 3:
            table, chances, title = table.argmax(-1), table.max(-1), "Likeliest action"
        chosen = np.where(terminal_states(problem)[states], _TERMINAL, table)
        chosen = np.ma.masked_array(chosen, states == GAP)

    ax = style.name_axes(style.axes(ax), x, y)
    look: Any = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    if U is None:
        _regions(ax, chosen, problem.actions, title, look)
    else:
        image = ax.imshow(np.ma.masked_array(U[states], states == GAP), cmap=style.SCALE, **look)
        style.colour_bar(ax, image, style.with_gaps(label, U[states[states != GAP]]))
        if chosen is not None:
            _borders(ax, chosen.filled(_TERMINAL - 1))
            _marks(ax, chosen, problem.actions, title)
    if chosen is not None and chances is not None and max(chances.shape) <= _MOST_CHANCES:
        _chances(ax, np.where(chosen.filled(_TERMINAL) == _TERMINAL, 1, chances), U is not None)
    style.name_ticks(ax.xaxis, _short(across), most=12)
    if sum(len(text.get_text()) for text in ax.get_xticklabels()) > _MOST_LETTERS:
        ax.tick_params("x", labelrotation=90)
    style.name_ticks(ax.yaxis, _short(up), most=16)
    ax.set_title(style.wrapped(held, 64), size="medium", **style.LITERAL)
    return ax


def _slice(problem: Any, x: str | None, y: str | None, at: dict[str, Any]) -> tuple[Any, ...]:
    """Both fields with their values, the state at each `[y, x]`, and what is held, in words."""
    known = fields_of(problem)
    if len(known) < 2:
        raise ValueError("The states must be records with two fields or more. Use plot.values.")
    for name in (*at, *filter(None, (x, y))):
        if name not in known:
            hint = suggestion(str(name), known, labels=True)
            raise ValueError(f"The states have no field {name!r}. {hint}")
    free = (name for name in known if name not in (*at, x, y))
    x, y = x or next(free, None), y or next(free, None)
    if x is None or y is None or x == y or x in at or y in at:
        raise ValueError("x and y must be two different fields that are not held by at.")
    shown, held = known[x][1] != GAP, []
    for name in dict.fromkeys([*at, *known]):
        if name not in (x, y):
            values, places = known[name]
            if (value := at.get(name, values[places[shown].min()])) not in values:
                raise ValueError(f"{name} has no value {value!r}. {offer(value, values)}")
            shown &= places == values.index(value)
            held.append(f"{name} = {value}")
            if not shown.any():
                raise ValueError(f"No state has {' and '.join(held)}.")
    (across, columns), (up, rows) = known[x], known[y]
    states = np.full((len(up), len(across)), GAP)
    states[rows[shown], columns[shown]] = np.flatnonzero(shown)
    return (x, across), (y, up), states, ", ".join(held)


def _short(values: Sequence[Any]) -> Sequence[Any]:
    if values == range(len(values)):
        return range(len(values))
    return [f"{value:z.4g}" if isinstance(value, float) else value for value in values]


def _name(actions: Sequence[Any], action: int) -> Any:
    return "(terminal)" if action == _TERMINAL else actions[action]


def _regions(ax: Axes, chosen: Any, actions: Sequence[Any], title: str, look: Any) -> None:
    """A colour for each of a few actions, or a scale over many."""
    from matplotlib.colors import ListedColormap

    used = np.unique(chosen.compressed()).tolist()
    ranks = np.ma.masked_array(np.searchsorted(used, chosen.data), chosen.mask)
    if len(used) > _MOST_SHAPES:
        image = ax.imshow(ranks, cmap=style.SCALE, **look)
        style.colour_bar(ax, image, title)
        names = [_name(actions, action) for action in used]
        style.name_ticks(image.colorbar.ax.yaxis, names, most=12)  # pyright: ignore
        return
    # An action keeps its colour from one slice to the next, where there are colours enough.
    keys = used if len(actions) <= _MOST_SHAPES else range(len(used))
    pairs = zip(used, keys, strict=True)
    shades = [style.PALE if action == _TERMINAL else style.colour(key) for action, key in pairs]
    ax.imshow(ranks, cmap=ListedColormap(shades), vmin=-0.5, vmax=len(used) - 0.5, **look)
    named = [(style.swatch(s), _name(actions, a)) for s, a in zip(shades, used, strict=True)]
    style.legend(ax, named, beside=True, title=title)


def _chances(ax: Axes, chances: np.ndarray, under_marks: bool) -> None:
    """A percentage wherever the action is not sure, or a mixture would pass for a plain rule."""
    for row, column in np.argwhere(chances < 0.995):
        at = column, row - 0.3 * under_marks
        ax.text(*at, f"{chances[row, column]:.0%}", size=8, ha="center", va="center", bbox=_BOX)


def _borders(ax: Axes, chosen: np.ndarray) -> None:
    """A line between any two neighbours that take different actions."""
    look: Any = {"color": "white", "linewidth": 1.2 if max(chosen.shape) <= 100 else 0.6}
    rows, columns = np.nonzero(np.diff(chosen, axis=1))
    ax.vlines(columns + 0.5, rows - 0.5, rows + 0.5, **look)
    rows, columns = np.nonzero(np.diff(chosen, axis=0))
    ax.hlines(rows + 0.5, columns - 0.5, columns + 0.5, **look)
    ax.set(xlim=(-0.5, chosen.shape[1] - 0.5), ylim=(-0.5, len(chosen) - 0.5))


def _marks(ax: Axes, chosen: Any, actions: Sequence[Any], title: str) -> None:
    """A shape for each of a few actions, or the names of many, in evenly spread cells."""
    used = np.unique(chosen.compressed()).tolist()
    # Many numbered actions are amounts, such as an order, which read better than shapes.
    few = len(actions if isinstance(actions, range) else used) <= _MOST_SHAPES
    most = _MOST_MARKS if few else _MOST_MARKS * 2 // 3
    strides = [-(-size // most) for size in chosen.shape]
    marked, named = np.zeros(chosen.shape, bool), []
    marked[*(slice(stride // 2, None, stride) for stride in strides)] = True
    for rank, action in enumerate(used):
        taken = (chosen == action).filled(False)
        # A region that lies between the marked cells still gets one mark.
        cells = np.argwhere(taken & marked) if (taken & marked).any() else np.argwhere(taken)[:1]
        if not few:
            text = style.wrapped("■" if action == _TERMINAL else actions[action], 6, 1)
            for row, column in cells:
                ax.text(
                    column, row, text, size=7, ha="center", va="center", bbox=_BOX, **style.LITERAL
                )
            continue
        key = action if len(actions) <= _MOST_SHAPES else rank
        shape = "x" if action == _TERMINAL else style.marker(key)
        look: Any = {"mfc": "black" if key % 2 else "white", "mec": "white" if key % 2 else "black"}
        line = ax.plot(*cells.T[::-1], linestyle="", marker=shape, ms=5, mew=0.6, **look)[0]
        if action == _TERMINAL:
            line.set(mec=style.RED, mew=1.5)
        named.append((line, _name(actions, action)))
    if not few:
        named = [(style.swatch("none"), f"{title}: in each box")]
    style.legend(ax, named, below=True, title=title if few else None)
