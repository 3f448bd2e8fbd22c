"""Solutions of finite and of linear-quadratic problems, for a person or as JSON."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from rich.console import RenderableType
from rich.table import Table

from .._front import solve
from ..core import FiniteProblem, TimedPolicy
from ..mdps import AverageSolution, Solution
from ..models import LinearGaussianPOMDP
from ..models._mdp import is_stored
from ._arguments import Solve
from ._drawing import draw
from ._output import Page, aligned, counted, to_json

# A model of more states than the first number shows as many as the second.
_MOST_ROWS, _FIRST_ROWS = 50, 20
# JAX does not cache a program that reports its progress, so a small solve goes without a bar.
_USUAL_SWEEPS, _QUICK_BACKUPS = 1000, 10**7


def solve_finite(command: Solve, problem: FiniteProblem) -> tuple[Any, str]:
    """The optimal values and policy."""
    command.allow("horizon", "average", "tol", "max_seconds")
    sweeps = command.horizon or problem.horizon or _USUAL_SWEEPS
    long = problem.n_states * problem.n_actions * sweeps > _QUICK_BACKUPS
    solution = solve(
        problem,
        horizon=command.horizon,
        average=command.average,
        tol=command.tol,
        max_seconds=command.max_seconds,
        progress=long and sys.stderr.isatty(),
    )
    if command.json:
        labels = {"states": problem.states, "actions": problem.actions}
        return solution, to_json(vars(solution) | labels)
    page = Page()
    return solution, page.render(*_describe(page, command.model, problem, solution))


def _describe(
    page: Page, name: str, problem: FiniteProblem, solution: Solution
) -> Iterator[RenderableType]:
    """A summary, a table of states, and a drawing if the problem has a grid."""
    timed = solution.policy if isinstance(solution.policy, TimedPolicy) else None
    policy = np.asarray(timed.table[0] if timed else solution.policy)
    sizes = f"{counted(problem.n_states, 'state')}, {counted(problem.n_actions, 'action')}"
    average = isinstance(solution, AverageSolution)
    criterion = "average reward" if average else f"gamma {float(problem.gamma):.10g}"
    horizon = f", horizon {timed.horizon}" if timed else ""
    yield page.text(f"{name}: {sizes}, {criterion}{horizon}", "bold")
    yield _summary(page, solution, "unit of time" if problem._has_durations else "step")
    yield ""
    yield _states(page, problem, solution, policy, "first action" if timed else "action")
    if problem.n_states > _MOST_ROWS:
        yield f"... and {problem.n_states - _FIRST_ROWS:,} more states; --json lists them all."
    if grid := getattr(problem, "grid", None):
        yield ""
        yield from draw(page, problem, grid, solution, policy)


def _summary(page: Page, solution: Solution, unit: str) -> Table:
    if isinstance(solution, AverageSolution):
        rows = {"gain": f"{float(solution.gain):.8g} per {unit}"}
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
    # Each value is accurate on its own scale, but relative values are differences.
    numbers, keep = {"value": solution.U}, 3
    if isinstance(solution, AverageSolution):
        numbers, keep = {"gain": solution.gains, "relative value": solution.U}, 0
    columns = [aligned(np.asarray(each)[:shown], digits=6, keep=keep) for each in numbers.values()]
    # Asking the problem about each state would compile its lookup.
    tabular = is_stored(problem) or not isinstance(problem, FiniteProblem)
    flags = np.asarray(problem.terminal) if tabular else None  # pyright: ignore[reportAttributeAccessIssue]
    is_terminal: Any = problem.is_terminal if flags is None else flags.item
    ended = page.text("(terminal)", "dim")
    actions = [
        ended if is_terminal(np.int32(s)) else problem.actions[policy[s]] for s in range(shown)
    ]
    rows = zip(problem.states, *columns, actions, strict=False)
    return page.table(["state", *numbers, action_heading], rows, range(1, len(numbers) + 1))


def solve_quadratic(command: Solve, model: Any) -> tuple[Any, str]:
    """The value, the gain and the quadratic part of the value."""
    from ..mdps._quadratic import as_linear_quadratic  # It would slow the start of other solves.

    hidden = isinstance(model, LinearGaussianPOMDP)
    if not hidden and as_linear_quadratic(model) is None:
        raise ValueError(
            f"{command.model} has no exact solution, since its states cannot be listed. "
            "From Python, use admjax.planning or admjax.policy_search."
        )
    command.allow("horizon", "average")
    solution = solve(model, horizon=command.horizon, average=command.average)
    if command.json:
        gains = (solution.policy.agent if hidden else solution.policy).L
        return solution, to_json(vars(solution) | {"policy": gains})
    page, when = Page(), "per step" if command.average else "at the start"
    value, bound = float(solution.value), float(solution.error_bound)
    return solution, page.render(
        page.text(f"{command.model}: linear-quadratic{', s by Kalman filter' * hidden}", "bold"),
        page.summary({"value": f"{value:.8g} {when}", "error bound": f"{bound:.2g}"}),
        "\nThe first action is L s, where L is",
        _matrix(np.asarray(solution.L)),
        f"\nA state is worth s.V s + offset, where offset is {float(solution.offset):.8g} and V is",
        _matrix(np.asarray(solution.V)),
    )


def _matrix(entries: Float[np.ndarray, "m n"]) -> Table:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for _ in entries.T:
        table.add_column(justify="right")
    for row in np.reshape(aligned(entries.ravel(), digits=6), entries.shape).tolist():
        table.add_row(*row)
    return table
