"""Equilibria of simple and Markov games, for a person or as JSON."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .. import games
from ..core import TimedPolicy
from ..models import MarkovGame, SimpleGame
from ._arguments import Solve
from ._json import to_json
from ._page import Page

_MOST_STATES = 40


def solve(command: Solve, game: SimpleGame | MarkovGame) -> tuple[Any, str]:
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
    by_player = page.table("player", "value", *["policy"] * (states is None))
    for player, value, own, actions in zip(
        game.players, solution.value, first, game.actions, strict=True
    ):
        mixture = [_mixture(own, actions)] if states is None else []
        by_player.add_row(*map(page.text, (player, f"{float(value):z.8g}", *mixture)))
    blocks = [page.text(f"{command.model}: a Nash equilibrium", "bold"), summary, "", by_player]
    if states is not None:
        when = " at step 0" * timed
        by_state = page.table("state", *(f"policy of {player}{when}" for player in game.players))
        for state, *rows in zip(states[:_MOST_STATES], *first, strict=False):
            by_state.add_row(*map(page.text, (state, *map(_mixture, rows, game.actions))))
        blocks += ["", by_state]
        if (more := len(states) - _MOST_STATES) > 0:
            blocks.append(f"... and {more} more states; --json gives them all.")
    return solution, page.render(*blocks)


def _mixture(probabilities: np.ndarray, actions: Sequence[Hashable]) -> str:
    used = [(action, p) for action, p in zip(actions, probabilities, strict=True) if p > 0]
    return str(used[0][0]) if len(used) == 1 else ", ".join(f"{a}: {p:.6g}" for a, p in used)
