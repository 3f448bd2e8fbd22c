"""Running a loop of `rollout` or `learn` compiled, over cores or devices."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..._numerics.xla.mesh import on_mesh
from .._devices.cores import for_members
from .._interfaces.agent import Agent
from .._interfaces.players import players_of
from .._interfaces.policies import TimedPolicy
from .._interfaces.problem import Problem
from .._iteration.status import Status
from .failures import failure_describer, first_failure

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
    loop: Callable[..., tuple[_Result, Status]],
    count: int,
    problem: Problem,
    agent: Agent,
    key: PRNGKeyArray,
    *rest: Any,
    progress: bool,
    least_share: int = _LEAST_SHARE,
    mesh: Mesh | None = None,
) -> _Result:
    """Run `loop(members, problem, agent, key, *rest, progress)` compiled, and raise any failure."""
    shares = 1 if progress else count // least_share
    names = tuple(type(player).__name__ for player in players_of(agent))
    describe = functools.partial(failure_describer(problem), agents=names)

    def checked(mesh: Mesh | None, assumed: Any, *arguments: Any) -> _Result:
        result, statuses = for_members(
            loop, count, *arguments, bool(progress), shares=shares, mesh=mesh
        )
        code, details = first_failure(statuses)
        Status(code, details | {"assumed": assumed}).raise_if_failed(describe, mesh=mesh)
        return result

    return on_mesh(checked, mesh, agent._reward_range(), problem, agent, key, *rest)
