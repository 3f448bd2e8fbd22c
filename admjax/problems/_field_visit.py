"""Visits to subscribers whose equipment wears unseen: one process, and four views of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.arrays import array_module, to_device
from ..core import Discrete, FiniteProblem, Problem, Step, Uniform
from ..core._errors import as_count, is_distribution, suggestion
from ..core._interfaces import Outcomes
from ..core._pytrees import stored_as
from ..models import DiscreteMDP, Records
from ..models._checks import Table, as_array
from ..models._mdp import refuse_huge_dense, refuse_huge_sparse
from ._build import Number, as_numbers, require_range

_LEVELS = _CLASSES = 3
_CLASS_WIDTH = 3
_FIRST_DELAYS = 6
_RULES = {
    "class": ("class",),
    "history": ("history", "class"),
    "level": ("level",),
    "delay": ("history", "class"),
}


@stored_as("problems.Subscribers")
class Subscribers(NamedTuple):
    """How worn each subscriber is, and the periods since each was visited."""

    level: Int[Array, " n"]
    delay: Int[Array, " n"]


class _Visits(Problem):
    """What the views without a stored table share."""

    deterioration: Float[Array, " n"]
    payoff: Float[Array, "3"]
    cost: Float[Array, ""]
    gamma: Float[Array, ""]
    horizon: int | None = eqx.field(static=True)

    @property
    def actions(self) -> Sequence[str]:
        return _actions(self._count)

    @property
    def _count(self) -> int:
        return self.deterioration.shape[-1]


@stored_as("problems.FieldVisit")
class FieldVisit(_Visits):
    """The process itself, whose state is `Subscribers`, under the class or the history view."""

    view: str = eqx.field(static=True)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self._count + 1)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(_CLASSES**self._count * (self._count if self.view == "history" else 1))

    @property
    def observations(self) -> Sequence[str]:
        """A label for each observation: the classes, and then who has waited longest."""
        classes = _labels(_CLASSES, self._count)
        if self.view == "class":
            return classes
        return tuple(f"{label} {longest}" for label in classes for longest in range(self._count))

    @property
    def noise(self) -> Uniform:
        """One number for each subscriber's aging."""
        return Uniform(self._count)

    @property
    def reset_noise(self) -> Uniform:
        """For each subscriber, one number for its delay and one for each aging it may have had."""
        return Uniform((self._count, _FIRST_DELAYS))

    def initial(self, noise: Float[Array, "n 6"]) -> Subscribers:
        delay = (_FIRST_DELAYS * noise[:, 0]).astype(jnp.int32)
        aged = np.arange(_FIRST_DELAYS - 1)[None] < delay[:, None]
        rises = (aged & (noise[:, 1:] < self.deterioration[:, None])).sum(1, dtype=jnp.int32)
        return Subscribers(jnp.minimum(rises, _LEVELS - 1), delay)

    def transition(self, state: Subscribers, action: Any, noise: Float[Array, " n"]) -> Step:
        visited = jnp.arange(self._count) == action
        reward = jnp.where(visited, self.payoff[state.level] - self.cost, 0).sum()
        level = jnp.minimum(state.level + (noise < self.deterioration), _LEVELS - 1)
        reached = Subscribers(jnp.where(visited, 0, level), jnp.where(visited, 0, state.delay + 1))
        valid = is_distribution(jnp.stack([self.deterioration, 1 - self.deterioration], 1)).all()
        return Step(reached, jnp.where(valid, reward, jnp.nan), jnp.bool_(False))

    def observe(self, key: PRNGKeyArray, state: Subscribers, action: Any = None) -> Int[Array, ""]:
        index = _index(_classes(state.delay), _CLASSES)
        if self.view == "class":
            return index
        return self._count * index + state.delay.argmax().astype(jnp.int32)

    def rule(self, name: str | None = None) -> Int[Array, " observation"]:
        """The action of a fixed rule for each observation; by default the view's own rule."""
        name, seen = _rule_name(name, self.view), np.arange(self.observation_space.n)
        index, longest = np.divmod(seen, self._count if self.view == "history" else 1)
        classes = _digits(index, _CLASSES, self._count)
        return _visit_or_idle(classes, longest if name == "history" else classes.argmax(1))


@stored_as("problems.DelayVisit")
class DelayVisit(_Visits, FiniteProblem):
    """The MDP on delays of at most `cap`. A level is drawn when a visit reveals it."""

    cap: int = eqx.field(static=True)

    @property
    def n_states(self) -> int:
        return (self.cap + 1) ** self._count

    @property
    def n_actions(self) -> int:
        return self._count + 1

    @property
    def start(self) -> Float[Array, " s"]:
        delays = np.minimum(np.arange(_FIRST_DELAYS), self.cap)
        each = np.bincount(delays, minlength=self.cap + 1) / _FIRST_DELAYS
        return to_device(_kronecker([each] * self._count), self.gamma.dtype)

    @property
    def _records(self) -> Records:
        return _digits_by_name("delay", self.cap + 1, self._count)

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        delay = _digits(state, self.cap + 1, self._count)
        visited = jnp.arange(self._count) == action
        reached = _index(jnp.where(visited, 0, jnp.minimum(delay + 1, self.cap)), self.cap + 1)
        subscriber = jnp.minimum(action, self._count - 1)
        levels = _levels_by_delay(_aging(self.deterioration), self.cap)
        rewards = jnp.where(visited.any(), self.payoff - self.cost, 0)
        return levels[delay[subscriber], subscriber], jnp.full(_LEVELS, reached), rewards

    def rule(self, name: str | None = None) -> Int[Array, " s"]:
        """The action of the history rule, or of the class rule, in each state."""
        name = _rule_name(name, "delay")
        delays = _digits(np.arange(self.n_states), self.cap + 1, self._count)
        classes = _classes(delays)
        return _visit_or_idle(classes, (delays if name == "history" else classes).argmax(1))


@stored_as("problems.LevelVisit")
class LevelVisit(DiscreteMDP):
    """The MDP on levels."""

    if TYPE_CHECKING:  # which would otherwise make a constructor of the fields
        __init__ = DiscreteMDP.__init__

    @property
    def _records(self) -> Records:
        return _digits_by_name("level", _LEVELS, self.n_actions - 1)

    def rule(self, name: str | None = None) -> Int[Array, " s"]:
        """The action of the level rule in each state."""
        _rule_name(name, "level")
        levels = _digits(np.arange(self.n_states), _LEVELS, self.n_actions - 1)
        return _visit_or_idle(levels, levels.argmax(1))


def field_visit(
    deterioration: Table = (0.30, 0.05, 0.60, 0.15, 0.45),
    payoff: Table = (0.0, 3.0, 9.0),
    cost: Number = 2.0,
    horizon: int | None = 30,
    gamma: Number = 0.9,
    view: Literal["class", "history", "level", "delay"] = "class",
    cap: int = 8,
) -> FieldVisit | LevelVisit | DelayVisit:
    """Choose which subscriber to visit, seeing a summary that may or may not be Markov.

    Each subscriber has a hidden level from 0 to 2, and a delay since its last visit. A visit pays
    `payoff[level] - cost` and resets both. The last action idles. Every other subscriber then
    ages: its delay grows, and its level may rise. At the start each has aged 0 to 5 times.

    The result's `rule()` is a fixed policy for its view: visit the largest class, delay or level,
    and idle if all classes or levels are 0. Indices put subscriber 0 in the leading digit.

    Args:
        deterioration: Each subscriber's chance that aging raises its level.
        payoff: What a visit earns at each level.
        cost: What a visit costs.
        horizon: The number of steps.
        gamma: The discount.
        view: What the agent sees. `"class"` is `min(delay // 3, 2)` for each subscriber, in base
            3. `"history"` adds the subscriber with the largest delay, as a last digit. Neither is
            Markov. `"level"` and `"delay"` are finite MDPs.
        cap: The delay at which the `"delay"` view stops counting.

    Example:
        >>> import admjax as adm
        >>> seen = adm.problems.field_visit(view="level")
        >>> round(float(adm.evaluate(seen, seen.rule()).value), 2)
        29.13
    """
    if view not in _RULES:
        raise ValueError(f"There is no view {view!r}. {suggestion(str(view), _RULES)}")
    shape = as_array("deterioration", deterioration).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"deterioration must hold a number for each subscriber: shape {shape}.")
    numbers = chances, payoffs, cost, gamma = as_numbers(
        {"deterioration": shape, "payoff": (_LEVELS,)},
        deterioration=deterioration,
        payoff=payoff,
        cost=cost,
        gamma=gamma,
    )
    require_range("deterioration", chances, each="subscriber")
    count, cap = shape[0], as_count("cap", cap)
    horizon = None if horizon is None else as_count("horizon", horizon)
    refuse_huge_sparse((cap + 1 if view == "delay" else _CLASSES) ** count, count + 1)
    if view == "level":
        return _level_view(chances, payoffs - cost, gamma, horizon)
    fields = (*(to_device(number, number.dtype) for number in numbers), horizon)
    return DelayVisit(*fields, cap) if view == "delay" else FieldVisit(*fields, view)  # pyright: ignore[reportCallIssue]


def _level_view(chances: Any, profits: Any, gamma: Any, horizon: int | None) -> LevelVisit:
    count = len(chances)
    refuse_huge_dense(_LEVELS**count, count + 1)
    aging, visit = _aging(chances), np.eye(_LEVELS, dtype=chances.dtype)[[0] * _LEVELS]
    T = [
        _kronecker([visit if at == action else each for at, each in enumerate(aging)])
        for action in range(count + 1)
    ]
    levels = _digits(np.arange(_LEVELS**count), _LEVELS, count)
    return LevelVisit(
        array_module(T).stack(T, 1),
        array_module(profits).pad(profits[levels], [(0, 0), (0, 1)]),
        gamma,
        start=_kronecker(list(_levels_by_delay(aging, _FIRST_DELAYS - 1).mean(0))),
        states=_labels(_LEVELS, count),
        actions=_actions(count),
        horizon=horizon,
    )


def _aging(chances: Any) -> Any:
    """One aging of each subscriber, by `[subscriber, level, next level]`."""
    stay = np.eye(_LEVELS, dtype=chances.dtype)[None]
    rise = stay[:, np.minimum(np.arange(_LEVELS) + 1, _LEVELS - 1)]
    return stay + chances[:, None, None] * (rise - stay)


def _levels_by_delay(aging: Any, longest: int) -> Any:
    """The distribution of the level, by `[delay, subscriber, level]`."""
    levels = [np.eye(_LEVELS, dtype=aging.dtype)[[0] * len(aging)]]
    for _ in range(longest):
        levels.append((aging * levels[-1][:, :, None]).sum(1))
    return array_module(levels).stack(levels)


def _kronecker(factors: Sequence[Any]) -> Any:
    first, *rest = factors
    return array_module(factors).kron(first, _kronecker(rest)) if rest else first


def _classes(delay: Any) -> Any:
    return (delay // _CLASS_WIDTH).clip(max=_CLASSES - 1)


def _digits(index: Any, base: int, count: int) -> Any:
    places = base ** np.arange(count, dtype=np.int32)[::-1]
    return array_module(index).asarray(index)[..., None] // places[(None,) * np.ndim(index)] % base


def _digits_by_name(kind: str, base: int, count: int) -> Records:
    """What pictures call each subscriber's digit."""
    return Records(**{f"{kind}_{at}": range(base) for at in range(count)})


def _index(digits: Int[Array, " n"], base: int) -> Int[Array, ""]:
    return (digits * base ** np.arange(len(digits), dtype=np.int32)[::-1]).sum(dtype=jnp.int32)


def _labels(base: int, count: int) -> tuple[str, ...]:
    return tuple(np.base_repr(index, base).zfill(count) for index in range(base**count))


def _actions(count: int) -> tuple[str, ...]:
    return *(f"visit {subscriber}" for subscriber in range(count)), "idle"


def _rule_name(name: str | None, view: str) -> str:
    if name is not None and name not in _RULES[view]:
        raise ValueError(f"The {view} view has no rule {name!r}. {suggestion(name, _RULES[view])}")
    return name or _RULES[view][0]


def _visit_or_idle(grades: np.ndarray, chosen: np.ndarray) -> Int[Array, " s"]:
    return to_device(np.where(grades.any(1), chosen, grades.shape[1]), jnp.int32)
