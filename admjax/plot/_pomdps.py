"""Alpha vectors, and bounds as they tighten."""

from typing import Any

import numpy as np

from ..models import DiscretePOMDP
from ..models._labels import position
from ..pomdps._policies import require_pomdp
from . import _checks as checks
from . import _style as style
from ._style import Axes

_POINTS, _MOST_FAINT = 1001, 60


def alpha_vectors(
    pomdp: DiscretePOMDP,
    solution: Any,
    *,
    between: tuple[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each vector as a line over beliefs, coloured by its action and bold where it is best.

    Args:
        pomdp: The model.
        solution: A `Solution`, a `Bound` or an `AlphaVectorPolicy`.
        between: The two states that share the belief. A model of more than two needs it.
    """
    require_pomdp(pomdp)
    checks.require_one(pomdp)
    if not (hasattr(solution, "alphas") and hasattr(solution, "actions")):
        raise TypeError(f"A {type(solution).__name__} has no alpha vectors with actions.")
    alphas, taken = checks.finite("alphas", solution.alphas, 2), np.asarray(solution.actions)
    if alphas.shape[1] != pomdp.n_states:
        raise ValueError(
            f"The vectors are for {alphas.shape[1]} states, but the model has {pomdp.n_states}."
        )
    if (pomdp.n_states if between is None else len(between)) != 2:
        raise ValueError(f"Choose two of the {pomdp.n_states} states with between=(left, right).")
    left, right = (position("state", pomdp.states, state) for state in between or pomdp.states)
    ends, p = alphas[:, [left, right]], np.linspace(0, 1, _POINTS)
    best = np.array([np.argmax(ends @ (1 - q, q)) for q in p])
    top = (ends[best] * np.stack([1 - p, p], 1)).sum(1)

    ax, lines = style.axes(ax), []
    faint = np.arange(len(ends)) if len(ends) <= _MOST_FAINT else np.unique(best)
    for action in np.unique(taken[faint]).tolist():
        look = style.line_style(action)
        ax.plot([0, 1], ends[faint][taken[faint] == action].T, lw=0.8, alpha=0.45, **look)
        leads = taken[best] == action
        leads[1:] |= leads[:-1].copy()  # so that neighbouring pieces meet
        (line,) = ax.plot(p, np.where(leads, top, np.nan), lw=3, zorder=3, **look)
        lines.append((line, pomdp.actions[action]))
    # A steep vector would otherwise squash the surface that matters.
    span = np.ptp(top) or abs(top[0]) or 1.0
    ax.set(xlim=(0, 1), ylim=(max(ends.min(), top.min() - span) - span / 20, top.max() + span / 10))
    style.legend(ax, lines, beside=True, title="Action")
    rest = f", with the rest on {pomdp.states[left]}" if pomdp.n_states > 2 else ""
    return style.name_axes(ax, f"Probability of {pomdp.states[right]}{rest}", "Value")


def bounds(solution: Any, *, ax: Axes | None = None) -> Axes:
    """The lower and upper bounds of an anytime POMDP solve over time. The optimum is between."""
    history: Any = getattr(solution, "history", solution)
    if not hasattr(history, "upper"):
        raise TypeError(
            f"A {type(solution).__name__} has no history of bounds, which adm.solve gives for a "
            "POMDP. For its vectors, use plot.alpha_vectors."
        )
    seconds, lower, upper = (
        checks.numbers(name, getattr(history, name), 1) for name in ("seconds", "lower", "upper")
    )
    ax, lines = style.axes(ax), []
    ax.fill_between(seconds, lower, upper, step="post", color=style.PALE, lw=0)
    for name, bound, shade, marker in (
        ("Upper", upper, style.RED, "v"),
        ("Lower", lower, style.BLUE, "^"),
    ):
        marked = None if len(seconds) <= 20 else [-1]
        (line,) = ax.step(seconds, bound, where="post", c=shade, marker=marker, markevery=marked)
        lines.append((line, f"{name} bound: {bound[-1]:z.6g}"))
    if 0 < 30 * seconds[0] < seconds[-1]:
        style.log_x(ax)
    style.legend(ax, lines)
    return style.name_axes(ax, "Seconds", "Value at the start")
