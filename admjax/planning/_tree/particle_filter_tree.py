"""Tree search over beliefs, each a small particle filter's."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import select
from ...core import Step
from ...core._errors import as_count
from ...core._interfaces import Key
from ...filters import Particle, Particles
from .._planner.dynamics import entry, repeated, with_entry
from .._planner.planner import Root
from .tree import Place, Progress
from .weighted import RESAMPLING, ROOT_STATES, Turn, WeightedPlanner, WeightedSimulations

# How many of a new belief's particles share in its gain of leaf value.
_VALUED = 16


class _Simulations(WeightedSimulations):
    """A descent only reads the tree. Its last step alone moves and weighs a whole belief."""

    def __init__(self, planner: Any, root: Root) -> None:
        super().__init__(planner, root)
        self.count = planner.particles
        self.filter = Particle(self.pomdp, particles=self.count)

    def _no_particles(self, rows: int) -> tuple[PyTree, PyTree]:
        belief = repeated(self.root.state.hidden, self.count)
        # Each row has its belief, and the mean reward of the step that led to it.
        return repeated((belief, jnp.zeros((), self.dynamics.dtype)), rows), belief

    def _take(self, now: Progress, at: Place, turn: Turn, carried: Any) -> tuple[Place, Array, Any]:
        beliefs, rewards = now.tree.store.particles
        belief = entry(beliefs, at.row)
        if self.children is not None:
            stays = Step(at.state.hidden, jnp.zeros(()), jnp.bool_(False))
            at = self._reached(now, turn, stays, turn.branch)
            return at, entry(rewards, at.row), belief

        source = self._source(turn)
        state = entry(self._parents(turn, belief), source)
        step = self._moved(turn, turn.branch, state, source)
        at = self._reached(now, turn, step, self._observed(turn, turn.branch, step.state))
        # The root's belief is finer than the particles that made the child.
        own = step.reward + self._gain(turn, state, step)
        return at, jnp.where(turn.level == 0, own, entry(rewards, at.row)), belief

    def _record(self, now: Progress, turn: Turn, carried: Any, row: Array) -> tuple[Progress, Any]:
        end, source, particles = now.place, self._source(turn), jnp.arange(self.count)
        move = jax.vmap(self._moved, (None, None, 0, 0))
        parents = self._parents(turn, carried)
        states, rewards, ended = steps = move(turn, turn.branch, parents, particles)
        state, _, has_ended = entry(steps, source)
        reward = rewards.mean() + self._mean_gain(turn, parents, steps)
        # A child is the belief given that the episode goes on.
        moved = Particles(states, jnp.where(ended & ~has_ended, -jnp.inf, 0).astype(reward.dtype))
        seen = self._observed(turn, turn.branch, state)
        key = self._noise(Key(), turn.scenario, turn.branch, RESAMPLING)
        belief, log_likelihood = self.filter._correct(key, moved, turn.action, seen)
        reward = jnp.where(has_ended | jnp.isfinite(log_likelihood), reward, jnp.nan)

        end = end._replace(state=end.state._replace(hidden=state), ended=has_ended)
        path = now.path._replace(rewards=with_entry(now.path.rewards, turn.level, reward))
        stored = with_entry(now.tree.store.particles, row, (belief.states, reward))
        return now._replace(place=end, path=path), stored

    def _mean_gain(self, turn: Turn, parents: PyTree, steps: Step) -> Float[Array, ""]:
        """The gain in leaf value of a few particles, evenly spaced from the source."""
        count = min(self.count, _VALUED)
        spaced = self._source(turn) + jnp.arange(count, dtype=jnp.int32) * self.count // count
        gains = lax.map(
            lambda i: self._gain(turn, *entry((parents, steps), i)), spaced % self.count
        )
        return gains.mean()

    def _source(self, turn: Turn) -> Array:
        """The particle that gives a branch its observation."""
        return (self._spread(turn.scenario, turn.branch) * self.count).astype(jnp.int32)

    def _parents(self, turn: Turn, belief: PyTree) -> PyTree:
        """A node's particles. The root has others for each branch, so their errors average out."""
        offset = self._spread(turn.scenario, turn.branch) * self.count % 1
        spaced = (jnp.arange(self.count) + offset) * (ROOT_STATES / self.count)
        drawn = jnp.minimum(spaced.astype(jnp.int32), ROOT_STATES - 1)
        return select(turn.level == 0, jax.tree.map(lambda x: take(x, drawn), self.states), belief)


class ParticleFilterTree(WeightedPlanner):
    """Tree search over particle beliefs, known as PFT-DPW (Sunberg and Kochenderfer, 2018).

    Each node holds a belief of a few `particles`. An action that was taken `n` times has
    `k n**alpha` children, rounded up. To make one, the search moves every particle, draws an
    observation from one of them, and weighs and resamples them all as `filters.Particle` does.
    The step pays the particles' mean reward. So a simulation costs more than one of `POMCPOW`, and
    is less noisy. Actions are chosen and valued as they are there.

    Args:
        model: A problem with `observation_log_prob`, or a filter of one. The filter tracks the
            belief between searches. Unless an exact one applies, it has 10,000 particles.
        depth: The most steps in a simulation.
        simulations: How many to run. Each adds at most one belief.
        particles: How many states each belief in the tree holds. Below the root, a state that is
            less likely than one in so many may be missed.
        exploration: As in `POMCPOW`.
        leaf_value: As in `POMCPOW`. A new belief takes its mean over up to 16 particles.
        rollout_policy: As in `POMCPOW`. It starts from the particle that gave the observation.
        observation_widening: The pair `(k, alpha)`, as in `POMCPOW`.
        action_widening: As in `POMCPOW`.
        proposal: As in `POMCPOW`.

    Example:
        >>> import admjax as adm
        >>> dark = adm.problems.light_dark()
        >>> search = adm.planning.ParticleFilterTree(dark, depth=20, simulations=2000)
        >>> search.particles, search.model.filter.particles
        (64, 10000)
    """

    _: dataclasses.KW_ONLY
    particles: int = eqx.field(static=True, default=64)

    _simulations = _Simulations

    def __post_init__(self) -> None:
        self.particles = as_count("particles", self.particles)
        super().__post_init__()

    @property
    def _held_states(self) -> int:
        return self.simulations * self.particles
