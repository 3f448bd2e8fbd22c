"""Joint equilibrium search: a joint plan that no player of a team can improve alone."""

import math

import numpy as np
from jaxtyping import PRNGKeyArray

from ...core._errors import as_count
from ...models import DecPOMDP
from .._common.arguments import generator
from .._plans import plan_sets as sets
from .._plans.host_game import HostGame, plan_horizon
from .._plans.plan_response import best_plan, unroll_plans
from .._plans.plan_sets import Layer, Plans
from .shared_information import upper_bound
from .solution import TeamSolution, plan_solution

# A random plan is a tree until a step has this many nodes, and shares subplans from there on.
_WIDEST_RANDOM = 32


def joint_equilibrium_search(
    team: DecPOMDP, *, key: PRNGKeyArray, horizon: int | None = None, starts: int = 1
) -> TeamSolution:
    """Iterated best response over plans, or JESP (book, section 27.4). It runs on the host.

    From random plans, the players take turns in random order, and each switches to its best plan
    if that is a strict gain. It ends at a joint plan that no player can improve alone.
    `iterations` counts the best responses.

    Args:
        team: The model.
        key: For the first plans and the order of the players.
        horizon: The number of steps; by default the model's own.
        starts: How many runs to make. The best is returned.

    Example:
        >>> import jax, admjax as adm
        >>> hiker, key = adm.problems.lost_hiker(), jax.random.key(0)
        >>> found = adm.games.joint_equilibrium_search(hiker, key=key, horizon=2, starts=30)
        >>> round(float(found.value), 2)
        7.36
    """
    horizon, rng, tables = plan_horizon(team, horizon), generator(key), HostGame(team, DecPOMDP)
    bound = upper_bound(tables, horizon)
    runs = [_climb(tables, horizon, rng) for _ in range(as_count("starts", starts))]
    plans, value, _ = max(runs, key=lambda run: run[1])
    return plan_solution(team, plans, value, bound - value, sum(run[2] for run in runs))


def _climb(
    tables: HostGame, horizon: int, rng: np.random.Generator
) -> tuple[list[Plans], float, int]:
    """One run of best responses: its plans, their value and the number of responses."""
    sizes = zip(tables.n_actions, tables.n_observations, strict=True)
    plans = [_random_plan(*size, horizon, rng) for size in sizes]
    policies = list(map(unroll_plans, plans, [np.ones(1)] * len(plans), tables.n_actions))
    value, responses = sets.payoffs(tables, plans).item(), 0
    stable: set[int] = set()
    while len(stable) < len(plans):
        for player in rng.permutation(len(plans)).tolist():
            if player in stable:
                continue
            plan, best = best_plan(tables, policies, player)
            responses += 1
            tried, enough = [*plans[:player], plan, *plans[player + 1 :]], value + tables.tie(value)
            # Every gain is confirmed by the same sum, so rounding cannot make the climb cycle.
            if best > enough and (earned := sets.payoffs(tables, tried).item()) > enough:
                plans, value, stable = tried, earned, set()
                policies[player] = unroll_plans(plan, np.ones(1), tables.n_actions[player])
            stable.add(player)
    return plans, value, responses


def _random_plan(
    n_actions: int, n_observations: int, horizon: int, rng: np.random.Generator
) -> Plans:
    layers, width = [], 1
    for time in range(horizon):
        shape = width, n_observations
        width = min(math.prod(shape), _WIDEST_RANDOM) if time + 1 < horizon else 1
        successors = rng.permutation(math.prod(shape)).reshape(shape) % width
        layers.append(Layer(rng.integers(n_actions, size=shape[0]), successors))
    return layers
