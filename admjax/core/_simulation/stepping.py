"""One step at a time, for callers that keep the loop themselves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._interfaces.finite import FiniteProblem
from .._interfaces.problem import Problem
from .._interfaces.spaces import as_mask, blank, per_player
from .._pytrees.carry import as_arrays, like, promoted
from .dynamics import Dynamics, steps_until


class TimeStep(NamedTuple):
    """Where an episode stands. The problem's own horizon counts as a termination."""

    state: PyTree
    observation: PyTree
    available: PyTree
    time: Int[Array, ""]
    terminated: Bool[Array, ""]


class Reward(NamedTuple):
    """What a step paid and, for a finite problem, what it pays on average."""

    reward: Float[Array, "*player"]
    mean: Float[Array, ""] | None


def begin(problem: Problem, key: PRNGKeyArray) -> TimeStep:
    """The start of an episode, in the types that steps give it."""
    key, seeing = jax.random.split(key)
    state = as_arrays(problem.reset(key))
    first = _time_step(problem, seeing, state, None, jnp.int32(0), problem.is_terminal(state))
    # `reset` may well return 0 for a real state.
    action = per_player(blank, problem.action_space)
    later, _ = jax.eval_shape(lambda: _moved(problem, key, first, action))
    return jax.tree.map(promoted, first, later)


def move(
    problem: Problem, key: PRNGKeyArray, now: TimeStep, action: Any
) -> tuple[TimeStep, Reward]:
    """Where the episode stands after an action, and what it paid."""
    then, paid = _moved(problem, key, now, action)
    return like(then, now), paid


def _moved(
    problem: Problem, key: PRNGKeyArray, now: TimeStep, action: Any
) -> tuple[TimeStep, Reward]:
    key, seeing = jax.random.split(key)
    dynamics, left = Dynamics(problem), steps_until(problem.horizon, now.time)
    state, reward, terminated = dynamics.settled(problem.step(key, now.state, action), left)
    mean = None
    if isinstance(problem, FiniteProblem):
        outcomes = dynamics.outcomes(now.state, action, left)
        mean = (outcomes.probs * outcomes.rewards).sum()
    return _time_step(problem, seeing, state, action, now.time + 1, terminated), Reward(
        reward, mean
    )


def _time_step(
    problem: Problem, key: PRNGKeyArray, state: PyTree, action: Any, time: Array, ended: Any
) -> TimeStep:
    masks = per_player(as_mask, problem.action_space, problem.available(state))
    observation = as_arrays(problem.observe(key, state, action))
    return TimeStep(state, observation, masks, time, jnp.bool_(ended))
