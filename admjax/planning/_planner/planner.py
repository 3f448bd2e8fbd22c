"""What all planners share: their answer, their checks, and how they act as agents."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype, is_traced, largest
from ..._numerics.random.threefry import Words, key_words
from ..._numerics.ties import first_best
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, Discrete, FiniteProblem, Spec, Transition
from ...core._errors import as_count
from ...core._interfaces import Available, require_problem
from ...core._iteration import CONVERGED, Status
from ...core._pytrees import stored_as, summary
from ...core._simulation import StepsLeft, has_outcomes, lists_outcomes
from ...filters import Filter
from ...filters._interface import Memory, Tracker, outline
from ...models import DiscretePOMDP
from ...models._checks import as_flags
from ...models._continuous import StateSpace
from .beliefs import BeliefMDP, as_beliefs
from .dynamics import SearchDynamics
from .failures import Failure, describe
from .values import Values, as_values, value_of


class Plan(eqx.Module):
    """What a search found. Fields that a planner does not give are `None`.

    Attributes:
        action: The action to take now. Ties, up to rounding, go to the lowest.
        value: The search's estimate of that action's value; 0 at a terminal state.
        Q: The estimate for each discrete action, or each of the `candidates`. It is minus infinity
            for one that is unavailable, or that the search did not try or ruled out.
        standard_error: Of each entry of `Q`, from `RolloutLookahead`.
        nodes: How many states `BranchAndBound` visited, with the root and the leaves.
        visits: How often `MCTS` took each action from this state.
        candidates: The actions that `MCTS` drew from a `Box`.
        sequence: The actions that `MPC` means to take, of which `action` is the first.
        error_bound: How far the optimum may lie above the `value` of `GapHeuristicSearch`, if the
            bounds that it was given hold.
        simulations: How many `GapHeuristicSearch` or `LabeledHeuristicSearch` ran.
        converged: Whether either met its tolerance.
    """

    action: Array
    value: Float[Array, ""]
    Q: Float[Array, " a"] | None
    standard_error: Float[Array, " a"] | None = None
    nodes: Int[Array, ""] | None = None
    visits: Int[Array, " a"] | None = None
    candidates: Float[Array, " a *shape"] | None = None
    sequence: Array | None = None
    error_bound: Float[Array, ""] | None = None
    simulations: Int[Array, ""] | None = None
    converged: Bool[Array, ""] | None = None

    __repr__ = summary


class Root(NamedTuple):
    """Where a search starts. `allowed` is `None` for a `Box` of actions.

    A search that is `idle` is for a step past an episode's end, so its plan will be discarded.
    """

    stream: Words
    state: PyTree
    allowed: Any
    left: StepsLeft
    idle: Any = False


@stored_as("planning.Clock")
class _Clock(NamedTuple):
    """An agent's memory on a problem that has a horizon."""

    horizon: Int[Array, ""]
    left: Int[Array, ""]


class Planner(Agent):
    """The base of the planners: an agent that searches its own `model` before every action.

    The problem that it runs on may differ from the model, but must show it the model's states.
    It looks no further than `depth`, the model's horizon or the end of the episode.

    Given a POMDP or a filter for a model, it searches over beliefs: `plan` takes a belief for the
    state, and the agent tracks one from its observations.
    """

    # A problem or a filter is given. With a hidden state, what is kept is a `BeliefMDP`.
    model: Any
    _: dataclasses.KW_ONLY
    depth: int = eqx.field(static=True)

    def __post_init__(self) -> None:
        if isinstance(self.model, Filter | DiscretePOMDP | StateSpace):
            self.model = as_beliefs(self.model)
        require_problem(self.model)
        self.depth = as_count("depth", self.depth)

    def plan(
        self,
        key: PRNGKeyArray,
        state: PyTree,
        *,
        available: ArrayLike | Sequence[bool] | None = None,
        steps_left: ArrayLike | None = None,
    ) -> Plan:
        """Search from `state`. The answer depends on the arguments alone.

        Args:
            key: The source of all randomness.
            state: A state of the model, or the belief for a POMDP.
            available: Narrows the model's actions in this state.
            steps_left: How many steps the episode still has. Defaults to the model's horizon.

        Raises:
            RuntimeError: If the search meets a value that is not finite or a model that is not
                valid, also under `jit` and `vmap`.
        """
        return self._checked_plan(key, state, available, steps_left, np.False_)

    def _checked_plan(
        self, key: PRNGKeyArray, state: PyTree, available: Any, left: Any, idle: Any
    ) -> Plan:
        if isinstance(self.model, BeliefMDP):
            state = self.model.filter._as_belief(state)
        state = jax.tree.map(_as_array, state)
        labels = self.model.states if isinstance(self.model, FiniteProblem) else range(0)
        is_index = len(labels) and isinstance(state, np.ndarray) and state.shape == ()
        if is_index and not 0 <= state < len(labels):
            raise ValueError(f"state {state} is outside 0 to {len(labels) - 1}.")
        if left is not None and not is_traced(left):
            left = np.int32(as_count("steps_left", left))
        if available is not None and not isinstance(self.model.action_space, Discrete):
            raise ValueError("available is for Discrete actions; a Box has no mask.")
        mask = None if available is None else as_flags("available", available, np.shape(available))
        plan, status = _plan(self, key, state, mask, left, idle)
        status = status._replace(details={"state": state})
        status.raise_if_failed(functools.partial(describe, type(self).__name__, labels))
        return plan

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        spaces = {"action": (self.model.action_space, spec.action_space)}
        if isinstance(self.model, FiniteProblem):
            spaces["state"] = Discrete(self.model.n_states), spec.observation_space
        for name, pair in spaces.items():
            own, met = (outline(space, name) for space in pair)
            if own != met:
                raise ValueError(f"The planner's model has {own}, but the problem shows it {met}.")
        clock = None if spec.horizon is None else _Clock(*[jnp.int32(spec.horizon)] * 2)
        return Memory(self._tracker and self._tracker.init(key, spec), clock)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        tracked, clock = memory or (None, None)
        tracked = self._tracker and self._tracker.begin(key, tracked, observation)
        return Memory(tracked, clock and clock._replace(left=clock.horizon))

    def act(
        self, key: PRNGKeyArray, memory: PyTree, observation: PyTree, available: Available
    ) -> tuple[Array, PyTree]:
        parts: Any = memory or (None, None)
        tracked, clock = parts
        # A loop may take idle steps past the end, and discard them.
        left = clock and jnp.maximum(clock.left, 1)
        state = self._tracker.belief(tracked) if self._tracker else observation
        idle = tracked.has_ended if self._tracker else np.False_
        action = self._checked_plan(key, state, available, left, idle).action
        return action, memory and Memory(tracked, clock and clock._replace(left=left - 1))

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        if self._tracker is None:
            return memory
        return memory._replace(tracked=self._tracker.update(key, memory.tracked, transition))

    def policy(self, memory: PyTree) -> Agent:
        # Frozen, it would no longer follow its belief.
        return self if self._tracker else super().policy(memory)

    @property
    def _tracker(self) -> Any:
        return Tracker(self.model.filter) if isinstance(self.model, BeliefMDP) else None

    @property
    def _levels(self) -> int:
        """The most steps that a search looks ahead."""
        return min(self.depth, self.model.horizon or self.depth)

    @abc.abstractmethod
    def _search(self, root: Root) -> tuple[Plan, Status]:
        """The plan from a state that is not terminal, and its failure, if any."""

    def _as_root(self, dynamics: SearchDynamics, state: PyTree) -> PyTree:
        return dynamics.as_state(state)

    def _require_discrete(self) -> None:
        if not isinstance(self.model.action_space, Discrete):
            raise TypeError(
                f"{type(self).__name__} needs Discrete actions. For a Box, use MCTS or MPC."
            )

    def _require_outcomes(self) -> None:
        self._require_discrete()
        if not has_outcomes(self.model):
            raise TypeError(
                f"{type(self).__name__} needs a model with outcomes(state, action), which "
                f"{type(self.model).__name__} lacks. SparseSampling and MCTS need only its steps."
            )
        if not lists_outcomes(self.model):
            raise TypeError(
                f"A step of {type(self.model).__name__} can end the episode, so it must define "
                f"is_terminal(state) for {type(self).__name__} to know which outcomes do."
            )


class LeafPlanner(Planner):
    """A planner that takes `leaf_value` for the worth of the states where it stops looking."""

    _: dataclasses.KW_ONLY
    leaf_value: Values = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.leaf_value = as_values("leaf_value", self.leaf_value, self.model, ())

    def _leaf(self, state: PyTree) -> Float[Array, ""]:
        return value_of("leaf_value", self.leaf_value, state, float_dtype(self.model.gamma), ())


def greedy(Q: Float[Array, " a"], **details: Any) -> Plan:
    """The plan that takes the lowest of the best actions."""
    return Plan(first_best(Q), largest(Q), Q, **details)


@filter_jit
def _plan(
    planner: Planner,
    key: PRNGKeyArray,
    state: PyTree,
    available: Available,
    left: StepsLeft,
    idle: Bool[Array, ""],
) -> tuple[Plan, Status]:
    dynamics, horizon = SearchDynamics(planner.model), planner.model.horizon
    state = planner._as_root(dynamics, state)
    if left is not None and (left.shape or not jnp.issubdtype(left.dtype, jnp.integer)):
        raise ValueError(f"steps_left must be one integer, not {left.dtype}{list(left.shape)}.")
    if left is not None or horizon is not None:
        left = jnp.min(jnp.array([n for n in (left, horizon) if n is not None], jnp.int32))

    terminal, allowed = dynamics.is_terminal(state), None
    if isinstance(dynamics.space, Discrete):
        allowed = dynamics.available(state)
        if available is not None and available.shape != allowed.shape:
            raise ValueError(f"available must have shape {allowed.shape}, not {available.shape}.")
        offered = True if available is None else available
        allowed = (allowed | terminal & ~(allowed & offered).any()) & offered

    checks = {
        Failure.BAD_STATE: dynamics.n_states is None or (state >= 0) & (state < dynamics.n_states),
        Failure.BAD_BELIEF: not planner._tracker or planner._tracker.filter._can_start(state),
        Failure.BAD_GAMMA: (dynamics.gamma >= 0) & (dynamics.gamma <= 1),
        Failure.NO_STEPS: left is None or left >= 1,
        Failure.NO_ACTION: allowed is None or allowed.any() | terminal,
    }
    # The search must end even where a check has failed.
    left = None if left is None else jnp.maximum(left, 1)
    state = state if dynamics.n_states is None else jnp.clip(state, 0, dynamics.n_states - 1)
    plan, found = planner._search(Root(key_words(key), state, allowed, left, idle))
    status = Status.start()
    for failure, passed in checks.items():
        status = status.unless_decided(jnp.logical_not(passed), failure)
    status = (
        status.unless_decided(terminal, CONVERGED)
        .or_else(found)
        .unless_decided(plan.value == -jnp.inf, Failure.DEAD_END)
        .unless_decided(~jnp.isfinite(plan.value), Failure.NOT_FINITE)
    )

    plan = dataclasses.replace(plan, value=jnp.where(terminal, 0, plan.value))
    if allowed is not None and plan.Q is not None:
        action = jnp.where(terminal, allowed.argmax().astype(jnp.int32), plan.action)
        Q = jnp.where(terminal & allowed, 0, plan.Q)
        plan = dataclasses.replace(plan, action=action, Q=Q)
    return plan, status


def _as_array(part: Any) -> Any:
    """Python numbers would be compiled in as constants."""
    if isinstance(part, jax.Array):
        return part
    array = np.asarray(part)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"A state is made of numbers, not {part!r}. For a label, give its index.")
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and (array.astype(held) != array).any():
        raise ValueError(f"The state {part!r} is outside the range of {held}.")
    return array
