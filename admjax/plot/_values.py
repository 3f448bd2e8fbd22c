"""The values and the policy of a finite problem."""

from typing import Any

import numpy as np

from ..core import Agent, FiniteProblem, TimedPolicy
from ..mdps import AverageSolution, Solution
from ..mdps._model import as_table
from ..models import Grid
from ..problems._episodic import is_taxi
from . import _checks as checks
from . import _style as style
from . import _taxi as taxi
from ._board import Board, grid_of, terminal_states
from ._style import Axes

# Degrees anticlockwise from east, on a square map and on a hexagonal one.
_HEADINGS = dict(zip("→↗↑↖←↙↓↘", range(0, 360, 45), strict=True))
_HEX_HEADINGS = _HEADINGS | dict(zip("↗↖↙↘", (60, 120, 240, 300), strict=True))
# The widest maps, in cells, on which numbers and arrows can still be read.
_WIDEST_NUMBERED, _WIDEST_ARROWED = 16, 64
_MOST_NAMED, _MOST_MARKED = 30, 2000


def values(
    problem: FiniteProblem,
    U: Any = None,
    policy: Any = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each state's value and action: on the problem's map if it has one, and else in a chart.

    On a map, a square marks a terminal state, a dot one where a solution's actions all tie, and a
    random policy has an arrow for each action, as long as its probability. Of `taxi`, the two legs
    of one fare are drawn, that of its likeliest start. `fields` draws any other.

    Args:
        problem: A finite problem.
        U: A `Solution`, or a number for each state.
        policy: Any that `admjax.evaluate` takes, or a solution; by default that of `U`. Of a
            `TimedPolicy`, the first step is drawn.
        label: What the numbers are, if not values.
    """
    checks.require_one(problem, FiniteProblem)
    tied = np.zeros(problem.n_states, bool)
    label = label or ("Relative value" if isinstance(U, AverageSolution) else "Value")
    if isinstance(U, Solution):
        solution, U = U, checks.numbers("U", U.U, 1)
        # With no discount, an action that goes round for ever can tie with one that gets there.
        if policy is None and float(problem.gamma) < 1 and type(solution) is Solution:
            tied = np.min(np.asarray(solution.Q), 1) == np.max(np.asarray(solution.Q), 1)
        policy = solution.policy if policy is None else policy
    if U is not None and len(U := checks.numbers("U", U, 1)) != problem.n_states:
        raise ValueError(f"U has {len(U)} values, but the problem has {problem.n_states} states.")
    label = label if U is None else style.with_gaps(label, U)
    table = None if policy is None else policy_table(problem, policy)
    if is_taxi(problem):
        town = _map(ax, problem, taxi.legs(problem), U, table, tied, label)
        return taxi.mark_legs(town, problem)
    # States that share a cell would hide one another.
    if (grid := grid_of(problem)) and len(set(cells := [*filter(None, grid.cells)])) == len(cells):
        return _map(ax, problem, grid, U, table, tied, label)
    if U is None:
        raise ValueError("The problem has no map, so its chart needs U.")
    return _chart(ax, problem, U, table, label)


def policy_table(problem: FiniteProblem, policy: Any, states: Any = slice(None)) -> np.ndarray:
    """`actions[s]` or `probabilities[s, a]`, at the first step."""
    policy = checks.policy_of(policy)
    if isinstance(policy, Agent) or callable(policy):
        policy = as_table(problem, policy)
    table = np.asarray(policy.table)[0] if isinstance(policy, TimedPolicy) else np.asarray(policy)
    shapes = {"i": (problem.n_states,), "f": (problem.n_states, problem.n_actions)}
    if table.shape != shapes.get(table.dtype.kind.replace("u", "i")):
        given = type(policy).__name__ if table.dtype == object else f"{table.dtype}{table.shape}"
        raise ValueError(
            f"policy must be integer actions of shape {shapes['i']} or probabilities of shape "
            f"{shapes['f']}, not {given}."
        )
    if table.ndim == 1 and not 0 <= table.min() <= table.max() < problem.n_actions:
        raise ValueError(f"policy has an action outside 0 to {problem.n_actions - 1}.")
    if table.ndim == 2:
        checks.distributions("policy", table, terminal_states(problem))
    return table[states]


def _map(
    ax: Axes | None,
    problem: FiniteProblem,
    grid: Grid,
    U: np.ndarray | None,
    table: np.ndarray | None,
    tied: np.ndarray,
    label: str,
) -> Axes:
    board = Board(grid)
    ax, width = style.axes(ax, board.figure_size()), board.extent.max()
    from ._artists import ScaledText

    ends, centres = terminal_states(problem)[board.states], board.centres
    painted = np.zeros(len(ends)) if U is None else U[board.states]
    if U is None:
        cells = board.paint(ax, painted, cmap="Greys", clim=(-1, 5))
    else:
        cells = board.paint(ax, painted, cmap=style.SCALE)
        style.colour_bar(ax, cells, label)
    if width > _WIDEST_ARROWED:
        return ax
    dark = (cells.to_rgba(painted)[:, :3] @ (0.3, 0.59, 0.11) < 0.5) & np.isfinite(painted)
    ink = np.where(dark, "white", "black")
    chances = np.zeros((len(ends), problem.n_actions))
    if table is not None:
        table = table[board.states]
        chances = table if table.ndim == 2 else 1.0 * np.equal.outer(table, range(len(chances.T)))
    idle = ends | tied[board.states]
    chances[idle] = 0
    random = bool(((chances > 0).sum(1) > 1).any())

    size = 0.7
    if U is not None and width <= _WIDEST_NUMBERED and not random:
        texts = _short(painted)
        em = min(0.26, 1.3 / max(map(len, texts)))
        for at, text, shade in zip(centres, texts, ink, strict=True):
            ScaledText(ax, np.add(at, (0, 0.22)), text, em, color=shade)
        centres, size = centres - (0, 0.14), 0.4
    for at, end, shade in zip(centres[idle], ends[idle], ink[idle], strict=True):
        ScaledText(ax, at, "■" if end else "●", 0.6 * size, color=shade)
    _arrows(ax, grid, centres, chances, ink, size, random)
    return ax


def _arrows(
    ax: Axes, grid: Grid, centres: Any, chances: Any, ink: Any, size: float, random: bool
) -> None:
    """Each cell's actions, by `chances[cell, action]`. One with no heading is drawn as text."""
    from ._artists import ScaledText

    headings = _HEX_HEADINGS if grid.hexagonal else _HEADINGS
    for arrow, chance in zip(grid.arrows, chances.T, strict=True):
        if not (taken := chance > 0.01).any():
            continue
        if arrow not in headings:
            for at, shade, p in zip(centres[taken], ink[taken], chance[taken], strict=True):
                ScaledText(ax, at, arrow, 0.7 * size, color=shade, alpha=min(p, 1))
            continue
        turn = np.radians(headings[arrow])
        heading = np.array([np.cos(turn), -np.sin(turn)])
        # The arrows of a random policy start apart, so that short ones do not pile up.
        length = chance[taken] * (0.36 if random else size)
        ax.quiver(
            *(centres[taken] + 0.13 * random * heading).T,
            *np.outer(heading, length),
            color=ink[taken],
            pivot="tail" if random else "middle",
            **dict.fromkeys(("angles", "scale_units", "units"), "xy"),  # pyright: ignore
            scale=1,
            width=0.04 if random else size / 9,
            headwidth=3.6,
            headlength=3.6,
            headaxislength=3.3,
        )


def _short(values: np.ndarray) -> list[str]:
    """Three digits of the largest or, of values that lie close, two of their range."""
    known = values[np.isfinite(values)]
    largest = abs(known).max(initial=0) or 1
    magnitude = int(np.floor(np.log10(largest)))
    places = max(2 - magnitude, 0)
    if known.size and np.ptp(known) > 1e-5 * largest:
        places = max(places, 1 - int(np.floor(np.log10(np.ptp(known)))))
    form = f".{places}f" if -3 <= magnitude < 6 else ".1e"
    return [format(value, f"z{form}").replace("-", "\N{MINUS SIGN}") for value in values.tolist()]


def state_axes(ax: Axes | None, problem: Any, label: str) -> tuple[Axes, bool]:
    """Axes for a number by state, and whether the states are few enough to have named rows."""
    if len(problem.states) <= _MOST_NAMED:
        return style.rows(ax, list(problem.states), label, "State"), True
    ax = style.name_axes(style.axes(ax), "State index", label)
    ax.grid(color=style.PALE)
    style.whole_ticks(ax.xaxis)
    return ax, False


def _chart(
    ax: Axes | None, problem: FiniteProblem, U: np.ndarray, table: np.ndarray | None, label: str
) -> Axes:
    """A row for each of a few states, or a cloud of many."""
    ax, few = state_axes(ax, problem, label)
    look: Any = {"linestyle": "", "markersize": 7 if few else 4 if len(U) <= _MOST_MARKED else 1}

    def dots(states: np.ndarray, **own: Any) -> Any:
        points = (U[states], states) if few else (states, U[states])
        return ax.plot(*points, rasterized=len(U) > _MOST_MARKED, **look, **own)[0]

    # In a dense cloud the last action drawn would hide the rest.
    if table is None or len(U) > _MOST_MARKED:
        dots(np.arange(len(U)), color=style.BLUE, marker="o")
    else:
        chosen = table if table.ndim == 1 else table.argmax(1)
        ends = terminal_states(problem)
        used, groups = np.unique(chosen[~ends]), []
        if len(used) > 2 * len(style.COLOURS):
            dots(np.flatnonzero(~ends), color=style.BLUE, marker="o")
            used = []
        for index, action in enumerate(used):
            states = np.flatnonzero((chosen == action) & ~ends)
            line = dots(states, color=style.colour(index), marker=style.marker(index))
            groups.append((line, problem.actions[int(action)]))
        if ends.any():
            groups.append((dots(np.flatnonzero(ends), color=style.GREY, marker="x"), "(terminal)"))
        if groups:
            title = "Action" if table.ndim == 1 else "Likeliest action"
            style.legend(ax, groups, beside=True, title=title)
    return ax
