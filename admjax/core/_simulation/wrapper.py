"""Problems that are made from another, and pass on its interface."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._interfaces.finite import FiniteProblem, Outcomes
from .._interfaces.problem import Problem, Step
from .._pytrees.subclassing import default, method, overrides
from .dynamics import Dynamics


def _passed_on(name: str) -> Any:
    return default(lambda self: getattr(self.problem, name))


class View(Problem):
    """A problem with states of its own, and the discount, horizon and actions of `problem`."""

    problem: eqx.AbstractVar[Any]

    gamma = _passed_on("gamma")
    horizon = _passed_on("horizon")
    action_space = _passed_on("action_space")


class Wrapper(View):
    """A problem that runs `problem` and behaves as it does, but for what a subclass replaces.

    A subclass whose states hold more gives `_inner`, `_begin` and `_move`. One whose agents see the
    state as it is says so by `observe = Problem.observe`.
    """

    observation_space = _passed_on("observation_space")
    observes_start = _passed_on("observes_start")
    noise = default(lambda self: Dynamics(self.problem).noise)
    reset_noise = default(lambda self: Dynamics(self.problem).reset_noise)

    def initial(self, noise: PyTree) -> PyTree:
        return self._begin(Dynamics(self.problem).reset(noise))

    def transition(self, state: Any, action: Any, noise: PyTree) -> Step:
        return self._stepped(Dynamics(self.problem), state, action, noise)

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> PyTree:
        return self.problem.observe(key, self._inner(state), action)

    def available(self, state: Any) -> Bool[Array, " a"] | None:
        return self.problem.available(self._inner(state))

    def is_terminal(self, state: Any) -> Bool[Array, ""]:
        return self.problem.is_terminal(self._inner(state))

    def final_reward(self, state: Any) -> Float[Array, ""]:
        return method(self.problem, "final_reward")(self._inner(state))

    def _inner(self, state: Any) -> PyTree:
        """The wrapped problem's part of a state."""
        return state

    def _begin(self, inner: PyTree) -> PyTree:
        """The first state, from the wrapped problem's."""
        return inner

    def _move(self, state: Any, action: Any, inner: Step) -> Step:
        """The step from `state`, from the one that the wrapped problem took."""
        return inner

    def _stepped(self, dynamics: Dynamics, state: Any, action: Any, noise: PyTree) -> Step:
        inner = dynamics.transition(self._inner(state), action, noise)
        return self._move(state, action, Step(*inner))

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        if overrides(self, Wrapper, "initial"):
            return method(self, "initial")
        dynamics = Dynamics(self.problem).prepared(steps=False)
        return lambda noise: self._begin(dynamics.reset(noise))

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        if overrides(self, Wrapper, "transition"):
            return method(self, "transition")
        return functools.partial(self._stepped, Dynamics(self.problem).prepared(resets=False))


class FiniteWrapper(Wrapper, FiniteProblem):
    """A wrapper that passes on a finite problem's sizes, labels, start and outcomes too."""

    n_states = _passed_on("n_states")
    n_actions = _passed_on("n_actions")
    states = _passed_on("states")
    actions = _passed_on("actions")
    start = _passed_on("start")

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        return self.problem.outcomes(state, action)
