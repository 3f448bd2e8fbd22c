"""The classic control problems, whose states are a few real numbers."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import array_module, to_device
from ..core import Agent, Box, Discrete, Problem, Step, Uniform
from ..core._errors import as_count
from ..core._interfaces import Available
from ..core._pytrees import stored_as
from ..models._checks import Table, as_array, refuse
from ._build import Number, as_numbers, store_numbers

_CAR_LOW, _CAR_HIGH = (-1.2, -0.07), (0.6, 0.07)
_ANGLE_LIMIT = math.radians(24)


@stored_as("problems.SwitchingRule")
class SwitchingRule(Agent):
    """Push the car right if `v + theta[0] * x + theta[1] > 0`, and left otherwise."""

    theta: Float[Array, "2"]

    def choose(
        self, memory: PyTree, observation: Float[Array, "2"], available: Available, noise: PyTree
    ) -> tuple[Int[Array, ""], PyTree]:
        x, v = observation
        return jnp.where(v + self.theta[0] * x + self.theta[1] > 0, 2, 0), memory


@stored_as("problems.MountainCar")
class MountainCar(Problem):
    """What `mountain_car` returns."""

    force: Float[Array, ""]
    gravity: Float[Array, ""]
    gamma: Float[Array, ""]
    start: Float[Array, "*choice 2"]
    start_spread: Float[Array, ""]

    actions = ("left", "coast", "right")
    action_space = Discrete(3)
    reset_noise = Uniform(2)  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        start = as_array("start", self.start)
        if start.shape[-1:] != (2,) or start.ndim > 2 or not start.size:
            raise ValueError(f"start must be (x, v) or rows of them, not of shape {start.shape}.")
        store_numbers(self, {"start": start.shape}, nonnegative=["start_spread"])
        xp, space = array_module(self.start), self.observation_space
        rows = xp.asarray(self.start).reshape(-1, 2)
        inside = (rows >= np.asarray(space.low)[None]) & (rows <= np.asarray(space.high)[None])
        refuse(
            ~inside.all(1),
            lambda row: f"start must lie between {_CAR_LOW} and {_CAR_HIGH}, not at {rows[row]}.",
        )

    @property
    def observation_space(self) -> Box:
        return Box(*np.array([_CAR_LOW, _CAR_HIGH], self.gamma.dtype))

    @property
    def standard_starts(self) -> Float[Array, "10 2"]:
        """Ten evenly spaced positions from -0.6 to -0.4, at rest."""
        return self._starts(np.linspace(-0.6, -0.4, 10), np.zeros(1))

    @property
    def grid_starts(self) -> Float[Array, "225 2"]:
        """Fifteen positions from -1.2 to 0.55 by fifteen speeds from -0.07 to 0.07."""
        return self._starts(np.linspace(-1.2, 0.55, 15), np.linspace(-0.07, 0.07, 15))

    def switching_rule(self, theta: Table = (0.0, 0.0)) -> SwitchingRule:
        """The policy that pushes right if `v + theta[0] * x + theta[1] > 0`, and else left."""
        (numbers,) = as_numbers({"theta": (2,)}, theta=theta)
        return SwitchingRule(to_device(numbers, self.gamma.dtype))

    def is_terminal(self, state: Float[ArrayLike, "2"]) -> Bool[Array, ""]:
        return jnp.asarray(state)[0] >= _CAR_HIGH[0]

    def initial(self, noise: Float[Array, "2"]) -> Float[Array, "2"]:
        rows = self.start.reshape(-1, 2)
        x, v = rows[(noise[1] * len(rows)).astype(jnp.int32) if len(rows) > 1 else 0]
        x += self.start_spread * (2 * noise[0] - 1)
        return jnp.stack([jnp.clip(x, _CAR_LOW[0], _CAR_HIGH[0]), v])

    def transition(self, state: Float[ArrayLike, "2"], action: Any, noise: PyTree) -> Step:
        state = jnp.asarray(state, self.gamma.dtype)
        (x, v), over = state, self.is_terminal(state)
        v += self.force * (action - 1) - self.gravity * jnp.cos(3 * x)
        v = jnp.clip(v, _CAR_LOW[1], _CAR_HIGH[1])
        x = jnp.clip(x + v, _CAR_LOW[0], _CAR_HIGH[0])
        state = jnp.where(over, state, jnp.stack([x, v]))
        return Step(state, over.astype(state.dtype) - 1, self.is_terminal(state))

    def _starts(self, positions: np.ndarray, speeds: np.ndarray) -> Float[Array, "n 2"]:
        pairs = np.stack(np.meshgrid(positions, speeds, indexing="ij"), -1)
        return to_device(pairs.reshape(-1, 2), self.gamma.dtype)


def mountain_car(
    force: Number = 0.001,
    gravity: Number = 0.0025,
    gamma: Number = 1.0,
    *,
    start: Table = (-0.5, 0.0),
    start_spread: Number = 0.0,
) -> MountainCar:
    """A car too weak to climb out of a valley, unless it first swings the other way.

    The state is `(x, v)` in `[-1.2, 0.6] x [-0.07, 0.07]`. Actions 0, 1 and 2 push with `u` = -1,
    0 and 1: `v' = clip(v + force * u - gravity * cos(3 x))`, then `x' = clip(x + v')`. Each step
    pays -1 until `x` reaches 0.6. Unlike Gymnasium's, the left wall does not stop the car.

    The problem also has `standard_starts`, `grid_starts` and `switching_rule(theta)`.

    Args:
        start: The first state, or rows of states of which one is drawn.
        start_spread: The first position is moved by up to this much, uniformly.

    Example:
        >>> import jax, admjax as adm
        >>> car = adm.problems.mountain_car()
        >>> runs = adm.rollout(car, car.switching_rule(), key=jax.random.key(0), steps=500)
        >>> runs.lengths.tolist()
        [217]
    """
    numbers: Any = force, gravity, gamma, start, start_spread
    return MountainCar(*numbers)


@stored_as("problems.CartPole")
class CartPole(Problem):
    """What `cart_pole` returns."""

    force: Float[Array, ""]
    pole_length: Float[Array, ""]
    cart_mass: Float[Array, ""]
    pole_mass: Float[Array, ""]
    gravity: Float[Array, ""]
    dt: Float[Array, ""]
    x_limit: Float[Array, ""]
    angle_limit: Float[Array, ""]
    gamma: Float[Array, ""]
    textbook: bool = eqx.field(static=True)

    actions = ("right", "left")
    action_space = Discrete(2)
    reset_noise = Uniform(4)  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        if not isinstance(self.textbook, bool):
            raise ValueError(f"textbook must be True or False, not {self.textbook!r}.")
        sizes = "pole_length", "cart_mass", "dt", "x_limit", "angle_limit"
        store_numbers(self, positive=sizes, nonnegative=["pole_mass"])

    @property
    def observation_space(self) -> Box:
        # A last step overshoots the limits, and the speeds have none.
        return Box(*np.array([-np.inf, np.inf], self.gamma.dtype), shape=(4,))

    def is_terminal(self, state: Float[ArrayLike, "4"]) -> Bool[Array, ""]:
        x, _, angle, _ = jnp.asarray(state)
        return (abs(x) > self.x_limit) | (abs(angle) > self.angle_limit)

    def initial(self, noise: Float[Array, "4"]) -> Float[Array, "4"]:
        return 0.1 * noise - 0.05

    def transition(self, state: Float[ArrayLike, "4"], action: Any, noise: PyTree) -> Step:
        state = jnp.asarray(state, self.gamma.dtype)
        (_, v, angle, spin), over = state, self.is_terminal(state)
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        arm, mass = self.pole_length / 2, self.cart_mass + self.pole_mass
        swinging = arm if self.textbook else arm * self.pole_mass
        push = (self.force * (1 - 2 * action) + swinging * spin**2 * sin) / mass
        share = self.pole_mass / mass
        torque = (self.gravity * sin - push * cos) / (arm * (4 / 3 - share * cos**2))
        rates = jnp.stack([v, push - arm * share * torque * cos, spin, torque])
        state = jnp.where(over, state, state + self.dt * rates)
        return Step(state, 1 - over.astype(state.dtype), self.is_terminal(state))


def cart_pole(
    force: Number = 10.0,
    pole_length: Number = 1.0,
    cart_mass: Number = 1.0,
    pole_mass: Number = 0.1,
    gravity: Number = 9.8,
    dt: Number = 0.02,
    x_limit: Number = 4.8,
    angle_limit: Number = _ANGLE_LIMIT,
    textbook: bool = True,
    gamma: Number = 1.0,
) -> CartPole:
    """Balance a pole on a cart by pushing the cart right (action 0) or left (action 1).

    The state is `(x, v, angle, spin)`, in radians, and each starts uniform within 0.05 of zero.
    Every step pays 1, until `|x| > x_limit` or `|angle| > angle_limit`. Gymnasium has half these
    limits and the other order of actions.

    Args:
        textbook: Whether the pole's centrifugal pull leaves out its mass, as in the book.
            `False` gives Gymnasium's step.

    Example:
        >>> import jax, jax.numpy as jnp, admjax as adm
        >>> rule = lambda key, s: jnp.int32(s @ jnp.array([0.1, 0.3, 3, 1]) <= 0)
        >>> runs = adm.rollout(adm.problems.cart_pole(), rule, key=jax.random.key(0), steps=500)
        >>> float(runs.value)
        500.0
    """
    physics = force, pole_length, cart_mass, pole_mass, gravity, dt
    numbers: Any = *physics, x_limit, angle_limit, gamma
    return CartPole(*numbers, textbook=textbook)


@stored_as("problems.Pendulum")
class Pendulum(Problem):
    """What `pendulum` returns."""

    gravity: Float[Array, ""]
    mass: Float[Array, ""]
    length: Float[Array, ""]
    dt: Float[Array, ""]
    max_torque: Float[Array, ""]
    max_speed: Float[Array, ""]
    gamma: Float[Array, ""]
    horizon: int | None = eqx.field(static=True)  # pyright: ignore[reportIncompatibleMethodOverride]

    reset_noise = Uniform(2)  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        self.horizon = None if self.horizon is None else as_count("horizon", self.horizon)
        store_numbers(self, positive=["mass", "length", "dt", "max_torque", "max_speed"])

    @property
    def action_space(self) -> Box:
        return self._within(self.max_torque)

    @property
    def observation_space(self) -> Box:
        return self._within(1, 1, self.max_speed)

    def initial(self, noise: Float[Array, "2"]) -> Float[Array, "2"]:
        angle, speed = 2 * noise - 1
        return jnp.stack([math.pi * angle, jnp.clip(speed, -self.max_speed, self.max_speed)])

    def transition(self, state: Float[ArrayLike, "2"], action: Any, noise: PyTree) -> Step:
        angle, speed = jnp.asarray(state, self.gamma.dtype)
        torque = jnp.asarray(action, self.gamma.dtype).reshape(())
        torque = jnp.clip(torque, -self.max_torque, self.max_torque)
        tilt = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = tilt**2 + 0.1 * speed**2 + 0.001 * torque**2
        falling = 1.5 * self.gravity / self.length * jnp.sin(angle)
        speed += self.dt * (falling + 3 * torque / (self.mass * self.length**2))
        speed = jnp.clip(speed, -self.max_speed, self.max_speed)
        return Step(jnp.stack([angle + self.dt * speed, speed]), -cost, jnp.bool_(False))

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> Float[Array, "3"]:
        angle, speed = jnp.asarray(state, self.gamma.dtype)
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])

    def _within(self, *limits: Any) -> Box:
        high = array_module(limits).asarray(limits, self.gamma.dtype)
        return Box(-high, high)


def pendulum(
    gravity: Number = 10.0,
    mass: Number = 1.0,
    length: Number = 1.0,
    dt: Number = 0.05,
    max_torque: Number = 2.0,
    max_speed: Number = 8.0,
    gamma: Number = 1.0,
    *,
    horizon: int | None = 200,
) -> Pendulum:
    """Swing a rod upright and hold it there, with a motor too weak to lift it directly.

    This is Gymnasium's `Pendulum-v1`. The state is `(angle, speed)`, where the angle 0 is upright,
    and the agent sees `(cos(angle), sin(angle), speed)`. It starts at any angle, with a speed from
    -1 to 1. An action is an array of one torque `u`, which is clipped to `max_torque`. A step costs
    `angle**2 + 0.1 speed**2 + 0.001 u**2`, with the angle taken from -pi to pi. Good policies earn
    about -150.

    Example:
        >>> import jax, admjax as adm
        >>> step = adm.problems.pendulum().step(jax.random.key(0), [0.0, 0.0], [2.0])
        >>> [round(x, 3) for x in step.state.tolist()], round(float(step.reward), 3)
        ([0.015, 0.3], -0.004)
    """
    numbers: Any = gravity, mass, length, dt, max_torque, max_speed, gamma
    return Pendulum(*numbers, horizon=horizon)
