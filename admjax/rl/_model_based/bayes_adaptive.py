"""Planning over what the agent will come to know, as well as over where it will be."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import take
from ..._numerics.slices import write
from ...core import Agent, Spec, Transition
from ...core._pytrees import stored_as, summary
from .._exploration import GreedyPolicy, computed_once, greedy, masked
from .._schedules import Scalar
from .._tabular import Index, Mask, Table, count_option, discount
from .base import LearnedModel, ModelBased, empty_model, with_mask, with_step

_MOST_OUTCOMES = 2_000_000


@stored_as("rl.AdaptiveMemory")
class Memory(NamedTuple):
    """The counts, each state's `Q` when it was last acted in, and the steps left in the episode."""

    model: LearnedModel
    Q: Table
    gamma: Scalar
    horizon: Int[Array, ""]
    left: Int[Array, ""]

    __repr__ = summary


class BayesAdaptive(ModelBased):
    """Plans exactly over pairs of a state and a posterior, to a fixed depth (book, section 16.5).

    It weighs what an action pays against what it teaches. With `depth` at the problem's horizon it
    is Bayes-optimal. It assumes rewards in [0, 1], and imagines future ones as 0 or 1. Histories
    with the same counts are merged, yet they multiply: past 2 million outcomes it refuses.

    Args:
        depth: The number of steps to plan.

    Example:
        >>> import jax, admjax as adm
        >>> arms = adm.DiscreteMDP([[[1], [1]]], [[0.0, 1.0]], 1, horizon=2)
        >>> result = adm.learn(arms, adm.rl.BayesAdaptive(depth=2), key=jax.random.key(0), steps=1)
        >>> round(float(result.memory.Q.max()), 3)
        1.083
    """

    depth: int = count_option("depth", 3)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        model = empty_model(self._shape(spec), spec)
        _layers(*model.visits.shape, self.depth)
        horizon = jnp.int32(spec.horizon or np.iinfo(np.int32).max)
        return Memory(model, model.rewards, discount(None, spec), horizon, horizon)

    def begin(self, key: PRNGKeyArray, memory: Memory, observation: PyTree) -> Memory:
        return memory._replace(left=memory.horizon)

    def policy(self, memory: Memory) -> Agent:
        plan = functools.partial(self._plan, memory._replace(left=memory.horizon))
        return GreedyPolicy(lax.map(plan, jnp.arange(len(memory.Q), dtype=jnp.int32)))

    def _choose(
        self, memory: Memory, state: Index, available: Mask, noise: Array
    ) -> tuple[Index, Memory]:
        memory = memory._replace(model=with_mask(memory.model, state, available))
        values = computed_once(self._plan(memory, state), state)
        memory = memory._replace(Q=write(memory.Q, (state,), values))
        return greedy(values, available, noise), memory

    def _learn(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        # Running out of time says nothing about the dynamics.
        step = step._replace(terminated=step.terminated & (memory.left > 1))
        return memory._replace(model=with_step(memory.model, step), left=memory.left - 1)

    def _plan(self, memory: Memory, root: Index) -> Float[Array, " a"]:
        """Backward induction over the layers, whose state 0 trades names with `root`."""
        n_states, n_actions = memory.Q.shape
        names = jnp.arange(n_states, dtype=jnp.int32)
        names = jnp.where(names == 0, root, jnp.where(names == root, 0, names))
        model, dtype = memory.model, memory.Q.dtype
        known = model.visits, model.visits * model.rewards, model.counts[..., names], model.mask

        later = None
        for time, layer in reversed(list(enumerate(_layers(n_states, n_actions, self.depth)))):
            visits, wins, counts, mask = (take(table, take(names, layer.state)) for table in known)
            visits = (visits + layer.visits).astype(dtype)
            Q = win = (wins + layer.wins + 1) / (visits + 2)
            if later is not None:
                onward = (counts + layer.counts + 1) / (visits[..., None] + n_states)
                lost, won = jnp.unstack(take(later.max(1), layer.children), axis=-1)
                Q += memory.gamma * (onward * (lost + win[..., None] * (won - lost))).sum(-1)
            later = masked(jnp.where(time < memory.left, Q, 0), mask)
        assert later is not None
        return later[0]


class _Layer(NamedTuple):
    """The histories of one length: where each ends, and what it adds to the counts of that state.

    Attributes:
        children: The history in the next layer, by action, next state and reward.
    """

    state: Any
    visits: Any
    wins: Any
    counts: Any = None
    children: Any = None


@functools.lru_cache(maxsize=8)
def _layers(n_states: int, n_actions: int, depth: int) -> list[_Layer]:
    """All histories from state 0, listed on the host. Each is its state and its sorted steps."""
    branches = n_actions, n_states, 2
    width, outcomes = math.prod(branches), 0
    states, steps, layers = np.zeros(1, np.int32), np.zeros((1, 0), np.int32), []
    for time in range(depth):
        history, step = np.nonzero(steps // width == states[:, None])
        action, reached, reward = np.unravel_index(steps[history, step] % width, branches)
        visits, wins = np.zeros((2, len(states), n_actions), np.int32)
        np.add.at(visits, (history, action), 1)
        np.add.at(wins, (history, action), reward)
        if time == depth - 1:
            return [*layers, _Layer(states, visits, wins)]
        if (outcomes := outcomes + len(states) * width) > _MOST_OUTCOMES:
            raise ValueError(
                f"Planning {time + 2} steps with {n_states} states and {n_actions} actions has "
                f"{outcomes} outcomes, past the limit of {_MOST_OUTCOMES}. Use depth={time + 1}."
            )
        counts = np.zeros((len(states), n_actions, n_states), np.int32)
        np.add.at(counts, (history, action, reached), 1)

        added = (states[:, None] * width + np.arange(width, dtype=np.int32)).ravel()
        longer = np.sort(np.column_stack([steps.repeat(width, 0), added]), 1)
        # The steps fix the state, as they are a walk from state 0.
        steps, first, children = np.unique(longer, True, True, axis=0)
        children = children.astype(np.int32).reshape(-1, *branches)
        layers.append(_Layer(states, visits, wins, counts, children))
        states = added[first] // 2 % n_states
    return layers
