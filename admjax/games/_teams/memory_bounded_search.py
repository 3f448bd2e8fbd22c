"""Memory-bounded dynamic programming: a good joint plan for a long horizon."""

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..._numerics.ties import first_best
from ...core._errors import as_count
from ...models import DecPOMDP
from .._common.arguments import generator
from .._plans import plan_sets as sets
from .._plans.host_game import HostGame, plan_horizon, require_size
from .._plans.plan_sets import Layer
from . import bayesian_game as bayesian
from .shared_information import upper_bound
from .solution import TeamSolution, plan_solution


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
    horizon, rng, tables = plan_horizon(team, horizon), generator(key), HostGame(team, DecPOMDP)
    keep = as_count("keep", keep)
    widest = [max(count, keep * (horizon > 2)) if horizon > 1 else 1 for count in team.n_actions]
    require_size(
        len(tables.T) * bayesian.enumeration_size(team.n_observations, widest),
        f"Choosing among {max(widest):,} subplans after {max(team.n_observations):,} observations",
        "Keep fewer, or use joint_equilibrium_search.",
    )
    sets.require_joint_plans(widest, team.n_states)
    bound = upper_bound(tables, horizon)
    walks = [_walk(tables, horizon - 1, rng) for _ in range(keep)]

    steps, later = [], sets.no_steps(tables)
    for time in reversed(range(horizon)):
        if steps or time == 0:
            beliefs = [walk[time] for walk in walks] if time else [tables.start]
            best = zip(*(_best_at(tables, later, belief) for belief in beliefs), strict=True)
            kept = (np.unique(own, axis=0) for own in best)
            layers = [Layer(rows[:, 0], rows[:, 1:]) for rows in kept]
        else:
            layers = list(map(sets.candidates, team.n_actions, team.n_observations, later.shape))
        steps.append(layers)
        later = sets.backup(tables, layers, later)
    plans = [list(own) for own in zip(*reversed(steps), strict=True)]
    value = float(later.ravel() @ tables.start)
    return plan_solution(team, plans, value, bound - value, keep * max(horizon - 2, 0) + 1)


def _best_at(
    tables: HostGame, later: sets.Values, belief: Float[np.ndarray, " s"]
) -> list[list[int]]:
    """The lowest best joint plan at a belief: each player's action and then its subplans."""
    players, subplans = tables.n_players, later.shape[:-2]
    spread = np.stack([tables.forward(a, belief[None])[0] for a in range(len(tables.T))])
    future = tables.gamma * spread @ later.reshape(-1, tables.n_states).T
    table = bayesian.interleaved(future.reshape(-1, *tables.n_observations, *subplans), players)
    answers = bayesian.response_payoffs(table, players)
    values = bayesian.relaxed_value(answers, 1)
    values = values.reshape(-1, len(spread)) + (belief @ tables.R[0])[None]
    values = values.reshape(*answers.shape[2:-1], *tables.n_actions)
    # Row-major order puts each player's action before its subplans.
    order = [axis for i in range(players - 1) for axis in (players - 1 + i, i)]
    values = values.transpose(*order, -1)
    tie = tables.tie(values.max())
    best = np.unravel_index(first_best(values.ravel(), tie), values.shape)
    actions, rules = best[::2], best[1::2]
    last = answers[:, :, *rules, np.ravel_multi_index(actions, tables.n_actions)]
    sizes = zip(rules, subplans, tables.n_observations, strict=False)
    chosen = [[rule // n**k % n for k in reversed(range(o))] for rule, n, o in sizes]
    chosen.append(first_best(last, tie).tolist())
    return [[int(action), *own] for action, own in zip(actions, chosen, strict=True)]


def _walk(tables: HostGame, steps: int, rng: np.random.Generator) -> list[Float[np.ndarray, " s"]]:
    """The beliefs along random joint actions, when the players pool their observations."""
    beliefs = [tables.start]
    for action in rng.integers(len(tables.T), size=steps):
        mass = tables.forward(int(action), beliefs[-1][None])[0]
        seen = rng.choice(len(mass), p=mass.sum(1))
        beliefs.append(mass[seen] / mass[seen].sum())
    return beliefs
