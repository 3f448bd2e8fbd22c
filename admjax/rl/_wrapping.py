"""What wrappers share: running another problem, with a finite field beside its state."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..core import FiniteProblem, Problem, Step
from ..core._interfaces import (
    Key,
    Outcomes,
    Space,
    listed_outcomes,
    require_problem,
    reward_shape,
    start_distribution,
)
from ..core._pytrees import method, overrides, stored_as

Field = Int[Array, ""]


@stored_as("rl.Tracked")
class Tracked(NamedTuple):
    """A wrapped problem's state, with what its wrapper remembers."""

    state: PyTree
    field: Field
    ended: Bool[Array, ""]


def require_one_player(problem: Any, user: str) -> None:
    """Refuse anything but a problem for one agent."""
    require_problem(problem)
    if reward_shape(problem):
        raise TypeError(f"{user} needs a problem with one player, but this is a game.")


class Wrapper(Problem):
    """A problem that runs another, keeps a finite field beside its state, and may add a bonus."""

    problem: Any

    @property
    def _size(self) -> int:
        """The number of values that the field takes."""
        return 1

    @property
    def gamma(self) -> Float[Array, ""]:
        return self.problem.gamma

    @property
    def horizon(self) -> int | None:
        return self.problem.horizon

    @property
    def observes_start(self) -> bool:
        return self.problem.observes_start

    @property
    def action_space(self) -> Space:
        return self.problem.action_space

    @property
    def noise(self) -> PyTree:
        return Key() if self._draws("step") else self.problem._transition_noise()

    @property
    def reset_noise(self) -> PyTree:
        return Key() if self._draws("reset") else self.problem._initial_noise()

    def initial(self, noise: PyTree) -> PyTree:
        return self._begin(method(self.problem, "initial"), noise)

    def transition(self, state: Any, action: Any, noise: PyTree) -> Step:
        return self._move(method(self.problem, "transition"), state, action, noise)

    def available(self, state: Any) -> Bool[Array, " a"] | None:
        return self.problem.available(self._parts(state).state)

    def is_terminal(self, state: Any) -> Bool[Array, ""]:
        return self._parts(state).ended

    def final_reward(self, state: Any) -> Float[Array, ""]:
        return method(self.problem, "final_reward")(self._parts(state).state)

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        initial = None if self._draws("reset") else self.problem._prepared_initial()
        return lambda noise: self._begin(initial, noise)

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        transition = None if self._draws("step") else self.problem._prepared_transition()
        return lambda state, action, noise: self._move(transition, state, action, noise)

    def _draws(self, name: str) -> bool:
        """Whether the wrapped problem takes a key here, in place of declared noise."""
        return overrides(self.problem, Problem, name)

    def _begin(self, initial: Any, noise: PyTree) -> PyTree:
        state = self.problem.reset(noise) if self._draws("reset") else initial(noise)
        ended = jnp.asarray(self.problem.is_terminal(state), bool)
        return self._joined(Tracked(state, self._first_field(state), ended))

    def _move(self, transition: Any, state: Any, action: Any, noise: PyTree) -> Step:
        old = self._parts(state)
        if self._draws("step"):
            step = Step(*self.problem.step(noise, old.state, action))
        else:
            step = Step(*transition(old.state, action, noise))
        return self._wrapped(old, action, step)

    def _wrapped(self, old: Tracked, action: Any, step: Step) -> Step:
        field = jnp.where(old.ended, old.field, self._next_field(old, action, step.state))
        new = Tracked(step.state, field, jnp.asarray(step.terminated, bool))
        reward = jnp.where(old.ended, 0, step.reward + self._bonus(old, new))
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


class FiniteWrapper(Wrapper, FiniteProblem):
    """A wrapper of a finite problem, on the states `size * state + field`."""

    @property
    def n_states(self) -> int:
        return self.problem.n_states * self._size

    @property
    def n_actions(self) -> int:
        return self.problem.n_actions

    @property
    def actions(self) -> Sequence[Hashable]:
        return self.problem.actions

    @property
    def states(self) -> Sequence[Hashable]:
        return self.problem.states if self._size == 1 else range(self.n_states)

    @property
    def start(self) -> Float[Array, " s"]:
        fields = jax.vmap(self._first_field)(jnp.arange(self.problem.n_states, dtype=jnp.int32))
        start = start_distribution(self.problem)[:, None]
        return jnp.where(fields[:, None] == jnp.arange(self._size)[None], start, 0).ravel()

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        old = self._parts(state)
        probs, reached, rewards = listed_outcomes(self.problem, old.state, action)
        steps = Step(reached, rewards, jax.vmap(self.problem.is_terminal)(reached))
        return probs, *jax.vmap(lambda step: self._wrapped(old, action, step)[:2])(steps)

    def _parts(self, state: Any) -> Tracked:
        state, field = (state, jnp.int32(0)) if self._size == 1 else divmod(state, self._size)
        return Tracked(state, field, jnp.asarray(self.problem.is_terminal(state), bool))

    def _joined(self, parts: Tracked) -> Int[Array, ""]:
        return parts.state if self._size == 1 else self._size * parts.state + parts.field
