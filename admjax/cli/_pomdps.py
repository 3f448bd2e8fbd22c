"""A POMDP's solution, for a person or as JSON."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import RenderableType

from ..models import DiscretePOMDP
from ..pomdps import ConditionalPlan, Solution
from ..pomdps._search import DEFAULT_SECONDS, solve_anytime
from ._arguments import Solve
from ._interrupt import listening
from ._output import Page, aligned, counted, to_json

# The vectors are listed if they fit in a table of this size.
_MOST_VECTORS, _MOST_STATES = 20, 8


def solve(command: Solve, pomdp: DiscretePOMDP) -> tuple[Any, str]:
    """Both bounds and the policy. Ctrl-C gives the answer so far."""
    command.allow("horizon", "tol", "max_seconds")
    unlimited = command.tol is None and command.max_seconds is None
    with listening() as stop:
        solution = solve_anytime(
            pomdp,
            stop,
            horizon=command.horizon,
            tol=command.tol,
            max_seconds=DEFAULT_SECONDS if unlimited else command.max_seconds,
            progress=sys.stderr.isatty(),
        )
    if command.json:
        return solution, to_json(_fields(pomdp, solution))
    page = Page()
    return solution, page.render(*_describe(page, command.model, pomdp, solution))


def _fields(pomdp: DiscretePOMDP, solution: Solution) -> dict[str, Any]:
    """As for an MDP, `actions` holds the labels. The vectors' own actions are in `policy`."""
    policy: Any = solution.policy
    if not isinstance(policy, ConditionalPlan):
        policy = {"alphas": solution.alphas, "actions": solution.actions}
    labels = {name: getattr(pomdp, name) for name in ("states", "actions", "observations")}
    return vars(solution) | {"policy": policy, "alphas": None} | labels


def _describe(
    page: Page, name: str, pomdp: DiscretePOMDP, solution: Solution
) -> Iterator[RenderableType]:
    plan = solution.policy if isinstance(solution.policy, ConditionalPlan) else None
    sizes = pomdp.n_states, pomdp.n_actions, pomdp.n_observations
    counts = ", ".join(map(counted, sizes, ("state", "action", "observation")))
    horizon = f", horizon {plan.depth}" if plan else ""
    yield page.text(f"{name}: {counts}, gamma {float(pomdp.gamma):.10g}{horizon}", "bold")

    alphas, actions = np.asarray(solution.alphas), np.asarray(solution.actions)
    first = plan.actions[0] if plan else actions[np.argmax(alphas @ np.asarray(pomdp.start))]
    lower, gap = float(solution.value), float(solution.error_bound)
    # Digits below the rounding of the largest entry would show a zero as -1e-13.
    places = 11 - math.floor(math.log10(abs(alphas).max() or 1))
    assert solution.history is not None
    seconds = np.asarray(solution.history.seconds)[-1]
    size = counted(plan.n_nodes, "plan node") if plan else counted(len(alphas), "alpha vector")
    rows = {
        "value": f"{round(lower, places):z.8g} at the start",
        "upper bound": f"{round(lower + gap, places):z.8g}",
        "error bound": f"{gap:.2g}",
        "first action": pomdp.actions[int(first)],
        "policy": size,
        "iterations": f"{int(solution.iterations):,} in {seconds:.2g} s",
    }
    yield page.summary(rows, solution.converged)
    if not plan and len(alphas) <= _MOST_VECTORS and pomdp.n_states <= _MOST_STATES:
        cells = np.reshape(aligned(alphas.ravel(), digits=6), alphas.shape)
        order = np.lexsort((alphas[:, 0], actions))
        vectors = ([pomdp.actions[int(actions[row])], *cells[row]] for row in order)
        yield ""
        yield page.table(["action", *pomdp.states], vectors, range(1, pomdp.n_states + 1))
