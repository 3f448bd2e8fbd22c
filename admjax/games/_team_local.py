"""Quick searches for a good joint plan of a team, with no promise of the best."""

import math

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..core._errors import as_count
from ..models import DecPOMDP
from . import _bayesian as bayesian
from . import _plans as sets
from ._host import Tables, generator, horizon_of, require_room
from ._lookahead import ceiling
from ._plan_response import conduct_of_plans, respond
from ._plans import Layer, Plans
from ._team_solution import TeamSolution, plan_solution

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
    horizon, rng, tables = horizon_of(team, horizon), generator(key), Tables(team, DecPOMDP)
    bound = ceiling(tables, horizon)
    runs = [_climb(tables, horizon, rng) for _ in range(as_count("starts", starts))]
    plans, value, _ = max(runs, key=lambda run: run[1])
    return plan_solution(team, plans, value, bound - value, sum(run[2] for run in runs))


def memory_bounded_search(
    team: DecPOMDP, *, key: PRNGKeyArray, horizon: int | None = None, keep: int = 3
) -> TeamSolution:
    """Memory-bounded dynamic programming, or MBDP (book, section 27.5). It runs on the host.

    Plans grow from the last step to the first. Of each length, the players keep those that are
    jointly best at a few beliefs, which random joint actions reach with pooled observations.
    Memory grows in proportion to the horizon. `iterations` counts the beliefs.

    Args:
        team: The model.
        key: For the beliefs.
        horizon: The number of steps; by default the model's own.
        keep: The number of beliefs at each step, and so the most plans that a player keeps.

    Example:
        >>> import jax, admjax as adm
        >>> hiker, key = adm.problems.lost_hiker(), jax.random.key(0)
        >>> round(float(adm.games.memory_bounded_search(hiker, key=key, horizon=3).value), 3)
        6.624
    """
    horizon, rng, tables = horizon_of(team, horizon), generator(key), Tables(team, DecPOMDP)
    keep = as_count("keep", keep)
    widest = [max(count, keep * (horizon > 2)) if horizon > 1 else 1 for count in team.n_actions]
    require_room(
        len(tables.T) * bayesian.enumeration_size(team.n_observations, widest),
        f"Choosing among {max(widest):,} subplans after {max(team.n_observations):,} observations",
        "Keep fewer, or use joint_equilibrium_search.",
    )
    sets.require_joint_plans(widest, team.n_states)
    bound = ceiling(tables, horizon)
    walks = [_walk(tables, horizon - 1, rng) for _ in range(keep)]

    steps, later = [], sets.no_steps(tables)
    for time in reversed(range(horizon)):
        if steps or time == 0:
            beliefs = [walk[time] for walk in walks] if time else [tables.start]
            best = zip(*(_best_at(tables, later, belief) for belief in beliefs), strict=True)
            layers = [
                Layer(rows[:, 0], rows[:, 1:]) for rows in (np.unique(own, axis=0) for own in best)
            ]
        else:
            layers = list(map(sets.candidates, team.n_actions, team.n_observations, later.shape))
        steps.append(layers)
        later = sets.backup(tables, layers, later)
    plans = [list(own) for own in zip(*reversed(steps), strict=True)]
    value = float(later.ravel() @ tables.start)
    return plan_solution(team, plans, value, bound - value, keep * max(horizon - 2, 0) + 1)


def _best_at(
    tables: Tables, later: sets.Values, belief: Float[np.ndarray, " s"]
) -> list[list[int]]:
    """The lowest best joint plan at a belief: each player's action and then its subplans."""
    players, subplans = tables.n_players, later.shape[:-2]
    spread = np.stack([tables.forward(a, belief[None])[0] for a in range(len(tables.T))])
    future = tables.gamma * spread @ later.reshape(-1, tables.n_states).T
    table = bayesian.paired(future.reshape(-1, *tables.n_observations, *subplans), players)
    answers = bayesian.answers(table, players)
    values = bayesian.relaxed(answers, 1)
    values = values.reshape(-1, len(spread)) + (belief @ tables.R[0])[None]
    values = values.reshape(*answers.shape[2:-1], *tables.n_actions)
    # Row-major order puts each player's action before its subplans.
    order = [axis for i in range(players - 1) for axis in (players - 1 + i, i)]
    values = values.transpose(*order, -1)
    tie = tables.tie(values.max())
    best = np.unravel_index(np.argmax(values >= values.max() - tie), values.shape)
    actions, rules = best[::2], best[1::2]
    last = answers[:, :, *rules, np.ravel_multi_index(actions, tables.n_actions)]
    sizes = zip(rules, subplans, tables.n_observations, strict=False)
    chosen = [[rule // n**k % n for k in reversed(range(o))] for rule, n, o in sizes]
    chosen.append((last >= last.max(1, keepdims=True) - tie).argmax(1).tolist())
    return [[int(action), *own] for action, own in zip(actions, chosen, strict=True)]


def _climb(
    tables: Tables, horizon: int, rng: np.random.Generator
) -> tuple[list[Plans], float, int]:
    """One run of best responses: its plans, their value and the number of responses."""
    sizes = zip(tables.n_actions, tables.n_observations, strict=True)
    plans = [_random_plan(*size, horizon, rng) for size in sizes]
    conducts = list(map(conduct_of_plans, plans, [np.ones(1)] * len(plans), tables.n_actions))
    value, responses = sets.payoffs(tables, plans).item(), 0
    content: set[int] = set()
    while len(content) < len(plans):
        for player in rng.permutation(len(plans)).tolist():
            if player in content:
                continue
            plan, best = respond(tables, conducts, player)
            responses += 1
            tried, enough = [*plans[:player], plan, *plans[player + 1 :]], value + tables.tie(value)
            # Every gain is confirmed by the same sum, so rounding cannot make the climb cycle.
            if best > enough and (earned := sets.payoffs(tables, tried).item()) > enough:
                plans, value, content = tried, earned, set()
                conducts[player] = conduct_of_plans(plan, np.ones(1), tables.n_actions[player])
            content.add(player)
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


def _walk(tables: Tables, steps: int, rng: np.random.Generator) -> list[Float[np.ndarray, " s"]]:
    """The beliefs along random joint actions, when the players pool their observations."""
    beliefs = [tables.start]
    for action in rng.integers(len(tables.T), size=steps):
        mass = tables.forward(int(action), beliefs[-1][None])[0]
        seen = rng.choice(len(mass), p=mass.sum(1))
        beliefs.append(mass[seen] / mass[seen].sum())
    return beliefs
