"""A corridor in which one must walk away from the goal to learn where one is."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.random import sampling
from ..core import Box, Discrete, Normal, Problem, Step, Uniform
from ..core._interfaces import from_key
from ..core._pytrees import stored_as
from ..models._continuous import unbounded
from ._build import Number, store_numbers

_WALL, _WIDEST_START, _ENDED = 60, 30, 61


@stored_as("problems.LightDark")
class LightDark(Problem):
    """What `light_dark` returns."""

    light: Float[Array, ""]
    least_std: Float[Array, ""]
    prize: Float[Array, ""]
    step_cost: Float[Array, ""]
    gamma: Float[Array, ""]

    actions = (-10, -1, 0, 1, 10)
    action_space = Discrete(5)
    observes_start = False  # pyright: ignore[reportAssignmentType]
    reset_noise = Uniform()  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        store_numbers(self, positive=["least_std"])

    @property
    def observation_space(self) -> Box:
        return unbounded((), self.gamma.dtype)

    def is_terminal(self, state: Int[ArrayLike, ""]) -> Bool[Array, ""]:
        return jnp.asarray(state) == _ENDED

    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        return sampling.below(2 * _WIDEST_START + 1, noise) - _WIDEST_START

    def transition(self, state: Int[ArrayLike, ""], action: Any, noise: PyTree) -> Step:
        state, move = jnp.asarray(state, jnp.int32), jnp.array(self.actions, jnp.int32)[action]
        over, stops = self.is_terminal(state), move == 0
        reward = jnp.where(stops, jnp.where(state == 0, self.prize, -self.prize), -self.step_cost)
        reached = jnp.where(over | stops, _ENDED, jnp.clip(state + move, -_WALL, _WALL))
        return Step(reached, jnp.where(over, 0, reward), over | stops)

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> Float[Array, ""]:
        if action is None:
            return jnp.zeros_like(self.gamma)
        position, std = self._sensor(state)
        return position + std * from_key(Normal(), key, self.gamma.dtype)

    def observation_log_prob(self, state: Any, action: Any, observation: Any) -> Float[Array, ""]:
        """The log density of a reading of the position reached."""
        return norm.logpdf(jnp.asarray(observation, self.gamma.dtype), *self._sensor(state))

    def _sensor(self, state: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        position = jnp.asarray(state, self.gamma.dtype)
        return position, abs(position - self.light) + self.least_std


def light_dark(
    light: Number = 10.0,
    least_std: Number = 0.001,
    prize: Number = 100.0,
    step_cost: Number = 1.0,
    gamma: Number = 0.95,
) -> LightDark:
    """Stop at position 0 of a corridor, where only the place under a light can be read well.

    The state is a whole position from -60 to 60, and starts uniformly from -30 to 30. The five
    `actions` are the moves -10, -1, 0, 1 and 10. The move 0 ends the episode, and pays `prize` at
    position 0 and `-prize` elsewhere; the state is then 61. The others cost `step_cost`, and stop
    at the ends. The reading is normal about the new position `s`, with standard deviation
    `|s - light| + least_std`. The start is not read (Sunberg and Kochenderfer, 2018).

    A policy must leave the goal to learn its position. So QMDP, which expects to be told, earns
    about 0, while walking to the light until sure earns about 62.

    Example:
        >>> import jax, admjax as adm
        >>> dark = adm.problems.light_dark()
        >>> position, reward, ended = dark.step(jax.random.key(0), 10, dark.actions.index(-10))
        >>> int(position), float(reward)
        (0, -1.0)
    """
    numbers: Any = light, least_std, prize, step_cost, gamma
    return LightDark(*numbers)
