"""Running a loop of `rollout` or `learn` compiled, over cores or devices."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..._numerics.xla.mesh import on_mesh
from .._devices.cores import for_members
from .._errors.raising import raise_if
from .._interfaces.agent import Agent
from .._interfaces.players import players_of
from .._interfaces.policies import TimedPolicy
from .._interfaces.problem import Problem
from .mishaps import Mishap, mishap_describer, worst_mishap

_Result = TypeVar("_Result")

# A thread of its own pays once it has this many episodes or runs.
_LEAST_SHARE = 256


def check_timed_policy(agent: Agent, *caps: int | None) -> None:
    """Refuse a `TimedPolicy` that an episode could outlast."""
    longest = min(cap for cap in (*caps, 2**31) if cap is not None)
    for player in players_of(agent):
        if isinstance(player, TimedPolicy) and longest > player.horizon:
            raise ValueError(
                f"The TimedPolicy covers {player.horizon} steps, but an episode may last longer. "
                f"Limit episodes to {player.horizon} steps."
            )


def simulate(
    loop: Callable[..., tuple[_Result, Mishap]],
    count: int,
    problem: Problem,
    agent: Agent,
    key: PRNGKeyArray,
    *rest: Any,
    progress: bool,
    least_share: int = _LEAST_SHARE,
    mesh: Mesh | None = None,
) -> _Result:
    """Run `loop(members, problem, agent, key, *rest, progress)` compiled, and raise its mishaps."""
    shares = 1 if progress else count // least_share
    names = tuple(type(player).__name__ for player in players_of(agent))
    describe = functools.partial(mishap_describer(problem), agents=names)

    def checked(mesh: Mesh | None, assumed: Any, *arguments: Any) -> _Result:
        result, mishaps = for_members(
            loop, count, *arguments, bool(progress), shares=shares, mesh=mesh
        )
        failed, mishap = worst_mishap(mishaps)
        raise_if(failed, describe, mishap, assumed, mesh=mesh)
        return result

    return on_mesh(checked, mesh, agent._reward_range(), problem, agent, key, *rest)
