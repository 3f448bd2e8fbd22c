"""The part of `check_contract` that holds `observation_log_prob` to `observe`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._errors.arguments import is_distribution
from .._interfaces.problem import Problem
from .._interfaces.spaces import Discrete
from . import rules
from .rules import FALSE_ALARM, compiled, place, require, require_each

_MOST_CHANCES = 2**22


def check_sensor(problem: Problem, states: PyTree, actions: Any, observations: Any) -> None:
    """Test what was observed of these states, each by `[episode, step]`, against its likelihood."""
    space = problem.observation_space
    if not callable(getattr(problem, "observation_log_prob", None)) or isinstance(space, tuple):
        return
    listed = isinstance(space, Discrete) and space.n * observations.size <= _MOST_CHANCES
    own, logs = jax.device_get(
        compiled(rules.TRACES, _log_probs)(problem, states, actions, observations, listed)
    )
    require(own.shape == actions.shape[:2], rules.SENSOR, f"its shape is {own.shape[2:]}")

    def where(*index: int) -> str:
        state = jax.tree.map(lambda leaf: leaf[index], states)
        return f"at {place(problem, state, actions[index])}"

    require_each(
        np.isfinite(own),
        rules.SENSOR,
        lambda *at: f"{where(*at)}, it is {own[at]} for the observation {observations[at]}",
    )
    if not listed:
        return
    with np.errstate(over="ignore"):
        probs = np.exp(logs.astype(float))
    require_each(
        is_distribution(probs),
        rules.SENSOR,
        lambda *at: f"{where(*at)}, its exponentials sum to {probs[at].sum():.6g}",
    )
    # Given the states, the chances of the observations are independent and lie in [0, 1], and
    # each has a known mean. Hoeffding's bound covers their average.
    found, expected = np.exp(own).mean(), (probs**2).sum(-1).mean()
    require(
        abs(found - expected) <= np.sqrt(np.log(2 / FALSE_ALARM) / (2 * own.size)) + 0.01,
        rules.SENSOR,
        f"it gives the drawn observations a mean chance of {found:.3f}, not {expected:.3f}",
    )


def _log_probs(
    problem: Any, states: PyTree, actions: Array, observations: Array, listed: bool
) -> tuple[Float[Array, "episode step"], Float[Array, "episode step o"] | None]:
    def one(state: PyTree, action: Array, observation: Array) -> tuple[Array, Array | None]:
        def of(observation: Array) -> Array:
            return jnp.asarray(problem.observation_log_prob(state, action, observation))

        if not listed:
            return of(observation), None
        logs = jax.vmap(of)(jnp.arange(problem.observation_space.n, dtype=observation.dtype))
        return logs[observation], logs

    return jax.vmap(jax.vmap(one))(states, actions, observations)
