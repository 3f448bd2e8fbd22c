"""What the solvers for teams return."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import is_traced, to_device
from ...core import Agent
from ...core._pytrees import summary
from ...models import DecPOMDP
from .._plans.evaluation import evaluate_controllers
from .._plans.plan_sets import Plans, as_plan


class TeamSolution(eqx.Module):
    """A joint policy of a team, and how far it can be from the best.

    Attributes:
        policy: A plan or a controller for each player, as `rollout` and `evaluate` take them.
        value: What it earns from the start distribution.
        error_bound: No joint policy earns more than `value + error_bound`, rounding included.
        iterations: The work done, in the method's own unit.
        converged: Whether the method reached its goal. A local method does so far from the
            optimum too, so read `error_bound`.
    """

    policy: tuple[Agent, ...]
    value: Float[Array, ""]
    error_bound: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def plan_solution(
    team: DecPOMDP,
    plans: Sequence[Plans],
    value: float,
    gap: float,
    iterations: int,
    converged: bool = True,
) -> TeamSolution:
    """The first plan of each player. Under `grad`, its value is found again on the device."""
    policy, dtype = tuple(map(as_plan, plans)), team.gamma.dtype
    if is_traced(team):
        earned = evaluate_controllers(team, policy, horizon=len(plans[0])).value
    else:
        earned = to_device(value, dtype)
    bound = to_device(np.nextafter(dtype.type(gap), np.inf), dtype)
    return TeamSolution(
        policy, earned, bound, to_device(iterations, np.int32), to_device(converged, bool)
    )
