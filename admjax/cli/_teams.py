"""Joint plans, for a person or as JSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import games
from ..models import POMG, DecPOMDP
from ..pomdps._policies import END, PolicyGraph
from ._arguments import Solve
from ._json import to_json
from ._page import Page

_MOST_NODES = 40


def solve(command: Solve, game: POMG) -> tuple[Any, str]:
    """A team's best joint plan with its bound, or an equilibrium of a game with its regret."""
    command.allow("horizon", "tol", "max_seconds")
    options: Any = {name: getattr(command, name) for name in ("horizon", "tol", "max_seconds")}
    if command.horizon is None and game.horizon is None:
        raise ValueError(f"{command.model} is solved over a number of steps. Pass --horizon.")
    if isinstance(game, DecPOMDP):
        solution = games.multiagent_a_star(game, **options)
        quality = {"error bound": f"{float(solution.error_bound):.2g}"}
    else:
        solution = games.plan_equilibrium(game, **options)
        quality = {"regret": f"{float(solution.regret):.2g}"}
    if command.json:
        names = ("players", "states", "actions", "observations")
        return solution, to_json(vars(solution) | {name: getattr(game, name) for name in names})

    page, values = Page(), ", ".join(f"{value:z.8g}" for value in np.ravel(solution.value))
    summary = page.summary({"value": f"{values} at the start"} | quality, solution.converged)
    criterion = f"gamma {float(game.gamma):.10g}, horizon {command.horizon or game.horizon}"
    blocks = [page.text(f"{command.model}: {game._sizes()}, {criterion}", "bold"), summary]
    for player, policy in enumerate(solution.policy):
        blocks += _policy(page, game, player, policy)
    return solution, page.render(*blocks)


def _policy(page: Page, game: POMG, player: int, policy: Any) -> Iterator[Any]:
    """A row for each action of each node, with the next node after each observation."""
    assert isinstance(policy, PolicyGraph)
    seen = [f"on {observation}" for observation in game.observations[player]]
    table = page.table("node", "action", *seen, numeric=[0, *range(2, len(seen) + 2)])
    actions, successors = np.asarray(policy.actions), np.asarray(policy.successors)
    labels = game.actions[player]
    for node in range(min(len(actions), _MOST_NODES)):
        if actions.ndim == 1:
            links = ("" if link == END else str(link) for link in successors[node])
            table.add_row(str(node), page.text(labels[actions[node]]), *links)
            continue
        for action in np.flatnonzero(actions[node]):
            links = (
                ", ".join(_with_chance(link, row[link]) for link in np.flatnonzero(row) if link)
                for row in successors[node, action]
            )
            taken = _with_chance(labels[int(action)], actions[node, action])
            table.add_row(str(node), page.text(taken), *links)
    yield from ("", page.text(f"player {game.players[player]}", "bold"), table)
    if len(actions) > _MOST_NODES:
        yield f"... and {len(actions) - _MOST_NODES:,} more nodes; --json lists them all."


def _with_chance(choice: object, chance: float) -> str:
    return f"{choice}" if f"{chance:.4g}" == "1" else f"{choice} ({chance:.4g})"
