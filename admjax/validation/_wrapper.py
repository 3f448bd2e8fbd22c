"""A problem that shows an agent another problem, while it keeps accounts of its own."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from ..core import Problem, Step
from ..core._interfaces import Key
from ..core._pytrees import default, method, overrides


def passed_on(name: str) -> Any:
    """A property that is the wrapped problem's."""
    return property(lambda self: getattr(self.problem, name))


class Wrapper(Problem):
    """Passes on the spaces, the horizon, the masks and the terminal states."""

    problem: Any

    horizon = default(lambda self: self.problem.horizon)
    observes_start = default(lambda self: self.problem.observes_start)
    action_space = passed_on("action_space")
    observation_space = passed_on("observation_space")

    def available(self, state: Any) -> Bool[Array, " a"] | None:
        return self.problem.available(self._inner(state))

    def is_terminal(self, state: Any) -> Bool[Array, ""]:
        return self.problem.is_terminal(self._inner(state))

    def _inner(self, state: Any) -> PyTree:
        """The wrapped problem's part of a state."""
        return state


class Observed(Wrapper):
    """Passes on the observations too."""

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> PyTree:
        return self.problem.observe(key, self._inner(state), action)


def reset_noise_of(problem: Problem) -> PyTree:
    """What `starter` takes: the declared noise, or else a key."""
    return Key() if overrides(problem, Problem, "reset") else problem._initial_noise()


def noise_of(problem: Problem) -> PyTree:
    """What `mover` takes: the declared noise, or else a key."""
    return Key() if overrides(problem, Problem, "step") else problem._transition_noise()


def starter(problem: Problem, *, in_loop: bool) -> Callable[[PyTree], PyTree]:
    """The first state as a function of noise, with its tables worked out if it is for a loop."""
    if overrides(problem, Problem, "reset"):
        return problem.reset
    return problem._prepared_initial() if in_loop else method(problem, "initial")


def mover(problem: Problem, *, in_loop: bool) -> Callable[[Any, Any, PyTree], Step]:
    """A step as a function of the state, the action and noise, likewise."""
    if overrides(problem, Problem, "step"):
        return lambda state, action, key: problem.step(key, state, action)
    return problem._prepared_transition() if in_loop else method(problem, "transition")
