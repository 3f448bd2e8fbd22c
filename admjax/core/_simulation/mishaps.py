"""What can go wrong in a loop: noting it on the device, and putting it into words."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ..._numerics.control import select
from ..._numerics.xla.programs import jit
from .._errors.arguments import name_of
from .._interfaces.agent import Agent, Available
from .._interfaces.finite import FiniteProblem, start_is_valid
from .._interfaces.players import per_player
from .._interfaces.policies import NO_ACTION
from .._interfaces.problem import Problem
from .._interfaces.spaces import Discrete, Space
from .._pytrees.carry import like
from .._pytrees.stored import stored_as
from .._pytrees.subclassing import overrides

_BAD_PROBLEM, _BAD_ACTION, _BAD_REWARD, _UNFORESEEN_REWARD, _TOO_LONG = 1, 2, 3, 4, 5
# In a game, a mishap's kind also holds this multiple of the player at fault.
_PER_PLAYER = 8


@stored_as("core.Mishap")
class Mishap(NamedTuple):
    """The first step that went wrong. `kind` is 0 while there is none."""

    kind: Int[Array, ""]
    observation: PyTree
    action: PyTree


def kind_at_start(problem: Problem) -> Int[Array, ""]:
    """The kind of mishap that `gamma` and the start, which may have been traced, amount to."""
    valid = (problem.gamma >= 0) & (problem.gamma <= 1)
    if isinstance(problem, FiniteProblem) and not overrides(
        problem, FiniteProblem, "reset", "initial"
    ):
        valid &= start_is_valid(problem)
    return jnp.where(valid, jnp.int32(0), _BAD_PROBLEM)


def kind_of_step(
    problem: Problem, agent: Agent, state: PyTree, action: Any, available: Any, reward: Array
) -> Int[Array, ""]:
    """The kind of mishap that a step is."""
    allowed = jnp.asarray(per_player(_is_allowed, problem.action_space, action, available))
    allowed |= problem.is_terminal(state)
    # One player's bad action may spoil every reward, so it is the one to report.
    paid = jnp.isfinite(reward) | (~allowed.all() if reward.ndim else False)
    kind = jnp.where(allowed, jnp.where(paid, 0, _BAD_REWARD), _BAD_ACTION)
    if (assumed := agent._reward_range()) is not None:
        outside = (reward < assumed[0]) | (reward > assumed[1])
        kind = jnp.where((kind == 0) & outside, _UNFORESEEN_REWARD, kind)
    if reward.ndim:
        kind = jnp.where(kind == 0, 0, kind + _PER_PLAYER * jnp.arange(len(kind))).max()
    return kind.astype(jnp.int32)


def _is_allowed(space: Space, action: Array, available: Available) -> Bool[Array, ""]:
    if available is None:
        return jnp.isfinite(action).all()
    return space.contains(action) & available[action]


def first_mishap(earlier: Mishap, new: Mishap) -> Mishap:
    """Keep a mishap once there is one."""
    return select(earlier.kind != 0, earlier, like(new, earlier))


def with_step_limit(mishap: Mishap, steps: Int[Array, "..."]) -> Mishap:
    """Note a count of steps that has wrapped round."""
    return mishap._replace(kind=jnp.where((mishap.kind == 0) & (steps < 0), _TOO_LONG, mishap.kind))


def mishap_describer(problem: Problem) -> Callable[..., str]:
    """What puts a mishap into words, with the problem's labels."""
    space = problem.action_space
    labels = range(0), range(space.n if isinstance(space, Discrete) else 0)
    if isinstance(problem, FiniteProblem):
        labels = problem.states, problem.actions
    seen = "observation" if overrides(problem, Problem, "observe") else "state"
    return functools.partial(_describe, seen, *labels)


@jit
def worst_mishap(mishaps: Mishap) -> tuple[Bool[Array, ""], Mishap]:
    """Whether any of a batch went wrong, and the first that did."""
    failed = mishaps.kind != 0
    return failed.any(), jax.tree.map(lambda leaf: leaf[jnp.argmax(failed)], mishaps)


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
    mishap: Any,
    assumed: Any = None,
    agents: Sequence[str] = ("The agent",),
) -> str:
    if mishap.kind == _BAD_PROBLEM:
        return "The problem is not valid: gamma must be in [0, 1] and start a distribution."
    if mishap.kind == _TOO_LONG:
        return (
            f"A run passed the limit of {2**31 - 1} steps before it finished its episodes. "
            "Ask for fewer, and go on with memory=."
        )
    who, agent = "The agent", agents[0]
    if isinstance(mishap.action, tuple):
        player, kind = divmod(int(mishap.kind), _PER_PLAYER)
        who, agent = f"Player {player}", f"Player {player}'s {agents[player]}"
        action = tuple(a.tolist() for a in mishap.action) if kind == _BAD_REWARD else None
        mishap = Mishap(kind, mishap.observation[player], action or mishap.action[player])  # pyright: ignore[reportArgumentType]
        assumed = assumed and (assumed[0][player], assumed[1][player])

    def name(kind: str, labels: Sequence[Hashable], value: Any) -> str:
        indexed = isinstance(value, np.ndarray) and value.shape == () and value.dtype.kind == "i"
        return name_of(kind, labels, value) if indexed else f"{kind} {value}"

    place = name(seen, states if seen == "state" else range(0), mishap.observation)
    action = name("action", actions, mishap.action)
    if mishap.kind == _UNFORESEEN_REWARD:
        return describe_unforeseen_reward(agent, assumed, place, action)
    if mishap.kind == _BAD_REWARD:
        return (
            f"The step from {place} with {action} has a reward that is not finite, "
            "or probabilities or next states that are not valid."
        )
    if mishap.action.dtype.kind == "f":
        return f"{who} chose {action} in {place}, which is not finite."
    hint = ""
    if np.array_equal(mishap.action, NO_ACTION):
        hint = (
            " A policy gives -1 where it has no row, or probabilities that are no distribution, "
            "and a plan does after its last step."
        )
    elif len(actions) and not 0 <= mishap.action < len(actions):
        hint = f" The actions are 0 to {len(actions) - 1}."
    return f"{who} chose {action} in {place}, where it is not available.{hint}"
