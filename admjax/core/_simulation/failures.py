"""What can go wrong in a loop: noting it on the device, and putting it into words."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ..._numerics.xla.programs import jit
from .._errors.arguments import name_of
from .._interfaces.agent import Agent, Available
from .._interfaces.finite import FiniteProblem, start_is_valid
from .._interfaces.policies import NO_ACTION
from .._interfaces.problem import Problem
from .._interfaces.spaces import Discrete, Space, per_player
from .._iteration.status import FIRST_FAILURE, RUNNING, Status
from .._pytrees.subclassing import overrides

# A loop's `Status` has one of these codes, and the step's `observation` and `action` as details.
# The loops that are built on it number their own failures from `NEXT_FAILURE`.
_BAD_PROBLEM, _BAD_ACTION, _BAD_REWARD, _UNFORESEEN_REWARD, _TOO_LONG, NEXT_FAILURE = range(
    FIRST_FAILURE, FIRST_FAILURE + 6
)
# In a game, the code also holds this multiple of the player at fault.
_PER_PLAYER = 16


def code_at_start(problem: Problem) -> Int[Array, ""]:
    """The code that `gamma` and the start, which may have been traced, deserve."""
    valid = (problem.gamma >= 0) & (problem.gamma <= 1)
    draws_own_start = overrides(problem, FiniteProblem, "reset", "initial")
    if isinstance(problem, FiniteProblem) and not draws_own_start:
        valid &= start_is_valid(problem)
    return jnp.where(valid, jnp.int32(RUNNING), _BAD_PROBLEM)


def code_of_step(
    problem: Problem, agent: Agent, state: PyTree, action: Any, available: Any, reward: Array
) -> Int[Array, ""]:
    """The code of a step: `RUNNING`, unless it went wrong."""
    allowed = jnp.asarray(per_player(_is_allowed, problem.action_space, action, available))
    allowed |= problem.is_terminal(state)
    # One player's bad action may spoil every reward, so it is the one to report.
    paid = jnp.isfinite(reward) | (~allowed.all() if reward.ndim else False)
    code = jnp.where(allowed, jnp.where(paid, RUNNING, _BAD_REWARD), _BAD_ACTION)
    if (assumed := agent._reward_range()) is not None:
        outside = (reward < assumed[0]) | (reward > assumed[1])
        code = jnp.where((code == RUNNING) & outside, _UNFORESEEN_REWARD, code)
    if reward.ndim:
        code = jnp.where(code == RUNNING, code, code + _PER_PLAYER * jnp.arange(len(code))).max()
    return code.astype(jnp.int32)


def _is_allowed(space: Space, action: Array, available: Available) -> Bool[Array, ""]:
    if available is None:
        return jnp.isfinite(action).all()
    return space.contains(action) & available[action]


def with_step_limit(status: Status, steps: Int[Array, "..."]) -> Status:
    """Note a count of steps that has wrapped round."""
    return status._replace(code=jnp.where(status.running & (steps < 0), _TOO_LONG, status.code))


def failure_describer(problem: Problem) -> Callable[..., str]:
    """What puts a failure into words, with the problem's labels."""
    space = problem.action_space
    labels = range(0), range(space.n if isinstance(space, Discrete) else 0)
    if isinstance(problem, FiniteProblem):
        labels = problem.states, problem.actions
    seen = "observation" if overrides(problem, Problem, "observe") else "state"
    return functools.partial(_describe, seen, *labels)


@jit
def first_failure(statuses: Status) -> Status:
    """The first of a batch that has failed, or any if none has."""
    return jax.tree.map(lambda leaf: leaf[jnp.argmax(statuses.failed)], statuses)


def describe_unforeseen_reward(agent: str, assumed: Any, place: str, action: str) -> str:
    """The error for a reward outside an agent's `_reward_range`."""
    return (
        f"{agent} assumes rewards in [{assumed[0]:g}, {assumed[1]:g}], but the step from {place} "
        f"with {action} paid one outside. Rescale the problem's rewards."
    )


def _describe(
    seen: str,
    states: Sequence[Hashable],
    actions: Sequence[Hashable],
    status: Status,
    agents: Sequence[str] = ("The agent",),
) -> str:
    (player, code), details = divmod(int(status.code), _PER_PLAYER), status.details
    if code == _BAD_PROBLEM:
        return "The problem is not valid: gamma must be in [0, 1] and start a distribution."
    if code == _TOO_LONG:
        return (
            f"A run passed the limit of {2**31 - 1} steps before it finished its episodes. "
            "Ask for fewer, and go on with memory=."
        )
    observation: Any = details["observation"]
    action: Any = details["action"]
    assumed: Any = details.get("assumed")
    who, agent = "The agent", agents[0]
    if isinstance(action, tuple):
        who, agent = f"Player {player}", f"Player {player}'s {agents[player]}"
        action = tuple(a.tolist() for a in action) if code == _BAD_REWARD else action[player]
        observation = observation[player]
        assumed = assumed and (assumed[0][player], assumed[1][player])

    def name(kind: str, labels: Sequence[Hashable], value: Any) -> str:
        indexed = isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind == "i"
        return name_of(kind, labels, value) if indexed else f"{kind} {value}"

    place = name(seen, states if seen == "state" else range(0), observation)
    chosen = name("action", actions, action)
    if code == _UNFORESEEN_REWARD:
        return describe_unforeseen_reward(agent, assumed, place, chosen)
    if code == _BAD_REWARD:
        return (
            f"The step from {place} with {chosen} has a reward that is not finite, "
            "or probabilities or next states that are not valid."
        )
    if action.dtype.kind == "f":
        return f"{who} chose {chosen} in {place}, which is not finite."
    hint = ""
    if np.array_equal(action, NO_ACTION):
        hint = (
            " A policy gives -1 where it has no row, or probabilities that are no distribution, "
            "and a plan does after its last step."
        )
    elif len(actions) and not 0 <= action < len(actions):
        hint = f" The actions are 0 to {len(actions) - 1}."
    return f"{who} chose {chosen} in {place}, where it is not available.{hint}"
