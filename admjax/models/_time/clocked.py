"""What the models that keep a clock share."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ...core import Discrete, Problem
from ...core._interfaces import choice_noise
from ...core._pytrees import default, stored_as
from .._mdp.tabular import TabularMDP


@stored_as("models.Moment")
class Moment(NamedTuple):
    """Where an episode stands, and when.

    Attributes:
        state: The index of the state, which is all that an agent sees.
        time: The number of steps taken or, if steps have durations, their sum.
        remainder: What rounding has so far left out of that sum.
    """

    state: Int[Array, ""]
    time: Int[Array, ""] | Float[Array, ""]
    remainder: Float[Array, ""] | None = None


class Clocked(Problem):
    """A problem on the states of a table, whose own state is a `Moment`.

    It is no `FiniteProblem`, so a method that knows nothing of its clock refuses it.
    """

    _tables: TabularMDP

    reset_noise = default(lambda self: choice_noise(self.n_states))

    @property
    def states(self) -> Sequence[Hashable]:
        """A label for each state."""
        return self._tables.states

    @property
    def actions(self) -> Sequence[Hashable]:
        """A label for each action."""
        return self._tables.actions

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_actions(self) -> int:
        return len(self.actions)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.n_actions)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.n_states)

    @property
    @abc.abstractmethod
    def start(self) -> Float[Array, " s"]:
        """The distribution of the first state."""

    @property
    @abc.abstractmethod
    def terminal(self) -> Bool[Array, " s"]:
        """Which states end the episode."""

    def initial(self, noise: Float[Array, ""]) -> Moment:
        return self._at_start(sampling.pick(self.start, noise))

    def observe(self, key: PRNGKeyArray, state: Moment, action: Any = None) -> Int[Array, ""]:
        return self._moment(state).state

    @abc.abstractmethod
    def _at_start(self, state: Int[Array, ""]) -> Moment:
        """This state at time 0."""

    def _moment(self, state: Any) -> Moment:
        """A state as arrays. A user may give the pair `(index, time)`."""
        if not isinstance(state, tuple) or len(state) not in (2, 3):
            raise TypeError(
                f"A state of a {type(self).__name__} is a pair (index, time), but this method "
                "gave it an index alone. Use solve, evaluate or rollout."
            )
        zero = self._at_start(jnp.asarray(state[0], jnp.int32))
        return zero._replace(
            time=jnp.asarray(state[1], zero.time.dtype),
            remainder=state[2] if len(state) == 3 else zero.remainder,
        )

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        sample = sampling.sampler(self.start)
        return lambda noise: self._at_start(sample(noise))
