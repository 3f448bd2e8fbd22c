"""One step at a time, for callers that keep the loop themselves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._interfaces.finite import FiniteProblem, settled_outcomes
from .._interfaces.players import per_player
from .._interfaces.problem import Problem, horizon_reward
from .._interfaces.spaces import as_mask, blank
from .._pytrees.carry import as_arrays, like, promoted


class Moment(NamedTuple):
    """Where an episode stands. The problem's own horizon counts as a termination."""

    state: PyTree
    observation: PyTree
    available: PyTree
    time: Int[Array, ""]
    terminated: Bool[Array, ""]


class Payment(NamedTuple):
    """What a step paid and, for a finite problem, what it pays on average."""

    reward: Float[Array, "*player"]
    mean: Float[Array, ""] | None


def begin(problem: Problem, key: PRNGKeyArray) -> Moment:
    """The start of an episode, in the types that steps give it."""
    key, seeing = jax.random.split(key)
    state = as_arrays(problem.reset(key))
    first = _moment(problem, seeing, state, None, jnp.int32(0), problem.is_terminal(state))
    # `reset` may well return 0 for a real state.
    action = per_player(blank, problem.action_space)
    later, _ = jax.eval_shape(lambda: _moved(problem, key, first, action))
    return jax.tree.map(promoted, first, later)


def move(problem: Problem, key: PRNGKeyArray, now: Moment, action: Any) -> tuple[Moment, Payment]:
    """The moment after an action."""
    then, paid = _moved(problem, key, now, action)
    return like(then, now), paid


def _moved(problem: Problem, key: PRNGKeyArray, now: Moment, action: Any) -> tuple[Moment, Payment]:
    key, seeing = jax.random.split(key)
    state, reward, terminated = problem.step(key, now.state, action)
    last = jnp.bool_(problem.horizon is not None and now.time + 1 >= problem.horizon)

    def closing(state: PyTree, terminated: Any) -> Array:
        return problem.gamma * horizon_reward(problem, state, last & ~jnp.bool_(terminated))

    mean = None
    if isinstance(problem, FiniteProblem):
        probs, states, rewards = settled_outcomes(problem, now.state, action)
        closings = jax.vmap(lambda state: closing(state, problem.is_terminal(state)))(states)
        mean = (probs * (rewards + closings)).sum()
    state = as_arrays(state)
    then = _moment(problem, seeing, state, action, now.time + 1, jnp.bool_(terminated) | last)
    return then, Payment(jnp.asarray(reward) + closing(state, terminated), mean)


def _moment(
    problem: Problem, key: PRNGKeyArray, state: PyTree, action: Any, time: Array, ended: Any
) -> Moment:
    masks = per_player(as_mask, problem.action_space, problem.available(state))
    return Moment(
        state, as_arrays(problem.observe(key, state, action)), masks, time, jnp.bool_(ended)
    )
