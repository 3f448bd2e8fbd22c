"""A solution for a person to read."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.table import Table

from ..core import FiniteProblem, TimedPolicy
from ..mdps import AverageSolution, Solution
from ..models._mdp import is_stored
from ._drawing import draw
from ._page import Page, aligned, counted

# A model of more states than the first number shows as many as the second.
_MOST_ROWS, _FIRST_ROWS = 50, 20


def describe(
    page: Page, name: str, problem: FiniteProblem, solution: Solution
) -> Iterator[RenderableType]:
    """A summary, a table of states, and a drawing if the problem has a grid."""
    timed = solution.policy if isinstance(solution.policy, TimedPolicy) else None
    policy = np.asarray(timed.table[0] if timed else solution.policy)
    sizes = f"{counted(problem.n_states, 'state')}, {counted(problem.n_actions, 'action')}"
    criterion = (
        "average reward"
        if isinstance(solution, AverageSolution)
        else f"gamma {float(problem.gamma):.10g}"
    )
    horizon = f", horizon {timed.horizon}" if timed else ""
    yield page.text(f"{name}: {sizes}, {criterion}{horizon}", "bold")
    yield _summary(page, solution)
    yield ""
    yield _states(page, problem, solution, policy, "first action" if timed else "action")
    if problem.n_states > _MOST_ROWS:
        yield f"... and {problem.n_states - _FIRST_ROWS:,} more states; --json lists them all."
    if grid := getattr(problem, "grid", None):
        yield ""
        yield from draw(page, problem, grid, solution, policy)


def _summary(page: Page, solution: Solution) -> Table:
    if isinstance(solution, AverageSolution):
        rows = {"gain": f"{float(solution.gain):.8g} per step"}
    else:
        rows = {"value": f"{float(solution.value):.8g} at the start"}
    bound = float(solution.error_bound)
    unbounded = f"none known (residual {float(solution.residual):.2g})"
    rows["error bound"] = f"{bound:.2g}" if math.isfinite(bound) else unbounded
    return page.summary(rows | {"iterations": f"{int(solution.iterations):,}"}, solution.converged)


def _states(
    page: Page, problem: FiniteProblem, solution: Solution, policy: np.ndarray, action_heading: str
) -> Table:
    shown = problem.n_states if problem.n_states <= _MOST_ROWS else _FIRST_ROWS
    numbers = {"value": solution.U}
    if isinstance(solution, AverageSolution):
        numbers = {"gain": solution.gains, "relative value": solution.U}
    # Each value is accurate on its own scale, but relative values are differences.
    keep = 0 if isinstance(solution, AverageSolution) else 3
    columns = [
        aligned(np.asarray(values)[:shown], digits=6, keep=keep) for values in numbers.values()
    ]

    table = page.table("state", *numbers, action_heading, numeric=range(1, len(numbers) + 1))
    # Asking the problem about each state would compile its lookup.
    flags = np.asarray(problem.terminal) if is_stored(problem) else None  # pyright: ignore[reportAttributeAccessIssue]
    is_terminal: Any = problem.is_terminal if flags is None else flags.item
    for state, cells in enumerate(zip(*columns, strict=True)):
        action = page.text(problem.actions[policy[state]])
        if is_terminal(np.int32(state)):
            action = page.text("(terminal)", "dim")
        table.add_row(page.text(problem.states[state]), *cells, action)
    return table
