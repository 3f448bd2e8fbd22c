"""What the searches share that widen observations, and weigh particles by them.

An action has a few children, each for one observation that was drawn. Randomness is addressed by a
scenario, which is a hash of the branches taken from the root but not of the actions. So rival
actions meet the same states and the same noise, and their differences stand out sooner.

A few children are a poor sample of where an action leads. So each reward is shaped by the leaf
value: it gains `gamma U(s') - U(s)`, and leaves are worth 0. That changes no action's true value
but by the mean of `U` at the root. All the particles then share in `U`, and the children need
only measure how far the truth lies from it.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from ..._numerics.control import select
from ..._numerics.random.threefry import Words, to_key
from ..._numerics.summation import accurate_sum
from ..._numerics.xla.batching import in_turn
from ...core import Box, Discrete, Step
from ...core._errors import refuse_large
from ...core._interfaces import Key, Policy, draw
from ...core._iteration import Status
from ...core._simulation import substreams
from ...filters._interface import take_states
from .._planner.beliefs import as_beliefs
from .._planner.dynamics import SearchDynamics, after, entry, repeated, with_entry
from .._planner.planner import Plan, Root
from .._planner.state_index import mix_bits
from .._planner.values import as_policy
from .fully_observed import Estimate, coordinates, sampled_values, tabular_values
from .histories import (
    FullyObserved,
    History,
    HistoryPlanner,
    hidden_dynamics,
    history_index,
    is_tabular,
)
from .mcts import MCTS, Simulations
from .tree import COUNT, UNSEEN, VALUE, Path, Place, Progress, Tree
from .widening import allowed_choices, as_widening, proposed_action

_OBSERVATION_WIDENING, _ACTION_WIDENING = (0.5, 0.4), (3.0, 0.25)
# Up to this many discrete observations each get a child, with no widening.
_FEW_OBSERVATIONS = 16
# A sharp reading leaves only the particles that are right, so the default filter holds many.
_FILTER_PARTICLES = 10_000
# How many states stand for the belief at the root.
ROOT_STATES = 4096
# The default constant of exploration, as a share of the range of the values.
_EXPLORATION = 0.05
# How many actions of a `Box` must be tried before their best replaces a node's leaf value.
_FIRST_ACTIONS = 8
# The uses of a draw's random numbers. Each particle moves by one of its own, from the last on.
PROPOSING, OBSERVING, RESAMPLING, MOVING = range(4)
# The golden ratio's share of a word. Its multiples are evenly spread, however many there are.
_GOLDEN = np.uint32(0x9E3779B9)


class WeightedPlanner(HistoryPlanner):
    """A planner that widens observations, and weighs particles by their likelihood."""

    _: dataclasses.KW_ONLY
    observation_widening: tuple[float, float] | None = eqx.field(static=True, default=None)
    proposal: Policy | None = None

    _simulations: ClassVar[type["WeightedSimulations"]]

    def __post_init__(self) -> None:
        self.model = as_beliefs(self.model, particles=_FILTER_PARTICLES)
        pomdp, widening = self.model.problem, self.observation_widening
        if not callable(getattr(pomdp, "observation_log_prob", None)):
            raise TypeError(
                f"{type(self).__name__} needs observation_log_prob(state, action, observation), "
                f"which {type(pomdp).__name__} lacks. POMCP needs only observe, and MCTS plans "
                "for a state that is seen."
            )
        space = pomdp.observation_space
        if widening is None and not (isinstance(space, Discrete) and space.n <= _FEW_OBSERVATIONS):
            widening = _OBSERVATION_WIDENING
        if widening is not None:
            factor, power = map(float, as_widening("observation_widening", widening))
            self.observation_widening = factor, power
        if self.action_widening is None and isinstance(pomdp.action_space, Box):
            self.action_widening = _ACTION_WIDENING
        if self.proposal is not None:
            self.proposal = as_policy("proposal", self.proposal)
        super().__post_init__()
        size = self._held_states * (SearchDynamics(pomdp).state_bytes + 16)
        refuse_large(f"A tree of {self._held_states:,} particles", size, "Lower simulations.")

    @property
    @abc.abstractmethod
    def _held_states(self) -> int:
        """The most particles in the tree."""

    @property
    def _branches(self) -> Any:
        if self.observation_widening is None:
            return super()._branches
        factor, power = self.observation_widening
        return Discrete(min(math.ceil(factor * self.simulations**power), self.simulations))

    def _on_histories(self, **options: Any) -> MCTS:
        return super()._on_histories(proposal=self.proposal, **options)

    def _search(self, root: Root) -> tuple[Plan, Status]:
        def unless_idle() -> Plan:
            search = jax.jit(lambda: self._simulations(self, root).run())
            blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), search.eval_shape())
            return lax.cond(root.idle, lambda: blank, search)

        return in_turn(unless_idle), Status.start()


class Store(NamedTuple):
    """What each row holds beside its node. A last row takes what belongs to none."""

    # How often its parent has counted it, the sum of what it gave, and the last of those.
    totals: Float[Array, "row 3"]
    # The state that its observation was drawn from.
    sources: PyTree
    particles: PyTree


class Turn(NamedTuple):
    """One step of a descent, before its outcome."""

    level: Int[Array, ""]
    row: Int[Array, ""]
    edge: Int[Array, ""]
    action: Array
    scenario: UInt32[Array, ""]
    # How often the action was taken here before, and which of its children this visit is for.
    visits: Int[Array, ""]
    branch: Int[Array, ""]
    is_first: Bool[Array, ""]


class WeightedSimulations(Simulations, abc.ABC):
    """A search over histories in which a node is worth its best action."""

    def __init__(self, planner: WeightedPlanner, root: Root) -> None:
        inner, self.pomdp = planner._on_histories(), cast(Any, planner.model.problem)
        drawing, fitting, moving = (entry(substreams(root.stream, 3), i) for i in range(3))
        self.hidden = hidden_dynamics(self.pomdp, planner._held_states)
        states = planner.model.filter._sample(to_key(drawing), root.state, ROOT_STATES, True)
        states = self.hidden.typed(states)
        # In order, evenly spaced states are a stratified sample.
        order = jnp.lexsort(jax.vmap(coordinates, out_axes=1)(states)[:3][::-1])
        self.states = take_states(states, order)
        first = cast(FullyObserved, inner.model)._begin(entry(self.states, 0))
        super().__init__(inner, root._replace(stream=moving, state=first))

        rows, branches = inner.simulations + 1, planner._branches
        self.index: Any = history_index(self.dynamics, rows, self.width, branches)
        self.scenario, self.children = moving[0], None
        if (widening := planner.observation_widening) is not None:
            visits = jnp.arange(rows, dtype=self.dynamics.dtype)
            self.children = jnp.minimum(allowed_choices(widening, visits), branches.n)

        self.estimate = self._estimate(planner, fitting)
        potentials = jax.vmap(self._potential, (0, None))(self.states, jnp.int32(0))
        self.offset, self.ordinary = accurate_sum(potentials) / ROOT_STATES, abs(potentials).mean()

    def plan(self, tree: Tree) -> Plan:
        found: Any = super().plan(tree)
        return dataclasses.replace(found, value=found.value + self.offset, Q=found.Q + self.offset)

    def _estimate(self, planner: WeightedPlanner, stream: Words) -> Estimate:
        """The leaf value of a hidden state. A rollout counts that for itself."""
        if planner.rollout_policy is not None:
            return lambda state, level: jnp.zeros(())
        if planner.leaf_value is not None:
            return lambda state, level: self.planner._leaf(self.root.state._replace(hidden=state))
        if is_tabular(self.pomdp):
            return tabular_values(self.pomdp, self.levels, self.root.left)

        def propose(state: PyTree, number: Array) -> Array:
            return self._proposed(state, stream[0], number)

        return sampled_values(
            self.hidden, self.states, propose, stream, self.levels, self.root.left
        )

    @abc.abstractmethod
    def _no_particles(self, rows: int) -> tuple[PyTree, PyTree]:
        """The particles of an empty tree, and what a descent carries at first."""

    @abc.abstractmethod
    def _take(self, now: Progress, at: Place, turn: Turn, carried: Any) -> tuple[Place, Array, Any]:
        """Where a turn leads, its reward, and what the descent carries on."""

    @abc.abstractmethod
    def _record(self, now: Progress, turn: Turn, carried: Any, row: Array) -> tuple[Progress, Any]:
        """After a descent's last turn: the progress, and the particles with a new node in `row`."""

    def _empty_store(self) -> Store:
        rows = self.index.size + 1
        particles, self.carried = self._no_particles(rows)
        totals = jnp.zeros((rows, 3), self.dynamics.dtype)
        return Store(totals, repeated(self.root.state.hidden, rows), particles)

    def _descend(self, now: Progress, floor: Array) -> Progress:
        tree = now.tree

        def goes_on(carry: tuple[Place, Any, Any, Any, Any, Array]) -> Array:
            at, choice = carry[0], carry[-1]
            return ~at.ended & (at.level < self.levels) & (choice >= 0)

        def step(carry: tuple[Place, Path, Turn, Any, Array, Array]) -> tuple[Any, ...]:
            at, path, _, carried, scenario, choice = carry
            turn = self._turn(tree, at, scenario, choice)
            at, reward, carried = self._take(now, at, turn, carried)
            path = with_entry(path, turn.level, Path(turn.edge, reward))
            scenario = mix_bits(scenario ^ mix_bits(at.state.observation.astype(jnp.uint32) + 1))
            at = at._replace(ended=at.ended | (reward < floor))
            return at, path, turn, carried, scenario, entry(tree.choices, at.row)

        choice = entry(tree.choices, now.place.row)
        shapes = jax.eval_shape(self._turn, tree, now.place, self.scenario, choice)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        first = now.place, now.path, blank, self.carried, self.scenario, choice
        end, path, turn, carried, _, choice = lax.while_loop(goes_on, step, first)
        row = jnp.where(choice == UNSEEN, end.row, self.index.size)
        now, particles = self._record(now._replace(place=end, path=path), turn, carried, row)
        sources = with_entry(tree.store.sources, row, now.place.state.hidden)
        store = tree.store._replace(sources=sources, particles=particles)
        ended = now.place.ended | (entry(now.path.rewards, turn.level) < floor)
        return now._replace(tree=tree._replace(store=store), place=now.place._replace(ended=ended))

    def _turn(self, tree: Tree, at: Place, scenario: Array, choice: Array) -> Turn:
        """The step that a node's choice stands for. The action's children take turns."""
        visits = entry(entry(tree.nodes, at.row)[COUNT], choice).astype(jnp.int32)
        branch, is_first, action = visits, jnp.bool_(True), choice
        if self.children is not None:
            held = entry(self.children, visits)
            is_first = entry(self.children, visits + 1) > held
            branch = jnp.where(is_first, held, lax.rem(visits, jnp.maximum(held, 1)))
        if self.planner.proposal is not None:
            drawn = self._root_state(self._spread(scenario, choice))
            shown = select(at.level == 0, drawn, entry(tree.store.sources, at.row))
            action = self._proposed(shown, scenario, choice)
        edge = tree.edge(at.row, choice)
        return Turn(at.level, at.row, edge, action, scenario, visits, branch, is_first)

    def _reached(self, now: Progress, turn: Turn, step: Step, branch: Array) -> Place:
        """The child on this branch. A simulation adds at most one, so its number is a free row."""
        state = History(step.state, turn.edge, branch.astype(jnp.int32))
        row = self.index.find(now.tree.keys, state, now.first_draw // self.levels + 1)
        return Place(turn.level + 1, state, row, step.terminated)

    def _moved(self, turn: Turn, number: Array, state: PyTree, particle: Any = 0) -> Step:
        """A particle's step in one of a scenario's numbered draws."""
        noise = self._noise(self.hidden.noise, turn.scenario, number, MOVING + particle)
        return self.hidden.step(state, turn.action, noise, after(self.root.left, turn.level))

    def _observed(self, turn: Turn, number: Array, state: PyTree) -> Array:
        key = self._noise(Key(), turn.scenario, number, OBSERVING)
        return jnp.asarray(self.pomdp.observe(key, state, turn.action))

    def _noise(self, declared: PyTree, scenario: Array, number: Array, use: Any) -> PyTree:
        return draw(declared, (scenario, number.astype(jnp.uint32)), use, self.dynamics.dtype)

    def _spread(self, scenario: Array, number: Array) -> Float[Array, ""]:
        """A uniform number. Those of a scenario's first few `number`s lie far apart."""
        word = scenario + number.astype(jnp.uint32) * _GOLDEN
        return (word >> 9).astype(self.dynamics.dtype) * 2.0**-23

    def _root_state(self, position: Float[Array, ""]) -> PyTree:
        return entry(self.states, (position * ROOT_STATES).astype(jnp.int32))

    def _proposed(self, state: PyTree, scenario: Array, choice: Array) -> Array:
        key = self._noise(Key(), scenario, choice, PROPOSING)
        return proposed_action(self.dynamics, self.planner.proposal, key, state)

    def _candidate(self, choice: Array) -> Array:
        state = self._root_state(self._spread(self.scenario, choice))
        return self._proposed(state, self.scenario, choice)

    def _gain(self, turn: Turn, state: PyTree, step: Step) -> Float[Array, ""]:
        """What a step adds to the leaf value of its state, and so to its reward."""
        later = jnp.where(step.terminated, 0, self._potential(step.state, turn.level + 1))
        return self.dynamics.gamma * later - self._potential(state, turn.level)

    def _potential(self, state: PyTree, level: Array) -> Float[Array, ""]:
        value = self.estimate(state, level).astype(self.dynamics.dtype)
        return jnp.where(value == -jnp.inf, 0, value)

    def _leaf(self, tree: Tree, at: Place) -> Array:
        """The rewards have counted a leaf's value, unless that marks a dead end."""
        return jnp.where(super()._leaf(tree, at) == -jnp.inf, -jnp.inf, 0)

    def _expand(self, tree: Tree, at: Place, allowed: Array | None, value: Array) -> Tree:
        totals = with_entry(tree.store.totals, at.row, jnp.stack([1, value, value]))
        tree = tree._replace(store=tree.store._replace(totals=totals))
        return super()._expand(tree, at, allowed, value)

    def _passed_up(
        self, tree: Tree, row: Array, choice: Array, value: Array
    ) -> tuple[Tree, Array, Array]:
        """Give the parent what makes each of its visits here count as this node's best `Q`."""
        Q, (count, total, _) = entry(tree.nodes, row)[VALUE], entry(tree.store.totals, row)
        best = jnp.where(jnp.inf > Q, Q, -jnp.inf).max()
        # The first few actions may all be bad, so the leaf value stands until the rest are tried.
        untried = (Q if self.planner.proposal is None else Q[:_FIRST_ACTIONS]) == jnp.inf
        new = (count + 1) * jnp.where(untried.any(), jnp.maximum(best, total / count), best)
        totals = with_entry(tree.store.totals, row, jnp.stack([count + 1, new, new - total]))
        tree, own = tree._replace(store=tree.store._replace(totals=totals)), entry(Q, choice)
        # XLA would copy the table if anything still read the old one.
        return tree, entry(totals, row)[2], jnp.where(own == -jnp.inf, value, own)

    def _scores(self, node: Float[Array, "part action"], extremes: Array) -> Float[Array, " a"]:
        counts, exploration = node[COUNT], self.planner.exploration
        if exploration is None:
            spread = extremes[0] + extremes[1]
            exploration = jnp.where(spread > 0, _EXPLORATION * spread, 1)
        return node[VALUE] + exploration * jnp.sqrt(counts.sum()) / jnp.maximum(counts, 1)
