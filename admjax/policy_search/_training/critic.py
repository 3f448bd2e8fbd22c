"""Critics: the default one, advantages from any, and fitting them (book, chapter 13)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ...core import Box, Discrete, Network, Problem
from ...core._errors import as_real
from ...core._interfaces import Space, require_one_agent, scaled, split_parameters
from .experience import Experience, Scalar, sums_to_go

Steps = Float[Array, "episode step"]

# Values need a discount to stay finite when a cut episode bootstraps.
_UNDISCOUNTED_GAMMA = 0.99
_SMALLEST_SCALE = 1e-18


class Critic(eqx.Module):
    """The default critic: a network for the value of an observation, or of an action there.

    Its output is rescaled to the targets that it meets, so the rewards may be of any size. Where
    the problem has a horizon it takes the time as well.

    Args:
        problem: Gives the spaces and the horizon.
        key: Draws the first weights.
        hidden: The network's hidden widths. By default two of 64 or, for the values of discrete
            observations, none: a table.
        activation: The function after each hidden layer.
        of_actions: Whether it is called as `critic(observation, action)`, for a `Box` of actions.
        space: What it sees, if that is not the problem's observations.

    Attributes:
        network: The `Network`, whose outputs are not yet in the units of the rewards.
    """

    network: Network
    _shift: Scalar
    _scale: Scalar
    _spaces: tuple[Space, Space] | None
    _horizon: int | None = eqx.field(static=True)

    def __init__(
        self,
        problem: Problem,
        *,
        key: PRNGKeyArray,
        hidden: Sequence[int] | None = None,
        activation: Callable[[Array], Array] = jnp.tanh,
        of_actions: bool = False,
        space: Space | None = None,
    ) -> None:
        require_one_agent(problem)
        seen: Space = problem.observation_space if space is None else space
        self._horizon = problem.horizon
        self._spaces = (seen, problem.action_space) if of_actions else None
        if of_actions:
            seen = joined_space(problem, seen)
        if hidden is None:
            hidden = () if isinstance(seen, Discrete) else (64, 64)
        outputs = 1 if self._horizon is None else 3
        self.network = Network(seen, outputs, hidden=hidden, key=key, activation=activation)
        self._shift = self._scale = jnp.zeros_like(self.network.biases[0], shape=())

    def __call__(self, observation: Any, action: Any = None, *, time: ArrayLike = 0) -> Scalar:
        if (action is None) != (self._spaces is None):
            raise ValueError(
                f"This Critic takes {'an' if action is None else 'no'} action. "
                f"Make it with of_actions={action is not None}."
            )
        if self._spaces is not None:
            observation = joined(self._spaces, observation, action)
        value, *trends = self.network(observation)
        if self._horizon is not None:
            phase = jnp.asarray(2 * time / self._horizon - 1, value.dtype)
            value += phase * (trends[0] + phase * trends[1])
        return lax.stop_gradient(self._shift) + lax.stop_gradient(self._scale) * value


def first_critic(given: Any, problem: Problem, key: PRNGKeyArray, **options: Any) -> Any:
    """The user's critic, or the default one for `True`."""
    if given is True:
        return Critic(problem, key=key, **options)
    if not callable(given) or not jax.tree.leaves(split_parameters(given)[0]):
        raise TypeError(
            "critic must be a callable module or a jax.tree_util.Partial with floating arrays as "
            f"its parameters, not {given!r}."
        )
    return given


def critic_gamma(problem: Problem, gamma: ArrayLike | None) -> Scalar:
    """The discount for a critic: the problem's, unless that is 1 and there is no horizon."""
    if gamma is not None:
        return as_real("gamma", gamma, least=0, most=1)
    own = as_real("gamma", problem.gamma)
    return own if problem.horizon else jnp.where(own < 1, own, _UNDISCOUNTED_GAMMA)


def values(critic: Any, time: Int[Array, "*steps"], *inputs: PyTree) -> Float[Array, "*steps"]:
    """A critic's value at each step. `inputs` are the observations, and perhaps the actions."""

    def one(time: Array, *inputs: PyTree) -> Scalar:
        value = critic(*inputs, time=time) if isinstance(critic, Critic) else critic(*inputs)
        if jnp.size(value) != 1:
            raise ValueError(f"The critic must give one number, not shape {jnp.shape(value)}.")
        return jnp.reshape(value, ())

    flat = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, time.ndim), (time, *inputs))
    return jax.vmap(one)(*flat).reshape(time.shape)


def residuals(seen: Experience, now: Steps, later: Steps, gamma: Scalar) -> Steps:
    """Temporal-difference errors, which bootstrap at a cut and not at a termination."""
    target = seen.reward + gamma * jnp.where(seen.terminated, 0, later)
    return jnp.where(seen.taken, target - now, 0)


def advantages(critic: Any, seen: Experience, gamma: Scalar, *lams: ArrayLike) -> tuple[Steps, ...]:
    """The critic's values, then the generalised advantages for each `lam` (book, section 13.2)."""
    now = values(critic, seen.time, seen.observation)
    errors = residuals(seen, now, values(critic, seen.time + 1, seen.next_observation), gamma)
    return now, *(sums_to_go(errors, seen.ended, gamma * lam) for lam in lams)


def rescaled(critic: Any, targets: Steps, seen: Experience) -> Any:
    """The same values, from a network whose output is in the units of these targets."""
    if not isinstance(critic, Critic):
        return critic
    targets = lax.stop_gradient(targets).astype(critic._scale.dtype)
    shift, spread = targets.mean(where=seen.taken), targets.std(where=seen.taken)
    scale = jnp.nanmax(jnp.stack([spread, 0.1 * abs(shift), 0.9 * critic._scale]))
    shift, scale = jnp.where(seen.taken.any(), shift, 0), jnp.maximum(scale, _SMALLEST_SCALE)
    weights, biases = critic.network.weights[-1], critic.network.biases[-1]
    biases = (critic._scale * biases).at[0].add(critic._shift - shift) / scale
    return eqx.tree_at(
        lambda c: (c.network.weights[-1], c.network.biases[-1], c._shift, c._scale),
        critic,
        (weights * (critic._scale / scale), biases, shift, scale),
    )


def half_squares(critic: Any, errors: Float[Array, "*steps"]) -> Float[Array, "*steps"]:
    """The loss of each error, in the critic's own units."""
    unit = lax.stop_gradient(critic._scale) if isinstance(critic, Critic) else 1
    return (errors / unit) ** 2 / 2


def joined_space(problem: Problem, observations: Space | None = None) -> Box:
    """The space of `joined`."""
    seen: Space = problem.observation_space if observations is None else observations
    size = encoded_size(seen) + encoded_size(problem.action_space)
    ones = jnp.ones(size, float_dtype(problem.gamma))
    return Box(-ones, ones)


def joined(spaces: tuple[Space, Space], observation: Array, action: Array) -> Float[Array, " n"]:
    """An observation and an action as one input to a network."""
    return jnp.concatenate([encoded(spaces[0], observation), encoded(spaces[1], action)])


def encoded(space: Space, member: Array) -> Float[Array, " n"]:
    """A member of a space as a network's input: one-hot, or scaled by the bounds."""
    return jax.nn.one_hot(member, space.n) if isinstance(space, Discrete) else scaled(space, member)


def encoded_size(space: Space) -> int:
    """The length of `encoded`."""
    return space.n if isinstance(space, Discrete) else math.prod(space.shape)
