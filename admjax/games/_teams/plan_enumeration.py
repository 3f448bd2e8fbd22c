"""A team's best joint plan, by valuing every one."""

import numpy as np

from ..._numerics.ties import first_best
from ...models import DecPOMDP
from .._plans import plan_sets as sets
from .._plans.dynamic_programming import grow_plans
from .._plans.host_game import HostGame, plan_horizon
from .solution import TeamSolution, plan_solution


def plan_enumeration(
    team: DecPOMDP, *, horizon: int | None = None, prune: bool = False
) -> TeamSolution:
    """A team's best joint plan, from the table of `plan_game` (book, section 27.3).

    `solve` is far faster. Ties go to the lowest plans, and `iterations` counts the joint plans.

    Example:
        >>> import admjax as adm
        >>> best = adm.games.plan_enumeration(adm.problems.lost_hiker(), horizon=2)
        >>> round(float(best.value), 2), int(best.iterations)
        (7.36, 729)
    """
    horizon, tables = plan_horizon(team, horizon), HostGame(team, DecPOMDP)
    plans, (payoffs,), _ = grow_plans(tables, horizon, prune)
    best = np.unravel_index(first_best(payoffs.ravel(), tables.tie(payoffs.max())), payoffs.shape)
    plans = [sets.selected(own, [int(index)]) for own, index in zip(plans, best, strict=True)]
    gap = payoffs.max() - payoffs[best] + tables.rounding(horizon, payoffs[best])
    return plan_solution(team, plans, payoffs[best], gap, payoffs.size)
