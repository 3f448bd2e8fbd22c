"""What each command does. Each imports only what it needs, so that it starts sooner."""

import inspect
from collections.abc import Callable
from typing import Any, assert_never

from rich.table import Table

from .. import models
from ..core import FiniteProblem
from ..experiments._models import build
from ..problems._catalogue import NAMES, constructor_of
from ._arguments import Check, Infer, List, Run, Solve
from ._output import Page, to_json
from ._terminal import in_flags


def run(command: List | Check | Solve | Infer | Run) -> tuple[int, str]:
    """The exit status and the output. Nothing is printed before the command has succeeded."""
    match command:
        case List():
            return 0, _list()
        case Check():
            return _check(command)
        case Solve():
            return 0, _solve(command)
        case Infer():
            from ._networks import infer

            return 0, infer(command, build(command.model, command.settings()))
        case Run():
            from ._run import experiment

            return 0, experiment(command)
        case _:
            assert_never(command)


def _list() -> str:
    page, table = Page(), Table.grid(padding=(0, 2))
    table.add_column(style="bold", overflow="fold", no_wrap=True)
    table.add_column(overflow="fold")
    for name in NAMES:
        summary = (inspect.getdoc(constructor_of(name)) or "").partition("\n")[0]
        table.add_row(name, page.text(summary.replace("`", "")))
    return page.render(table)


def _check(command: Check) -> tuple[int, str]:
    report = models.check(build(command.model, command.settings()))
    status = 0 if report.ok else 1
    if command.json:
        fields = {"ok": report.ok, "errors": report.errors, "warnings": report.warnings}
        return status, to_json(fields)
    page = Page()
    return status, page.render(*(page.text(in_flags(line)) for line in str(report).splitlines()))


def _solve(command: Solve) -> str:
    model = build(command.model, command.settings())
    if command.out is None and command.plot is None:
        return _solver(command, model)(command, model)[1]
    from . import _files

    _files.check(command, model)
    solution, text = _solver(command, model)(command, model)
    _files.write(command, model, solution)
    return text


def _solver(command: Solve, model: Any) -> Callable[[Solve, Any], tuple[Any, str]]:
    """The function that gives this model's solution, and what is printed of it."""
    match model:
        case FiniteProblem() | models.TimeVaryingMDP() | models.SemiMarkovMDP():
            from ._mdps import solve_finite as solver
        case models.DecisionNetwork():
            from ._networks import decide as solver
        case models.BayesNet() | models.Gaussian():
            raise ValueError(f"{command.model} has no decision to make. Use admjax infer.")
        case models.DiscretePOMDP():
            from ._pomdps import solve as solver
        case models.SimpleGame() | models.MarkovGame():
            from ._games import solve_game as solver
        case models.POMG():
            from ._games import solve_plans as solver
        case _:
            from ._mdps import solve_quadratic as solver
    return solver
