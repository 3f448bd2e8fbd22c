"""Tree search over histories, in which each node gathers weighted particles."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from ..._numerics.control import select
from ...core._interfaces import blank
from .._planner.dynamics import entry, repeated, with_entry
from .particle_lists import ParticleLists
from .tree import Place, Progress
from .weighted import Turn, WeightedPlanner, WeightedSimulations

# The logarithm of the largest weight. Any number of these add up within float32.
_HEAVIEST = 60.0


class _Gathered(NamedTuple):
    lists: ParticleLists
    # Each row's observation, and its log likelihood for the state that gave it. That state has a
    # weight of 1, which keeps the others in range however sharp the sensor is.
    observations: Array
    log_likelihoods: Float[Array, " row"]


class _Trail(NamedTuple):
    """The particle that a descent brings to each level below the root."""

    rows: Int[Array, " level"]
    states: PyTree
    weights: Float[Array, " level"]


class _Simulations(WeightedSimulations):
    def _no_particles(self, rows: int) -> tuple[_Gathered, _Trail]:
        state, dtype = self.root.state.hidden, self.dynamics.dtype
        lists, zero = ParticleLists.empty(rows, self.draws, state, dtype), jnp.zeros((), dtype)
        gathered = _Gathered(lists, *repeated((blank(self.pomdp.observation_space), zero), rows))
        return gathered, repeated(_Trail(jnp.int32(0), state, zero), self.levels)

    def _take(self, now: Progress, at: Place, turn: Turn, carried: Any) -> tuple[Place, Array, Any]:
        gathered, state = now.tree.store.particles, at.state.hidden
        position = self._spread(turn.scenario, jnp.where(turn.is_first, turn.branch, turn.visits))
        if self.children is not None:
            # The particle that has just arrived is not in the list yet.
            total = gathered.lists.total(at.row)
            weight = position * (total + entry(carried.weights, jnp.maximum(at.level - 1, 0)))
            state = select(weight < total, gathered.lists.at_weight(at.row, weight), state)
        state = select(at.level == 0, self._root_state(position), state)
        step = self._moved(turn, turn.visits, state)
        reward = step.reward + self._gain(turn, state, step)
        if self.children is None:
            seen = self._observed(turn, turn.visits, step.state)
            return self._reached(now, turn, step, seen), reward, carried

        at = self._reached(now, turn, step, turn.branch)
        seen, first_fit = entry(gathered[1:], at.row)
        weight = jnp.exp(jnp.minimum(self._fit(turn, step.state, seen) - first_fit, _HEAVIEST))
        weight = jnp.where(at.ended | (entry(now.tree.choices, at.row) < 0), 0, weight)
        trail = with_entry(carried, turn.level, _Trail(at.row, step.state, weight))
        return at, jnp.where(jnp.isnan(weight), jnp.nan, reward), trail

    def _record(self, now: Progress, turn: Turn, carried: Any, row: Array) -> tuple[Progress, Any]:
        gathered, state = now.tree.store.particles, now.place.state.hidden
        if self.children is None:
            return now, gathered

        def add(level: Array, lists: ParticleLists) -> ParticleLists:
            at, state, weight = entry(carried, level)
            place, is_new = now.first_draw + level, at == row
            return lists.added(at, place, state, jnp.where(is_new, 1, weight), is_new)

        lists = lax.fori_loop(jnp.int32(0), now.place.level, add, gathered.lists)
        seen = self._observed(turn, turn.branch, state)
        fit = self._fit(turn, state, seen)
        fit = jnp.where(jnp.isfinite(fit), fit, jnp.nan)
        return now, _Gathered(lists, *with_entry(gathered[1:], row, (seen, fit)))

    def _fit(self, turn: Turn, state: PyTree, seen: Array) -> Float[Array, ""]:
        fit = self.pomdp.observation_log_prob(state, turn.action, seen)
        if jnp.shape(fit):
            raise ValueError(f"observation_log_prob must be one number, not {jnp.shape(fit)}.")
        return jnp.asarray(fit, self.dynamics.dtype)


class POMCPOW(WeightedPlanner):
    """Tree search for real observations, by weighted particles (Sunberg and Kochenderfer, 2018).

    A simulation follows one state from the belief, as in `POMCP`. An action that was taken `n`
    times has `k n**alpha` children, rounded up, each for an observation `o` that was drawn. The
    next state `s'` joins one of them with the weight `O(o | a, s')`, and the simulation goes on
    from a state drawn by weight from all that the child has gathered.

    It takes untried actions first, and then the one with the largest `Q + c sqrt(N) / N(a)`, where
    `N` counts visits. `Q` is the mean reward plus `gamma` times the mean value of the children,
    and a child is worth its best `Q`. The paper averages returns instead, which charges a good
    action for the exploration below it.

    Args:
        model: A problem with `observation_log_prob`, or a filter of one. The filter tracks the
            belief between searches. Unless an exact one applies, it has 10,000 particles.
        depth: The most steps in a simulation.
        simulations: How many to run.
        exploration: The constant `c`, in units of value. By default it is a twentieth of the range
            of the action values so far, and each first action is sure of an even part of a tenth
            of the simulations.
        leaf_value: A number, a table `U[s]` or a function of the hidden state. By default it is
            what the steps up to `depth` would earn if the state were seen. That is exact for a
            `DiscretePOMDP`, and otherwise estimated on 256 states that random walks reach.
        rollout_policy: If given, it goes on from a new history to `depth`, seeing the state, and
            `leaf_value` is 0 by default.
        observation_widening: The pair `(k, alpha)`; by default `(0.5, 0.4)`. Unless it is given,
            up to 16 discrete observations each have a child of their own.
        action_widening: The same for the actions drawn from a `Box`; by default `(3, 0.25)`. The
            plan takes the most visited of these `candidates`.
        proposal: The policy that draws them, which is shown a state drawn from the node's belief;
            by default `RandomPolicy`.

    Example:
        >>> import jax, jax.numpy as jnp, admjax as adm
        >>> dark = adm.problems.light_dark()
        >>> search = adm.planning.POMCPOW(dark, depth=20, simulations=5000)
        >>> here_or_there = adm.filters.Particles(jnp.array([0, 1]))
        >>> dark.actions[search.plan(jax.random.key(0), here_or_there).action]
        10
    """

    _simulations = _Simulations

    @property
    def _held_states(self) -> int:
        return self.simulations * self._levels
