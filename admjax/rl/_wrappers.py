"""Problems made from other problems: with shaped rewards, or with a field of history."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype, to_device
from ..core import Box, Discrete, FiniteProblem, Problem, Step
from ..core._errors import as_count, name_of
from ..core._interfaces import (
    Outcomes,
    Space,
    listed_outcomes,
    per_player,
    require_problem,
    reward_shape,
    start_distribution,
)
from ..core._pytrees import as_function, overrides, stored_as
from ..core._simulation import FiniteWrapper, Wrapper
from ..models._checks import Table, as_array, refuse

Field = Int[Array, ""]


@stored_as("rl.Tracked")
class Tracked(NamedTuple):
    """A wrapped problem's state, with what its wrapper remembers."""

    state: PyTree
    field: Field
    ended: Bool[Array, ""]


class _Tracking(Wrapper):
    """A wrapper that keeps a finite field beside the state, and may add a bonus to rewards."""

    problem: Any

    @property
    def _size(self) -> int:
        """The number of values that the field takes."""
        return 1

    def is_terminal(self, state: Any) -> Bool[Array, ""]:
        return self._parts(state).ended

    def _inner(self, state: Any) -> PyTree:
        return self._parts(state).state

    def _begin(self, inner: PyTree) -> PyTree:
        ended = jnp.asarray(self.problem.is_terminal(inner), bool)
        return self._joined(Tracked(inner, self._first_field(inner), ended))

    def _move(self, state: Any, action: Any, inner: Step) -> Step:
        old = self._parts(state)
        field = jnp.where(old.ended, old.field, self._next_field(old, action, inner.state))
        new = Tracked(inner.state, field, jnp.asarray(inner.terminated, bool))
        reward = jnp.where(old.ended, 0, inner.reward + self._bonus(old, new))
        return Step(self._joined(new), reward, new.ended)

    @property
    def _keeps_state(self) -> bool:
        return self._size == 1 and overrides(self.problem, Problem, "is_terminal")

    def _parts(self, state: Any) -> Tracked:
        if not self._keeps_state:
            return state
        return Tracked(state, jnp.int32(0), jnp.asarray(self.problem.is_terminal(state), bool))

    def _joined(self, parts: Tracked) -> PyTree:
        return parts.state if self._keeps_state else parts

    def _first_field(self, state: Any) -> Field:
        return jnp.int32(0)

    def _next_field(self, old: Tracked, action: Any, reached: Any) -> Field:
        return old.field

    def _bonus(self, old: Tracked, new: Tracked) -> Float[ArrayLike, ""]:
        return 0


class _FiniteTracking(_Tracking, FiniteWrapper):
    """A wrapper of a finite problem, on the states `size * state + field`."""

    @property
    def n_states(self) -> int:
        return self.problem.n_states * self._size

    @property
    def states(self) -> Sequence[Hashable]:
        return self.problem.states if self._size == 1 else range(self.n_states)

    @property
    def start(self) -> Float[Array, " s"]:
        fields = jax.vmap(self._first_field)(jnp.arange(self.problem.n_states, dtype=jnp.int32))
        start = start_distribution(self.problem)[:, None]
        return jnp.where(fields[:, None] == jnp.arange(self._size)[None], start, 0).ravel()

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        probs, reached, rewards = listed_outcomes(self.problem, self._inner(state), action)
        steps = Step(reached, rewards, jax.vmap(self.problem.is_terminal)(reached))
        return probs, *jax.vmap(lambda step: self._move(state, action, step)[:2])(steps)

    def _parts(self, state: Any) -> Tracked:
        state, field = (state, jnp.int32(0)) if self._size == 1 else divmod(state, self._size)
        return Tracked(state, field, jnp.asarray(self.problem.is_terminal(state), bool))

    def _joined(self, parts: Tracked) -> Int[Array, ""]:
        return parts.state if self._size == 1 else self._size * parts.state + parts.field


class Shaped(_Tracking):
    """`problem` with `gamma * potential(s') - potential(s)` added to each reward (book, 17.5).

    The potential counts as 0 once an episode ends, so every return falls by the potential of its
    first state and the best policy stays the same. At the horizon, `final_reward` takes it back.
    A `FiniteProblem` stays one, with the same states.

    Args:
        problem: Any problem.
        potential: A function of the state or, for a `FiniteProblem`, a number for each state. In
            a game it may give a number for each player.

    Example:
        >>> import admjax as adm
        >>> trail = adm.problems.mountain_trail()
        >>> shaped = adm.rl.Shaped(trail, lambda state: state)
        >>> round(float(adm.evaluate(trail, adm.solve(shaped).policy).value), 2)
        8.13
    """

    potential: Float[Array, " s"] | Callable[[Any], Float[Array, ""]]

    def __new__(cls, problem: Any = None, *_: Any, **__: Any) -> Self:
        if isinstance(problem, FiniteProblem):
            hides = overrides(problem, Problem, "observe")
            return super().__new__(_HiddenShaped if hides else _FiniteShaped)  # pyright: ignore[reportArgumentType]
        return super().__new__(cls if problem is None else Shaped)  # pyright: ignore[reportArgumentType]

    def __init__(self, problem: Problem, potential: Table | Callable[[Any], Any]) -> None:
        require_problem(problem)
        self.problem = problem
        if isinstance(problem, FiniteProblem):
            self.potential = _by_state(problem, potential)
        else:
            self.potential = as_function("potential", potential)

    def final_reward(self, state: Any) -> Float[Array, ""]:
        return super().final_reward(state) - self._potential_of(self._inner(state))

    def _bonus(self, old: Tracked, new: Tracked) -> Float[Array, ""]:
        later = jnp.where(new.ended, 0, self._potential_of(new.state))
        return self.gamma * later - self._potential_of(old.state)

    def _potential_of(self, state: Any) -> Float[Array, ""]:
        if not callable(self.potential):
            return self.potential[state]
        value = jnp.asarray(self.potential(state), float_dtype(self.gamma))
        if value.shape not in ((), reward_shape(self)):
            raise ValueError(f"potential must return one number, not shape {value.shape}.")
        return value


class Augmented(_Tracking):
    """`problem` with a finite field of history appended to what the agent sees.

    A discrete observation becomes `size * observation + field`. A `Box` is flattened, and the
    field follows it, one-hot. A `FiniteProblem` stays one, with `size` times as many states. In a
    game, every player sees the field.

    Args:
        problem: Any problem.
        update: `(field, state, action, next_state) -> field`, from 0 to `size - 1`. A step that
            leaves this range pays NaN, which loops and solvers report.
        size: The number of values that the field takes.
        first: The field at the start of an episode, or a function of the first state.

    Example:
        >>> import admjax as adm
        >>> last_action = lambda field, state, action, next_state: action
        >>> adm.rl.Augmented(adm.problems.mountain_trail(), last_action, size=2).n_states
        12
    """

    update: Callable[[Any, Any, Any, Any], Any]
    size: int = eqx.field(static=True)
    first: Field | Callable[[Any], Any]

    def __new__(cls, problem: Any = None, *_: Any, **__: Any) -> Self:
        if isinstance(problem, FiniteProblem):
            hides = overrides(problem, Problem, "observe")
            return super().__new__(_HiddenAugmented if hides else _FiniteAugmented)  # pyright: ignore[reportArgumentType]
        return super().__new__(cls if problem is None else Augmented)  # pyright: ignore[reportArgumentType]

    def __init__(
        self,
        problem: Problem,
        update: Callable[[Any, Any, Any, Any], Any],
        *,
        size: int,
        first: int | Callable[[Any], Any] = 0,
    ) -> None:
        require_problem(problem)
        self.problem, self.update = problem, as_function("update", update)
        self.size = as_count("size", size)
        if isinstance(problem, FiniteProblem):
            as_count("The number of states times size", problem.n_states * self.size)
        seen = problem.observation_space
        for space in seen if isinstance(seen, tuple) else (seen,):
            if isinstance(space, Discrete):
                as_count("The number of observations times size", space.n * self.size)
        if callable(first):
            self.first = as_function("first", first)
        elif (field := as_count("first", first, least=0)) < self.size:
            self.first = to_device(field, jnp.int32)
        else:
            raise ValueError(f"first must be from 0 to {self.size - 1}, not {first}.")

    @property
    def observation_space(self) -> Space:
        def widened(space: Space) -> Space:
            if isinstance(space, Discrete):
                return Discrete(space.n * self.size)
            ones = jnp.ones(self.size, space.low.dtype)
            return Box(jnp.append(space.low, 0 * ones), jnp.append(space.high, ones))

        return per_player(widened, self.problem.observation_space)

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> PyTree:
        state, field, _ = self._parts(state)

        def with_field(space: Space, seen: Array) -> Array:
            if isinstance(space, Discrete):
                return self.size * jnp.asarray(seen, jnp.int32) + field
            return jnp.append(seen, jax.nn.one_hot(field, self.size, dtype=float_dtype(self.gamma)))

        seen = self.problem.observe(key, state, action)
        return per_player(with_field, self.problem.observation_space, seen)

    @property
    def _size(self) -> int:
        return self.size

    def _first_field(self, state: Any) -> Field:
        return _as_field("first", self.first(state)) if callable(self.first) else self.first

    def _next_field(self, old: Tracked, action: Any, reached: Any) -> Field:
        return _as_field("update", self.update(old.field, old.state, action, reached))

    def _bonus(self, old: Tracked, new: Tracked) -> Float[Array, ""]:
        fields = Discrete(self.size)
        return jnp.where(fields.contains(old.field) & fields.contains(new.field), 0, jnp.nan)


@stored_as("rl.HiddenShaped")
class _HiddenShaped(_FiniteTracking, Shaped):
    """A shaped finite problem whose agents do not see its state."""

    # Equinox would otherwise generate one, as it did for the first base.
    __init__ = Shaped.__init__  # pyright: ignore[reportAssignmentType]


@stored_as("rl.FiniteShaped")
class _FiniteShaped(_HiddenShaped):
    observe = Problem.observe


@stored_as("rl.HiddenAugmented")
class _HiddenAugmented(_FiniteTracking, Augmented):
    """An augmented finite problem whose agents do not see its state."""

    __init__ = Augmented.__init__  # pyright: ignore[reportAssignmentType]


@stored_as("rl.FiniteAugmented")
class _FiniteAugmented(_HiddenAugmented):
    observe = Problem.observe


def _as_field(name: str, value: Any) -> Field:
    value = jnp.asarray(value)
    if value.shape or jnp.issubdtype(value.dtype, jnp.inexact):
        raise ValueError(f"{name} must return one integer, not {value.dtype}{list(value.shape)}.")
    return value.astype(jnp.int32)


def _by_state(problem: FiniteProblem, potential: Any) -> Float[Array, " s"]:
    if callable(potential):
        potential = jax.vmap(potential)(jnp.arange(problem.n_states, dtype=jnp.int32))
    table = as_array("potential", potential)
    if table.shape != (problem.n_states,):
        raise ValueError(
            f"potential must give one number for each of {problem.n_states} states, "
            f"not shape {table.shape}."
        )
    refuse(
        ~(abs(table) < np.inf),
        lambda at: f"The potential of {name_of('state', problem.states, at)} is {table[at]}.",
    )
    return to_device(table, float_dtype(problem.gamma))
