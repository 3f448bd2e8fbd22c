"""What the searches share whose nodes are histories of actions and observations."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ...core import Discrete, Problem, Step
from ...core._errors import as_count
from ...core._interfaces import Policy, Space, blank
from ...core._pytrees import overrides
from ...core._simulation import Wrapper
from ...models import DiscretePOMDP
from .._planner.beliefs import as_beliefs
from .._planner.dynamics import SearchDynamics, entry
from .._planner.planner import Planner
from .._planner.state_index import Keys, StateIndex, as_words
from .._planner.values import Values, as_policy, as_values, value_of
from .mcts import MCTS

# The most places in a table of children. A larger tree is hashed.
_MOST_LISTED = 2**22


class HistoryPlanner(Planner):
    """A planner that runs `MCTS` on histories. Its leaves and rollouts see the hidden state."""

    _: dataclasses.KW_ONLY
    simulations: int = eqx.field(static=True)
    exploration: ArrayLike | None = None
    leaf_value: Values | None = None
    rollout_policy: Policy | None = None
    action_widening: tuple[float, float] | None = eqx.field(static=True, default=None)

    def __post_init__(self) -> None:
        self.model = as_beliefs(self.model)
        super().__post_init__()
        for name, given in (("leaf_value", "utility"), ("rollout_policy", "action")):
            if hasattr(getattr(self, name), given):
                raise TypeError(
                    f"The {name} of {type(self).__name__} is of the hidden state. For one of the "
                    "belief, use MCTS."
                )
        if self.leaf_value is not None:
            hidden = _hidden(self.model.problem)
            self.leaf_value = as_values("leaf_value", self.leaf_value, hidden, ())
        if self.rollout_policy is not None:
            self.rollout_policy = as_policy("rollout_policy", self.rollout_policy)
        self.simulations = as_count("simulations", self.simulations)
        checked = self._on_histories()
        self.exploration, self.action_widening = checked.exploration, checked.action_widening

    @property
    def _branches(self) -> Space:
        """What tells apart the children of an action."""
        return self.model.problem.observation_space

    def _as_root(self, dynamics: SearchDynamics, state: PyTree) -> PyTree:
        # The search only draws from the belief, so that may hold any number of particles.
        return state

    def _on_histories(self, **options: Any) -> MCTS:
        return MCTS(
            FullyObserved(self.model.problem, self._branches, self.simulations * self.depth),
            depth=self.depth,
            simulations=self.simulations,
            exploration=self.exploration,
            leaf_value=0.0 if self.leaf_value is None else eqx.Partial(_leaf, self.leaf_value),
            rollout_policy=self.rollout_policy,
            action_widening=self.action_widening,
            **options,
        )


class History(NamedTuple):
    """A hidden state, and its history: the edge of the tree that it took, and what was seen."""

    hidden: PyTree
    edge: Int[Array, ""]
    observation: Array


class FullyObserved(Wrapper):
    """The model as rollouts see it, with the hidden state for an observation."""

    problem: Problem
    # What a history holds for an observation.
    branches: Space
    # About how many steps the search will take.
    draws: int = eqx.field(static=True)

    def __init__(self, problem: Problem, branches: Space, draws: int) -> None:
        self.problem, self.branches, self.draws = problem, branches, draws

    @property
    def observation_space(self) -> Space:
        return _hidden(self.problem).observation_space

    def reset(self, key: PRNGKeyArray) -> History:
        return self._begin(self.problem.reset(key))

    def observe(self, key: PRNGKeyArray, state: History, action: Any = None) -> PyTree:
        return state.hidden

    def _inner(self, state: History) -> PyTree:
        return state.hidden

    def _begin(self, inner: PyTree) -> History:
        return History(inner, jnp.int32(-1), blank(self.branches))

    def _move(self, state: History, action: Any, inner: Step) -> Step:
        return inner._replace(state=state._replace(hidden=inner.state))

    def _prepared_transition(self) -> Any:
        return functools.partial(self._stepped, hidden_dynamics(self.problem, self.draws))


class _HashedHistories(StateIndex):
    """Gives a row to each history, whatever the hidden state."""

    def __init__(self, dynamics: SearchDynamics, capacity: int) -> None:
        super().__init__(dynamics, capacity, timed=False)
        self._words = 2 + jax.eval_shape(as_words, dynamics.state_type.observation).size

    def find(self, keys: Keys, state: History, left: Any) -> Int[Array, ""]:
        return super().find(keys, state[1:], None)

    def take(self, keys: Keys, row: Array, state: History, left: Any) -> Keys:
        return super().take(keys, row, state[1:], None)


class _ListedHistories:
    """The same, by a table with a place for each edge and observation. The root has row 0."""

    def __init__(self, capacity: int, edges: int, observations: int) -> None:
        self.size, self.shape = capacity, (capacity * edges + 1, observations)

    def empty(self) -> Int[Array, "edge observation"]:
        return jnp.zeros(self.shape, jnp.int32)

    def find(self, keys: Array, state: History, free: Any) -> Int[Array, ""]:
        row = entry(entry(keys, state.edge + 1), state.observation)
        return jnp.where(state.edge < 0, 0, jnp.where(row == 0, 0 if free is None else free, row))

    def take(self, keys: Array, row: Array, state: History, left: Any) -> Array:
        at = state.edge + 1, state.observation
        return lax.dynamic_update_slice(keys, row[None, None], at, allow_negative_indices=False)


def history_index(dynamics: SearchDynamics, rows: int, width: int, branches: Space) -> Any:
    """What gives rows to so many histories, each with at most `width` actions."""
    edges = 1 << (width - 1).bit_length()
    if isinstance(branches, Discrete) and rows * edges * branches.n <= _MOST_LISTED:
        return _ListedHistories(rows, edges, branches.n)
    return _HashedHistories(dynamics, rows)


def hidden_dynamics(pomdp: Problem, draws: int) -> SearchDynamics:
    """How the hidden state moves, in the fastest form for about so many steps."""
    return SearchDynamics(pomdp.mdp if is_tabular(pomdp) else pomdp).prepared_for(draws)


def is_tabular(pomdp: Problem) -> TypeGuard[DiscretePOMDP]:
    """Whether the model moves and is seen by its tables alone."""
    methods = "step", "transition", "observe"
    return isinstance(pomdp, DiscretePOMDP) and not overrides(pomdp, DiscretePOMDP, *methods)


def _hidden(pomdp: Problem) -> Problem:
    """The problem whose tables are by hidden state."""
    return pomdp.mdp if isinstance(pomdp, DiscretePOMDP) else pomdp


def _leaf(values: Any, state: History) -> Float[Array, ""]:
    return value_of("leaf_value", values, state.hidden, float, ())
