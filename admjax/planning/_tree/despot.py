"""Determinized sparse tree search (DESPOT): the observations that fixed scenarios give."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.arrays import largest
from ..._numerics.bins import paired_sums_by_index
from ..._numerics.random.threefry import to_key
from ..._numerics.xla.backend import backend_of
from ...core._errors import as_count, refuse_large
from ...core._interfaces import Key, draw
from ...core._iteration import Status
from ...core._pytrees import as_function
from ...core._simulation import substreams
from ...models import DiscretePOMDP
from ...models._checks import as_array
from .._planner.beliefs import as_alphas, as_beliefs
from .._planner.dynamics import SearchDynamics, after, entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Planner, Root, greedy
from .._planner.values import Values, as_values
from .observations import grouped, never_recur, reads_reals

Flag = Bool[Array, ""]

_MOST_STEPS = 1e10


class DeterminizedSparseTreeSearch(Planner):
    """The best policy for a few scenarios, drawn beforehand (book, section 22.6).

    A scenario is a state from the belief and the noise of every later step. Scenarios that have
    given the same observations form a node, and must take the same action. The work is
    `scenarios * actions**depth`, whatever the number of observations. The value is biased upwards,
    and tends to that of `ForwardSearch` as `scenarios` grows. It is differentiable in the rewards.
    Real readings that never recur would reveal the scenario, so they are an error.

    Args:
        model: Any problem with discrete actions and observations that recur, or a filter of one.
        depth: How many steps to look ahead.
        scenarios: How many to draw.
        leaf_value: A number or a function of the hidden state. If that gives a vector, the entries
            are alpha vectors: a node takes the best of their means. For a `DiscretePOMDP` it may be
            an array of alpha vectors, or anything with `alphas`.
    """

    _: dataclasses.KW_ONLY
    scenarios: int = eqx.field(static=True)
    leaf_value: Values = 0.0

    def __post_init__(self) -> None:
        self.model = as_beliefs(self.model)
        super().__post_init__()
        self._require_discrete()
        self.scenarios = as_count("scenarios", self.scenarios)
        self.leaf_value = _as_leaf(self.leaf_value, self.model.problem)

        dynamics, levels = SearchDynamics(self.model.problem), self._levels
        what = f"{self.scenarios:,} scenarios of depth {levels}, with {dynamics.space.n} actions,"
        digits = math.log10(self.scenarios) + levels * math.log10(max(dynamics.space.n, 2))
        if digits > math.log10(_MOST_STEPS):
            raise ValueError(
                f"{what} take over 1e+{int(digits)} steps, past the limit of {_MOST_STEPS:.0e}. "
                "Lower depth or scenarios, or use POMCP."
            )
        each = dynamics.state_bytes + dynamics.noise_bytes + 32
        refuse_large(what, self.scenarios * levels * each, "Lower scenarios.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        Q, unique = _Search(self, root).run()
        return greedy(Q), Status.start().unless_decided(unique, Failure.REAL_READINGS)


class _Search:
    """One search, while it is traced.

    All scenarios follow each sequence of actions together. A node is known by its first scenario,
    where its values are kept as sums over its scenarios. With each value comes whether the
    readings below it never recur.
    """

    def __init__(self, planner: DeterminizedSparseTreeSearch, root: Root) -> None:
        self.planner, self.root, self.count = planner, root, planner.scenarios
        self.levels, self.pomdp = planner._levels, planner.model.problem
        draws = self.count * len(root.allowed) ** self.levels
        self.dynamics = SearchDynamics(self.pomdp).prepared_for(draws)
        self.move = jax.vmap(self.dynamics.step, (0, None, 0, None))
        self.drawing, moving, observing = (entry(substreams(root.stream, 3), i) for i in range(3))
        self.noise = self.dynamics.draw(moving, self.levels, self.count)
        self.keys = draw(Key((self.levels, self.count)), observing, 0, float)

    def run(self) -> tuple[Float[Array, " a"], Flag]:
        """The root's action values."""
        filter, count = self.planner.model.filter, self.count
        states = filter._sample(to_key(self.drawing), self.root.state, count, stratified=True)
        states = self.dynamics.typed(states)
        ended = jax.vmap(self.dynamics.is_terminal)(states)
        sums, unique = self._action_sums(states, ended, jnp.zeros(count, jnp.int32), 0)
        Q = jnp.where(self.root.allowed, sums[:, 0] / count, -jnp.inf)
        return Q, (unique & self.root.allowed).any()

    def _action_sums(
        self, states: PyTree, ended: Bool[Array, " m"], nodes: Int[Array, " m"], level: int
    ) -> tuple[Float[Array, "a m"], Bool[Array, " a"]]:
        """The return of each action at each node, summed over its scenarios."""
        noise, keys = entry((self.noise, self.keys), level)
        left = after(self.root.left, level)

        def sums(action: Array) -> tuple[Float[Array, " m"], Flag]:
            reached, rewards, ends = self.move(states, action, noise, left)
            seen = jax.vmap(self.pomdp.observe, (0, 0, None))(keys, reached, action)
            ends |= ended
            later, unique = self._node_sums(reached, ends, grouped(nodes, ends, seen), level + 1)
            if reads_reals(self.pomdp) and self._chooses_at(level + 1, entry(reached, 0)):
                unique |= never_recur(seen, nodes, ~ends)
            returns = jnp.where(ended, 0, rewards) + self.dynamics.gamma * later
            return paired_sums_by_index(nodes, returns, self.count), unique

        actions = jnp.arange(len(self.root.allowed), dtype=jnp.int32)
        # The upper levels take one action at a time, which bounds the memory.
        fits = self.count * len(actions) ** (self.levels - level) <= backend_of().block_size
        return jax.vmap(sums)(actions) if fits else lax.map(sums, actions)

    def _node_sums(
        self, states: PyTree, ended: Bool[Array, " m"], nodes: Int[Array, " m"], level: int
    ) -> tuple[Float[Array, " m"], Flag]:
        """The value of each node, summed likewise, and 0 at every other scenario."""
        if level == self.levels:
            leaves = jnp.where(ended[:, None], 0, jax.vmap(self._leaf)(states))
            return largest(paired_sums_by_index(nodes, leaves, self.count), 1), jnp.bool_(False)
        allowed = jax.vmap(self.dynamics.available)(states).T
        sums, unique = self._action_sums(states, ended, nodes, level)
        best = largest(jnp.where(allowed, sums, -jnp.inf), 0)
        return jnp.where((nodes == jnp.arange(self.count)) & ~ended, best, 0), unique.any()

    def _chooses_at(self, level: int, state: PyTree) -> bool:
        """Whether a node at this level picks an action or an alpha vector."""
        return level < self.levels or len(self._leaf(state)) > 1

    def _leaf(self, state: PyTree) -> Float[Array, " n"]:
        given: Any = self.planner.leaf_value
        value = given(state) if callable(given) else given[..., state] if given.ndim else given
        value = jnp.atleast_1d(jnp.asarray(value, self.dynamics.dtype))
        if value.ndim > 1:
            raise ValueError(f"leaf_value must return a number or a vector, not {value.shape}.")
        return value


def _as_leaf(given: Any, pomdp: Any) -> Any:
    if isinstance(pomdp, DiscretePOMDP):
        given = getattr(given, "alphas", given)
    if hasattr(given, "utility"):
        raise TypeError(f"leaf_value needs alpha vectors, which {type(given).__name__} lacks.")
    if callable(given):
        return as_function("leaf_value", given)
    if isinstance(pomdp, DiscretePOMDP) and as_array("leaf_value", given).ndim:
        return as_alphas("leaf_value", given, pomdp)
    return as_values("leaf_value", given, pomdp, ())
