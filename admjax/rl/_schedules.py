"""Rates that change as an agent gains experience."""

import abc
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._numerics.arrays import is_traced
from ..core._errors import as_factor, as_real, raise_if, suggestion
from ..core._pytrees import Module, as_function, stored_as
from ._running import counted

Unit = Literal["step", "episode", "visit"]
Scalar = Float[Array, ""]
_UNITS = ("step", "episode", "visit")


class Schedule(Module):
    """A rate as a function of a count from 0. A subclass gives `per` and `__call__`.

    Attributes:
        per: What is counted: `"step"`, `"episode"`, or `"visit"`. For a learning rate, visits are
            the updates of that state and action; for exploration, the steps from that state.
    """

    per: eqx.AbstractVar[Unit]

    @abc.abstractmethod
    def __call__(self, count: ArrayLike) -> Scalar:
        """The rate after `count` steps, episodes or visits."""

    def __check_init__(self) -> None:
        if self.per not in _UNITS:
            raise ValueError(f"per cannot be {self.per!r}. {suggestion(str(self.per), _UNITS)}")


class ExponentialSchedule(Schedule):
    """`max(floor, start * factor**count)`.

    Example:
        >>> import admjax as adm
        >>> epsilon = adm.rl.ExponentialSchedule(1.0, 0.5, floor=0.2, per="episode")
        >>> [round(float(epsilon(episode)), 2) for episode in range(4)]
        [1.0, 0.5, 0.25, 0.2]
    """

    start: Scalar
    factor: Scalar
    floor: Scalar
    per: Unit = eqx.field(static=True)

    def __init__(
        self, start: ArrayLike, factor: ArrayLike, *, floor: ArrayLike = 0.0, per: Unit = "episode"
    ) -> None:
        self.start = as_real("start", start, least=0)
        self.factor = as_factor("factor", factor, above=0, most=1)
        self.floor, self.per = as_real("floor", floor, least=0), per

    def __call__(self, count: ArrayLike) -> Scalar:
        return jnp.maximum(self.floor, self.start * jnp.exp(count * jnp.log(self.factor)))


class LinearSchedule(Schedule):
    """A straight line from `start` to `end` over `duration` counts, and then `end`."""

    start: Scalar
    end: Scalar
    duration: Scalar
    per: Unit = eqx.field(static=True)

    def __init__(
        self, start: ArrayLike, end: ArrayLike, duration: ArrayLike, *, per: Unit = "step"
    ) -> None:
        self.start, self.end = as_real("start", start, least=0), as_real("end", end, least=0)
        self.duration, self.per = as_real("duration", duration, above=0), per

    def __call__(self, count: ArrayLike) -> Scalar:
        share = count / self.duration
        return jnp.where(share < 1, self.start + (self.end - self.start) * share, self.end)


class HarmonicSchedule(Schedule):
    """`start / (count + 1)**power`.

    As a learning rate per visit, the defaults give the sample mean, and any `power` above 1/2 and
    up to 1 meets the conditions under which Q-learning converges.
    """

    start: Scalar
    power: Scalar
    per: Unit = eqx.field(static=True)

    def __init__(
        self, start: ArrayLike = 1.0, *, power: ArrayLike = 1.0, per: Unit = "visit"
    ) -> None:
        self.start, self.power = as_real("start", start, least=0), as_real("power", power, least=0)
        self.per = per

    def __call__(self, count: ArrayLike) -> Scalar:
        return self.start / (jnp.asarray(count, self.power.dtype) + 1) ** self.power


@stored_as("rl.OfSteps")
class _OfSteps(Schedule):
    """A plain function of the step count, such as one of optax's schedules."""

    function: Callable[[ArrayLike], ArrayLike]
    per: Unit = eqx.field(static=True, default="step")

    def __call__(self, count: ArrayLike) -> Scalar:
        return jnp.asarray(self.function(count))


RateLike = ArrayLike | Schedule | Callable[[ArrayLike], ArrayLike]
Rate = Scalar | Schedule


@stored_as("rl.Clock")
class Clock(NamedTuple):
    """How many steps an agent has taken, and how many episodes it has finished."""

    steps: Int[Array, ""]
    episodes: Int[Array, ""]

    @classmethod
    def zero(cls) -> "Clock":
        return cls(jnp.int32(0), jnp.int32(0))

    def tick(self, ended: ArrayLike) -> "Clock":
        return Clock(counted(self.steps), counted(self.episodes, ended))


def as_rate(name: str, rate: RateLike) -> Rate:
    """A number from 0 to 1 as an array, or a schedule. A bare function counts steps."""
    if not callable(rate):
        return as_real(name, rate, least=0, most=1)
    if isinstance(rate, ExponentialSchedule | LinearSchedule | HarmonicSchedule):
        for field in ("start", "end", "floor"):
            if not is_traced(value := getattr(rate, field, 0)):
                as_real(f"The {field} of {name}", value, most=1)
    return rate if isinstance(rate, Schedule) else _OfSteps(function=as_function(name, rate))


def check_rates(**rates: Rate) -> None:
    """Refuse a rate that starts outside [0, 1]: a traced one, or one from a user's schedule."""
    for name, rate in rates.items():
        first = rate_at(rate, Clock.zero(), jnp.int32(0))
        message = f"{name} must be from 0 to 1, not {{}}."
        raise_if(~((first >= 0) & (first <= 1)), message.format, first)


def counts_visits(rate: Rate) -> bool:
    return isinstance(rate, Schedule) and rate.per == "visit"


def rate_at(rate: Rate, clock: Clock, visits: Int[Array, "..."] | None = None) -> Scalar:
    """The rate now. `visits` is needed only if it `counts_visits`."""
    if not isinstance(rate, Schedule):
        return rate
    count = {"step": clock.steps, "episode": clock.episodes, "visit": visits}[rate.per]
    if count is None:
        raise ValueError("This rate has no visits to count. Schedule it per step or per episode.")
    return rate(count)
