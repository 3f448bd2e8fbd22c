"""What the searches for a joint controller share."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import stop_gradients, to_device
from ..._numerics.xla.callbacks import ask_host
from ...core._errors import as_count
from ...core._interfaces import require_problem
from ...models import DecPOMDP
from ...pomdps import Controller
from ...pomdps._controllers import GraphChain
from ...pomdps._policies import PolicyGraph
from .._plans.evaluation import evaluate_controllers, require_discount
from .._plans.host_game import HostGame
from .shared_information import upper_bound
from .solution import TeamSolution

# The numbers of nodes, actions and observations of each controller that is searched.
Sizes = tuple[tuple[int, int, int], ...]


def controller_sizes(
    team: DecPOMDP, nodes: Any, identical: bool, horizon: int | None
) -> tuple[Sizes, int | None]:
    require_problem(team, DecPOMDP)
    horizon = team.horizon if horizon is None else as_count("horizon", horizon)
    require_discount(stop_gradients(team), horizon)
    counts = [as_count("nodes", x) for x in (nodes if np.ndim(nodes) else [nodes] * team.n_players)]
    if len(counts) != team.n_players:
        raise ValueError(f"nodes must be one number, or one for each of {team.n_players} players.")
    sizes = tuple(zip(counts, team.n_actions, team.n_observations, strict=True))
    if identical and len(set(sizes)) > 1:
        raise ValueError(
            f"Identical controllers need equal numbers of nodes, actions and observations: {sizes}."
        )
    return sizes[:1] if identical else sizes, horizon


def controller_solution(
    team: DecPOMDP, best: list[tuple], horizon: int | None, count: int
) -> TeamSolution:
    policy = tuple(Controller(*own) for own in best) * (team.n_players // len(best))
    found = evaluate_controllers(team, policy, horizon=horizon)

    def shortfall(team: DecPOMDP, value: np.ndarray, error: np.ndarray) -> float:
        if not np.isfinite(error):  # The model is not valid.
            return np.inf
        return upper_bound(HostGame(team, DecPOMDP), horizon) - float(value) + float(error)

    unknown = np.array(np.inf, found.value.dtype)
    gap = ask_host(shortfall, unknown, team, found.value, found.error_bound, optional=True)
    return TeamSolution(policy, found.value, gap, to_device(count, np.int32), found.converged)


def team_value(team: DecPOMDP, tables: list[tuple], horizon: int | None) -> Float[Array, ""]:
    """The value of each player's actions and successors, or of one pair that all use."""
    graphs = [PolicyGraph(*own) for own in tables] * (team.n_players // len(tables))
    return GraphChain(team, graphs).start_value(horizon)[0]
