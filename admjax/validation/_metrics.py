"""Counting something other than the reward (book, section 14.1)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._numerics.arrays import float_dtype, to_device
from ..core import FiniteProblem, Problem, Step
from ..core._errors import as_count, as_real
from ..core._interfaces import Lattice, Outcomes, require_problem
from ..core._pytrees import as_function, overrides, stored_as
from ..core._simulation import FiniteWrapper, Wrapper, lists_outcomes, outcomes_of
from ..models._checks import Table, as_array


@stored_as("validation.Measured")
class Measured(Wrapper):
    """What `with_metric` returns."""

    problem: Any
    step_metric: Callable[..., ArrayLike] | None
    final_metric: Callable[..., ArrayLike] | None
    gamma: Float[Array, ""]
    horizon: int | None = eqx.field(static=True)

    observe = Problem.observe
    outcomes = property(lambda self: self._outcomes if lists_outcomes(self.problem) else None)

    def final_reward(self, state: Any) -> Float[Array, ""]:
        return self._measure("final", self.final_metric, state)

    def _move(self, state: Any, action: Any, inner: Step) -> Step:
        counted = jnp.where(self.is_terminal(state), 0, self._count(state, action, inner))
        # A problem reports a step that is not valid by its reward.
        return inner._replace(reward=jnp.where(jnp.isfinite(inner.reward), counted, jnp.nan))

    def _outcomes(self, state: Any, action: Any) -> tuple[Array, PyTree, Array]:
        probs, reached, rewards = outcomes_of(self.problem, state, action)
        steps = Step(reached, rewards, jax.vmap(self.is_terminal)(reached))
        return probs, reached, jax.vmap(lambda step: self._count(state, action, step))(steps)

    def _count(self, state: Any, action: Any, step: Step) -> Float[Array, ""]:
        final = jnp.where(step.terminated, self.final_reward(step.state), 0)
        counted = self._measure("step", self.step_metric, state, action, step.state)
        return counted + self.gamma * final

    def _measure(self, name: str, metric: Any, *arguments: Any) -> Float[Array, ""]:
        amount = jnp.asarray(0 if metric is None else metric(*arguments), self.gamma.dtype)
        if amount.shape:
            raise ValueError(
                f"{name} must return one number, not an array of shape {amount.shape}."
            )
        return amount


@stored_as("validation.HiddenMeasured")
class _HiddenMeasured(Measured):
    """The same for a problem that hides its state."""

    observe = Wrapper.observe


@stored_as("validation.FiniteMeasured")
class _FiniteMeasured(Measured, FiniteWrapper):
    """The same for a problem that lists its outcomes."""

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        return self._outcomes(state, action)

    def _lattice(self) -> Lattice | None:
        lattice = self.problem._lattice()
        nothing = jnp.zeros((), self.gamma.dtype) if self.step_metric is None else None
        return lattice and lattice._replace(rewards=nothing)


def with_metric(
    problem: Problem,
    *,
    step: Callable[[Any, Any, Any], ArrayLike] | Table | None = None,
    final: Callable[[Any], ArrayLike] | Table | None = None,
    gamma: ArrayLike = 1.0,
    horizon: int | None = None,
) -> Any:
    """The same problem with an additive metric in place of its reward (book, section 14.1).

    A policy's value is then the expected sum of the metric, and for a `final` that is true or
    false, a probability. `evaluate` gives it exactly and differentiably if the problem is finite.
    A bare function is traced on every call.

    Args:
        problem: Any problem.
        step: `(state, action, next_state) -> number`, counted at every step. For a finite problem
            it may be a table by `[s]`, `[s, a]` or `[s, a, s']`.
        final: `state -> number` or a table by `[s]`, counted when a step reaches a terminal state
            or the horizon. An episode that starts in a terminal state counts nothing.
        gamma: The metric's own discount.
        horizon: The number of steps; by default the problem's own.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> flat = adm.validation.with_metric(drone, final=lambda state: state == 1, horizon=2)
        >>> round(float(adm.evaluate(flat, [0, 0]).value), 4)
        0.64
    """
    require_problem(problem)
    if step is None and final is None:
        raise ValueError("Give a metric: step=, final= or both.")
    metrics = []
    for name, metric in {"step": step, "final": final}.items():
        if metric is not None and not callable(metric):
            metric = _MetricTable(_as_table(name, metric, problem))
        metrics.append(None if metric is None else as_function(name, metric))
    discount = to_device(as_real("gamma", gamma, least=0, most=1), float_dtype(problem.gamma))
    horizon = problem.horizon if horizon is None else as_count("horizon", horizon)
    kind = _FiniteMeasured if isinstance(problem, FiniteProblem) else Measured
    kind = _HiddenMeasured if overrides(problem, Problem, "observe") else kind
    return kind(problem, *metrics, discount, horizon)  # pyright: ignore[reportCallIssue]


def _as_table(name: str, given: Any, problem: Problem) -> Array:
    if not isinstance(problem, FiniteProblem):
        raise TypeError(f"{name} must be a function, as only a FiniteProblem takes a table.")
    table, full = as_array(name, given), (problem.n_states, problem.n_actions, problem.n_states)
    shapes = [full[:axes] for axes in ((1, 2, 3) if name == "step" else (1,))]
    if table.shape not in shapes:
        raise ValueError(
            f"{name} must be a function or a table of shape {' or '.join(map(str, shapes))}, "
            f"not an array of shape {table.shape}."
        )
    return to_device(table, float_dtype(problem.gamma))


@stored_as("validation.MetricTable")
class _MetricTable(eqx.Module):
    table: Array

    def __call__(self, *index: Array) -> Array:
        return self.table[index[: self.table.ndim]]
