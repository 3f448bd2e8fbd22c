"""What `Shaped` and `Augmented` share: a finite field beside another problem's state."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..core import Problem, Step
from ..core._interfaces import Outcomes, listed_outcomes, start_distribution
from ..core._pytrees import overrides, stored_as
from ..core._simulation import FiniteWrapper, Wrapper

Field = Int[Array, ""]


@stored_as("rl.Tracked")
class Tracked(NamedTuple):
    """A wrapped problem's state, with what its wrapper remembers."""

    state: PyTree
    field: Field
    ended: Bool[Array, ""]


class Tracking(Wrapper):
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


class FiniteTracking(Tracking, FiniteWrapper):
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
