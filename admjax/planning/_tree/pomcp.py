"""Monte Carlo tree search over histories."""

import dataclasses
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._numerics.random import sampling
from ..._numerics.random.threefry import to_key
from ..._numerics.xla.batching import in_turn
from ...core import Step
from ...core._interfaces import Key, choice_noise, draw
from ...core._iteration import Status
from ...core._simulation import substreams
from .._planner.dynamics import SearchDynamics, after, entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Root
from .._planner.values import Values
from .histories import FullyObserved, History, HistoryPlanner, history_index, is_tabular
from .mcts import Simulations
from .observations import never_recur, reads_reals
from .tree import Place, Progress


class POMCP(HistoryPlanner):
    """Monte Carlo tree search over histories of actions and observations (book, section 22.5).

    Each simulation draws a state from the belief, and goes on as in `MCTS`, with statistics kept by
    history. It only ever simulates the model, and runs no filter within the search. Real readings
    that never recur would leave the tree one step deep, so they are an error. `POMCPOW` and
    `ParticleFilterTree` take those.

    Args:
        model: Any problem, or a filter of one. The filter tracks the belief between searches.
        depth: The most steps in a simulation.
        simulations: How many to run.
        exploration: The constant `c`, in units of value. The default is that of `MCTS`.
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

    _: dataclasses.KW_ONLY
    leaf_value: Values | None = 0.0

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(lambda: _Simulations(self, root).checked_run())


class _Simulations(Simulations):
    """A search in which each simulation has a first state of its own, and nodes are histories."""

    def __init__(self, planner: POMCP, root: Root) -> None:
        inner, self.pomdp = planner._on_histories(), planner.model.problem
        drawing, observing, moving = (entry(substreams(root.stream, 3), i) for i in range(3))
        states = planner.model.filter._sample(to_key(drawing), root.state, inner.simulations, False)
        self.states = SearchDynamics(self.pomdp).typed(states)
        self.at_root = cast(FullyObserved, inner.model)._begin
        first = self.at_root(entry(self.states, 0))
        super().__init__(inner, root._replace(stream=moving, state=first))

        rows = inner.simulations + 1
        self.index: Any = history_index(self.dynamics, rows, self.width, planner._branches)
        # With a key for each step, the cipher would take most of a small model's time.
        declared = Key(self.draws)
        if is_tabular(self.pomdp):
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

    def _descend(self, now: Progress, floor: Array) -> Progress:
        state = self.at_root(entry(self.states, now.first_draw // self.levels))
        return super()._descend(now._replace(place=now.place._replace(state=state)), floor)

    def _successor(
        self, now: Progress, at: Place, choice: Array, edge: Array
    ) -> tuple[Step, Array]:
        action, left = self._action(at, choice), after(self.root.left, at.level)
        moving, observing = entry((self.noise, self.sensor_noise), now.first_draw + at.level)
        state, reward, ended = self.dynamics.step(at.state, action, moving, left)
        seen = self._observed(observing, state.hidden, action)
        state = History(state.hidden, edge, seen.astype(state.observation.dtype))
        # A simulation adds at most one node, so its number gives a free row.
        row = self.index.find(now.tree.keys, state, now.first_draw // self.levels + 1)
        return Step(state, reward, ended), row

    def _observed(self, noise: Array, state: PyTree, action: Array) -> Array:
        if is_tabular(self.pomdp):
            return sampling.pick(entry(entry(self.pomdp.O, action), state), noise)
        return jnp.asarray(self.pomdp.observe(noise, state, action))
