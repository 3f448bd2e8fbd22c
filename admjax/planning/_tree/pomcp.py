"""Monte Carlo tree search over histories."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ..._numerics.random.threefry import to_key
from ..._numerics.xla.batching import in_turn
from ...core import Discrete, Problem, Step
from ...core._errors import as_count
from ...core._interfaces import Key, Policy, Space, blank, choice_noise, draw
from ...core._iteration import Status
from ...core._pytrees import overrides
from ...core._simulation import Wrapper, substreams
from ...models import DiscretePOMDP
from .._planner.beliefs import BeliefMDP, as_beliefs
from .._planner.dynamics import SearchDynamics, after, entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Planner, Root
from .._planner.state_index import Keys, StateIndex, as_words
from .._planner.values import Values, as_policy, as_values, value_of
from .mcts import MCTS, Simulations
from .observations import never_recur, reads_reals
from .tree import Path, Place, Progress

# The most places in a table of children. A larger tree is hashed.
_MOST_LISTED = 2**22


class POMCP(Planner):
    """Monte Carlo tree search over histories of actions and observations (book, section 22.5).

    Each simulation draws a state from the belief, and goes on as in `MCTS`, with statistics kept by
    history. It only ever simulates the model, and runs no filter within the search. Real readings
    that never recur would leave the tree one step deep, so they are an error: use `MCTS` for those.

    Args:
        model: Any problem, or a filter of one. The filter tracks the belief between searches.
        depth: The most steps in a simulation.
        simulations: How many to run.
        exploration: The constant `c`, in units of value. By default it is half the range of the
            returns so far.
        leaf_value: A number, a table `U[s]` or a function of the hidden state.
        rollout_policy: If given, it goes on from a new history to `depth`, seeing the state.
        action_widening: Limits the actions drawn from a `Box`, as in `MCTS`.

    Example:
        >>> import jax, admjax as adm
        >>> tiger = adm.problems.tiger()
        >>> search = adm.planning.POMCP(tiger, depth=3, simulations=1000)
        >>> tiger.actions[search.plan(jax.random.key(0), tiger.start).action]
        'listen'
    """

    model: BeliefMDP
    _: dataclasses.KW_ONLY
    simulations: int = eqx.field(static=True)
    exploration: ArrayLike | None = None
    leaf_value: Values = 0.0
    rollout_policy: Policy | None = None
    action_widening: tuple[float, float] | None = eqx.field(static=True, default=None)

    def __post_init__(self) -> None:
        self.model = as_beliefs(self.model)
        super().__post_init__()
        for name, given in (("leaf_value", "utility"), ("rollout_policy", "action")):
            if hasattr(getattr(self, name), given):
                raise TypeError(
                    f"POMCP keeps no beliefs in its tree, so its {name} is of the hidden state. "
                    "For one of the belief, use MCTS."
                )
        self.leaf_value = as_values("leaf_value", self.leaf_value, _hidden(self.model.problem), ())
        if self.rollout_policy is not None:
            self.rollout_policy = as_policy("rollout_policy", self.rollout_policy)
        checked = self._on_histories()
        self.simulations, self.exploration = checked.simulations, checked.exploration
        self.action_widening = checked.action_widening

    def _on_histories(self) -> MCTS:
        draws = as_count("simulations", self.simulations) * self.depth
        return MCTS(
            _FullyObserved(self.model.problem, draws),
            depth=self.depth,
            simulations=self.simulations,
            exploration=self.exploration,
            leaf_value=eqx.Partial(_leaf, self.leaf_value),
            rollout_policy=self.rollout_policy,
            action_widening=self.action_widening,
        )

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(lambda: _Simulations(self, root).checked_run())


class _History(NamedTuple):
    """A hidden state, and its history: the edge of the tree that it took, and what was seen."""

    hidden: PyTree
    edge: Int[Array, ""]
    observation: Array


class _FullyObserved(Wrapper):
    """The model as rollouts see it, with the hidden state for an observation."""

    problem: Problem
    # About how many steps the search will take.
    draws: int = eqx.field(static=True)

    def __init__(self, problem: Problem, draws: int = 0) -> None:
        self.problem, self.draws = problem, draws

    @property
    def observation_space(self) -> Space:
        return _hidden(self.problem).observation_space

    def reset(self, key: PRNGKeyArray) -> _History:
        return self._begin(self.problem.reset(key))

    def observe(self, key: PRNGKeyArray, state: _History, action: Any = None) -> PyTree:
        return state.hidden

    def _inner(self, state: _History) -> PyTree:
        return state.hidden

    def _begin(self, inner: PyTree) -> _History:
        return _History(inner, jnp.int32(-1), blank(self.problem.observation_space))

    def _move(self, state: _History, action: Any, inner: Step) -> Step:
        return inner._replace(state=state._replace(hidden=inner.state))

    def _prepared_transition(self) -> Any:
        moving = self.problem.mdp if _is_tabular(self.problem) else self.problem
        return functools.partial(self._stepped, SearchDynamics(moving).prepared_for(self.draws))


class _HashedHistories(StateIndex):
    """Gives a row to each history, whatever the hidden state."""

    def __init__(self, dynamics: SearchDynamics, capacity: int) -> None:
        super().__init__(dynamics, capacity, timed=False)
        self._words = 2 + jax.eval_shape(as_words, dynamics.state_type.observation).size

    def find(self, keys: Keys, state: _History, left: Any) -> Int[Array, ""]:
        return super().find(keys, state[1:], None)

    def take(self, keys: Keys, row: Array, state: _History, left: Any) -> Keys:
        return super().take(keys, row, state[1:], None)


class _ListedHistories:
    """The same, by a table with a place for each edge and observation. The root has row 0."""

    def __init__(self, capacity: int, edges: int, observations: int) -> None:
        self.size, self.shape = capacity, (capacity * edges + 1, observations)

    def empty(self) -> Int[Array, "edge observation"]:
        return jnp.zeros(self.shape, jnp.int32)

    def find(self, keys: Array, state: _History, free: Any) -> Int[Array, ""]:
        row = entry(entry(keys, state.edge + 1), state.observation)
        return jnp.where(state.edge < 0, 0, jnp.where(row == 0, 0 if free is None else free, row))

    def take(self, keys: Array, row: Array, state: _History, left: Any) -> Array:
        at = state.edge + 1, state.observation
        return lax.dynamic_update_slice(keys, row[None, None], at, allow_negative_indices=False)


class _Simulations(Simulations):
    """A search in which each simulation has a first state of its own, and nodes are histories."""

    def __init__(self, planner: POMCP, root: Root) -> None:
        inner, self.pomdp = planner._on_histories(), planner.model.problem
        drawing, observing, moving = (entry(substreams(root.stream, 3), i) for i in range(3))
        states = planner.model.filter._sample(to_key(drawing), root.state, inner.simulations, False)
        self.states = SearchDynamics(self.pomdp).typed(states)
        self.at_root = _FullyObserved(self.pomdp)._begin
        first = self.at_root(entry(self.states, 0))
        super().__init__(inner, root._replace(stream=moving, state=first))

        rows, space = inner.simulations + 1, self.pomdp.observation_space
        edges = 1 << (self.width - 1).bit_length()
        if isinstance(space, Discrete) and rows * edges * space.n <= _MOST_LISTED:
            self.index: Any = _ListedHistories(rows, edges, space.n)
        else:
            self.index = _HashedHistories(self.dynamics, rows)
        # With a key for each step, the cipher would take most of a small model's time.
        declared = Key(self.draws)
        if _is_tabular(self.pomdp):
            declared = choice_noise(self.pomdp.n_observations, self.draws)
        self.sensor_noise = draw(declared, observing, 0, self.dynamics.dtype)

    def checked_run(self) -> tuple[Plan, Status]:
        """The plan, and whether its readings kept the tree from growing."""
        tree, unique = self.grow_tree(), False
        if reads_reals(self.pomdp):
            keys: Any = tree.keys
            met_once = tree.visits.sum(1) == 0
            unique = never_recur(keys[:, 2:], keys[:, 1], keys[:, 0] != 0, met_once)
        return self.plan(tree), Status.start().unless_decided(unique, Failure.REAL_READINGS)

    def _descend(self, now: Progress, floor: Array) -> tuple[Place, Path]:
        state = self.at_root(entry(self.states, now.first_draw // self.levels))
        return super()._descend(now._replace(place=now.place._replace(state=state)), floor)

    def _successor(
        self, now: Progress, at: Place, choice: Array, edge: Array
    ) -> tuple[Step, Array]:
        action, left = self._action(at, choice), after(self.root.left, at.level)
        moving, observing = entry((self.noise, self.sensor_noise), now.first_draw + at.level)
        state, reward, ended = self.dynamics.step(at.state, action, moving, left)
        seen = self._observed(observing, state.hidden, action)
        state = _History(state.hidden, edge, seen.astype(state.observation.dtype))
        # A simulation adds at most one node, so its number gives a free row.
        row = self.index.find(now.tree.keys, state, now.first_draw // self.levels + 1)
        return Step(state, reward, ended), row

    def _observed(self, noise: Array, state: PyTree, action: Array) -> Array:
        if _is_tabular(self.pomdp):
            return sampling.pick(entry(entry(self.pomdp.O, action), state), noise)
        return jnp.asarray(self.pomdp.observe(noise, state, action))


def _is_tabular(pomdp: Problem) -> TypeGuard[DiscretePOMDP]:
    """Whether the model moves and is seen by its tables alone."""
    methods = "step", "transition", "observe"
    return isinstance(pomdp, DiscretePOMDP) and not overrides(pomdp, DiscretePOMDP, *methods)


def _hidden(pomdp: Problem) -> Problem:
    """The problem whose tables are by hidden state."""
    return pomdp.mdp if isinstance(pomdp, DiscretePOMDP) else pomdp


def _leaf(values: Any, state: _History) -> Float[Array, ""]:
    return value_of("leaf_value", values, state.hidden, float, ())
