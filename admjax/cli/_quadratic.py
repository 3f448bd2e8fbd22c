"""`admjax solve` for a linear-quadratic problem."""

from typing import Any

import numpy as np
from jaxtyping import Float
from rich.table import Table

from .. import _front
from ..mdps._quadratic import as_linear_quadratic
from ..models import LinearGaussianPOMDP
from ._arguments import Solve
from ._json import to_json
from ._page import Page, aligned


def solve(command: Solve, model: Any) -> tuple[Any, str]:
    """The value, the gain and the quadratic part of the value."""
    hidden = isinstance(model, LinearGaussianPOMDP)
    if not hidden and as_linear_quadratic(model) is None:
        raise ValueError(
            f"{command.model} has no exact solution, since its states cannot be listed. "
            "From Python, use admjax.planning or admjax.policy_search."
        )
    command.allow("horizon", "average")
    solution = _front.solve(model, horizon=command.horizon, average=command.average)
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
