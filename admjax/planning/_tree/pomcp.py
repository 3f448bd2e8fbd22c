"""Monte Carlo tree search over histories."""

import dataclasses
from typing import Any, NamedTuple, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ..._numerics.random.threefry import to_key
from ..._numerics.xla.batching import in_turn
from ...core import Discrete, Problem, Step
from ...core._errors import as_count
from ...core._interfaces import Key, Policy, Space, blank, choice_noise, draw
from ...core._pytrees import method, overrides
from ...models import DiscretePOMDP
from .._planner.beliefs import BeliefMDP, View, as_beliefs
from .._planner.dynamics import Dynamics, after, entry, substreams, with_entry
from .._planner.planner import Fault, Plan, Planner, Root
from .._planner.state_index import Keys, StateIndex, _bits
from .._planner.values import Values, as_policy, as_values, may_be_infinite, value_of
from .mcts import MCTS
from .observations import never_recur, reads_reals
from .simulations import Simulations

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
        self.leaf_value = as_values("leaf_value", self.leaf_value, _hidden(self.model.pomdp), ())
        if self.rollout_policy is not None:
            self.rollout_policy = as_policy("rollout_policy", self.rollout_policy)
        checked = self._on_histories()
        self.simulations, self.exploration = checked.simulations, checked.exploration
        self.action_widening = checked.action_widening

    def _on_histories(self) -> MCTS:
        return MCTS(
            _Revealed(
                self.model.pomdp, draws=as_count("simulations", self.simulations) * self.depth
            ),
            depth=self.depth,
            simulations=self.simulations,
            exploration=self.exploration,
            leaf_value=eqx.Partial(_leaf, self.leaf_value),
            rollout_policy=self.rollout_policy,
            action_widening=self.action_widening,
        )

    def _search(self, root: Root) -> tuple[Plan, Any]:
        return in_turn(_Simulations(self, root).checked_run)


class _Traced(NamedTuple):
    """A hidden state, and its history: the edge of the tree that it took, and what was seen."""

    hidden: PyTree
    edge: Int[Array, ""]
    observation: Array


class _Revealed(View):
    """The model as rollouts see it, with the hidden state for an observation."""

    pomdp: Problem
    # About how many steps the search will take.
    draws: int = eqx.field(static=True)

    def __init__(self, pomdp: Problem, draws: int = 0) -> None:
        self.pomdp, self.draws = pomdp, draws

    @property
    def observation_space(self) -> Space:
        return _hidden(self.pomdp).observation_space

    @property
    def noise(self) -> PyTree:
        return Dynamics(self.pomdp).noise

    def at_root(self, hidden: PyTree) -> _Traced:
        """A state with no history."""
        return _Traced(hidden, jnp.int32(-1), blank(self.pomdp.observation_space))

    def reset(self, key: PRNGKeyArray) -> _Traced:
        return self.at_root(self.pomdp.reset(key))

    def transition(self, state: _Traced, action: Array, noise: PyTree) -> Step:
        return self._mover(draws=0)(state, action, noise)

    def observe(self, key: PRNGKeyArray, state: _Traced, action: Any = None) -> PyTree:
        return state.hidden

    def available(self, state: _Traced) -> Bool[Array, " a"] | None:
        return self.pomdp.available(state.hidden)

    def is_terminal(self, state: _Traced) -> Bool[Array, ""]:
        return self.pomdp.is_terminal(state.hidden)

    def final_reward(self, state: _Traced) -> Float[Array, ""]:
        return method(self.pomdp, "final_reward")(state.hidden)

    def _prepared_transition(self) -> Any:
        return self._mover(self.draws)

    def _mover(self, draws: int) -> Any:
        move = Dynamics(self.pomdp.mdp if _is_plain(self.pomdp) else self.pomdp, draws).sampler()

        def transition(state: _Traced, action: Array, noise: PyTree) -> Step:
            hidden, reward, ended = move(state.hidden, action, noise, None)
            return Step(state._replace(hidden=hidden), reward, ended)

        return transition


class _HashedHistories(StateIndex):
    """Gives a row to each history, whatever the hidden state."""

    def __init__(self, dynamics: Dynamics, capacity: int) -> None:
        super().__init__(dynamics, capacity, timed=False)
        self._words = 2 + jax.eval_shape(_bits, dynamics.state_type.observation).size

    def find(self, keys: Keys, state: _Traced, left: Any) -> Int[Array, ""]:
        return super().find(keys, state[1:], None)

    def take(self, keys: Keys, row: Array, state: _Traced, left: Any) -> Keys:
        return super().take(keys, row, state[1:], None)


class _ListedHistories:
    """The same, by a table with a place for each edge and observation. The root has row 0."""

    def __init__(self, capacity: int, edges: int, observations: int) -> None:
        self.size, self.shape = capacity, (capacity * edges + 1, observations)

    def empty(self) -> Int[Array, "edge observation"]:
        return jnp.zeros(self.shape, jnp.int32)

    def find(self, keys: Array, state: _Traced, free: Any) -> Int[Array, ""]:
        row = entry(entry(keys, state.edge + 1), state.observation)
        return jnp.where(state.edge < 0, 0, jnp.where(row == 0, 0 if free is None else free, row))

    def take(self, keys: Array, row: Array, state: _Traced, left: Any) -> Array:
        at = state.edge + 1, state.observation
        return lax.dynamic_update_slice(keys, row[None, None], at, allow_negative_indices=False)


class _Simulations(Simulations):
    """A search in which each simulation has a first state of its own, and nodes are histories."""

    def __init__(self, planner: POMCP, root: Root) -> None:
        inner, self.pomdp = planner._on_histories(), planner.model.pomdp
        drawing, observing, moving = (entry(substreams(root.stream, 3), i) for i in range(3))
        states = planner.model.filter._sample(to_key(drawing), root.state, inner.simulations, False)
        self.states = Dynamics(self.pomdp).typed(states)
        self.at_root = _Revealed(self.pomdp).at_root
        super().__init__(
            inner, root._replace(stream=moving, state=self.at_root(entry(self.states, 0)))
        )

        self.rules_out &= self.looks_twice or may_be_infinite(planner.leaf_value)
        rows, edges, space = inner.simulations + 1, 1 << self.shift, self.pomdp.observation_space
        if isinstance(space, Discrete) and rows * edges * space.n <= _MOST_LISTED:
            self.index: Any = _ListedHistories(rows, edges, space.n)
        else:
            self.index = _HashedHistories(self.dynamics, rows)
        # With a key for each step, the cipher would take most of a small model's time.
        declared = Key(self.draws)
        if _is_plain(self.pomdp):
            declared = choice_noise(self.pomdp.n_observations, self.draws)
        self.sensor_noise = draw(declared, observing, 0, self.dynamics.dtype)

    def checked_run(self) -> tuple[Plan, Array]:
        """The plan, and whether its readings kept the tree from growing."""
        tree, scattered = self.grown(), False
        if reads_reals(self.pomdp):
            keys: Any = tree.keys
            met_once = self.visits(tree).sum(1) == 0
            scattered = never_recur(keys[:, 2:], keys[:, 1], keys[:, 0] != 0, met_once)
        return self.plan(tree), jnp.where(scattered, Fault.REAL_READINGS, Fault.NONE)

    def _descend(self, now: Any) -> tuple[Any, Any]:
        """Follow the choices to a new history, the episode's end or the full depth."""
        tree, number = now.tree, now.first_draw // self.levels

        def goes_on(carry: Any) -> Array:
            at = carry[0]
            return ~at.ended & (at.level < self.levels) & (entry(tree.choices, at.row) >= 0)

        def step(carry: Any) -> Any:
            at, path = carry
            choice = entry(tree.choices, at.row)
            edge, action = at.row << self.shift | choice, self._action(at.state, at.row, choice)
            moving, observing = entry((self.noise, self.sensor_noise), now.first_draw + at.level)
            state, reward, ended = self.move(
                at.state, action, moving, after(self.root.left, at.level)
            )
            seen = self._observed(observing, state.hidden, action)
            state = _Traced(state.hidden, edge, seen.astype(state.observation.dtype))
            # A simulation adds at most one node, so its number gives a free row.
            row = self.index.find(tree.keys, state, number + 1)
            path = with_entry(path, at.level, path._make((edge, reward)))
            return at._make((at.level + 1, state, row, ended)), path

        first = now.place._replace(state=self.at_root(entry(self.states, number)))
        return lax.while_loop(goes_on, step, (first, now.path))

    def _observed(self, noise: Array, state: PyTree, action: Array) -> Array:
        if _is_plain(self.pomdp):
            return sampling.pick(entry(entry(self.pomdp.O, action), state), noise)
        return jnp.asarray(self.pomdp.observe(noise, state, action))


def _is_plain(pomdp: Problem) -> TypeGuard[DiscretePOMDP]:
    """Whether the model moves and is seen by its tables alone."""
    methods = "step", "transition", "observe"
    return isinstance(pomdp, DiscretePOMDP) and not overrides(pomdp, DiscretePOMDP, *methods)


def _hidden(pomdp: Problem) -> Problem:
    """The problem whose tables are by hidden state."""
    return pomdp.mdp if isinstance(pomdp, DiscretePOMDP) else pomdp


def _leaf(values: Any, state: _Traced) -> Float[Array, ""]:
    return value_of("leaf_value", values, state.hidden, float, ())
