"""Equilibria of games and joint plans of teams, for a person or as JSON."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import games
from ..core import TimedPolicy
from ..models import POMG, DecPOMDP, MarkovGame, SimpleGame
from ..pomdps._policies import END, PolicyGraph
from ._arguments import Solve
from ._output import Page, to_json

_MOST_STATES = _MOST_NODES = 40


def solve_game(command: Solve, game: SimpleGame | MarkovGame) -> tuple[Any, str]:
    """One Nash equilibrium, with each player's value and the regret."""
    command.allow("tol", *["horizon"] * isinstance(game, MarkovGame))
    solution = games.nash_equilibrium(game, horizon=command.horizon, tol=command.tol)
    states = game.states if isinstance(game, MarkovGame) else None
    if command.json:
        labels = {"players": game.players, "actions": game.actions, "states": states}
        return solution, to_json(vars(solution) | labels)

    page = Page()
    summary = page.summary({"regret": f"{solution.regret:.3g}"})
    timed = isinstance(solution.policy[0], TimedPolicy)
    first = [np.asarray(own.table[0] if timed else own) for own in solution.policy]
    columns = {"player": game.players, "value": _values(game, solution.value)}
    if states is None:
        columns["policy"] = list(map(_mixture, first, game.actions))
    by_player = page.table(columns, zip(*columns.values(), strict=True))
    blocks = [page.text(f"{command.model}: a Nash equilibrium", "bold"), summary, "", by_player]
    if states is not None:
        headings = (f"policy of {player}{' at step 0' * timed}" for player in game.players)
        shown = zip(states[:_MOST_STATES], *first, strict=False)
        rows = ([state, *map(_mixture, policies, game.actions)] for state, *policies in shown)
        blocks += ["", page.table(["state", *headings], rows)]
        if (more := len(states) - _MOST_STATES) > 0:
            blocks.append(f"... and {more} more states; --json gives them all.")
    return solution, page.render(*blocks)


def _values(game: SimpleGame | MarkovGame, values: Any) -> list[str]:
    """What is left when rewards cancel is rounding, and would show a fair game as 3e-33."""
    rewards = abs(np.asarray(game.R))
    noise = np.finfo(rewards.dtype).eps * rewards[rewards > 0].min(initial=1)
    return [f"{value * (abs(value) > noise):z.8g}" for value in np.asarray(values).tolist()]


def _mixture(probabilities: np.ndarray, actions: Sequence[Hashable]) -> str:
    used = [(action, p) for action, p in zip(actions, probabilities, strict=True) if p > 0]
    return str(used[0][0]) if len(used) == 1 else ", ".join(f"{a}: {p:.6g}" for a, p in used)


def solve_plans(command: Solve, game: POMG) -> tuple[Any, str]:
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
    for player, policy, actions, observations in zip(
        game.players, solution.policy, game.actions, game.observations, strict=True
    ):
        assert isinstance(policy, PolicyGraph)
        headings = ["node", "action", *(f"on {observation}" for observation in observations)]
        table = page.table(headings, _node_rows(policy, actions), [0, *range(2, len(headings))])
        blocks += ["", page.text(f"player {player}", "bold"), table]
        if (more := len(policy.actions) - _MOST_NODES) > 0:
            blocks.append(f"... and {more:,} more nodes; --json lists them all.")
    return solution, page.render(*blocks)


def _node_rows(policy: PolicyGraph, labels: Sequence[Hashable]) -> Iterator[list[Any]]:
    """A row for each action of each node, with the next node after each observation."""
    actions, successors = np.asarray(policy.actions), np.asarray(policy.successors)
    for node in range(min(len(actions), _MOST_NODES)):
        if actions.ndim == 1:
            links = ("" if link == END else link for link in successors[node])
            yield [node, labels[actions[node]], *links]
            continue
        for action in np.flatnonzero(actions[node]):
            links = (
                ", ".join(_with_chance(link, row[link]) for link in np.flatnonzero(row) if link)
                for row in successors[node, action]
            )
            yield [node, _with_chance(labels[int(action)], actions[node, action]), *links]


def _with_chance(choice: object, chance: float) -> str:
    return f"{choice}" if f"{chance:.4g}" == "1" else f"{choice} ({chance:.4g})"
