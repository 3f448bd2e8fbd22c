"""Forward search: the whole tree of actions and outcomes, to a fixed depth."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from ..._numerics.arrays import largest
from ..._numerics.random.threefry import Words
from ..._numerics.xla.backend import backend_of
from ..._numerics.xla.batching import in_any_member
from ...core._errors import refuse_large
from ...core._iteration import Status
from ...core._simulation import StepsLeft, substreams
from .._planner.dynamics import Children, SearchDynamics, after, repeated
from .._planner.planner import LeafPlanner, Plan, Root, greedy

_MOST_LEAVES = 1e10

# From a state, its allowed actions, the steps left and its random stream, to its children.
_Expand = Callable[[PyTree, Bool[Array, " a"], StepsLeft, Words], Children]


class ForwardSearch(LeafPlanner):
    """Expand every action and outcome to a fixed depth (book, section 9.3).

    `Q_d(s, a) = E[r + gamma max Q_{d-1}(s', .)]`, with `leaf_value` in place of `max Q_0`. The
    error of `Q` is at most `gamma**depth` times that of the leaves. The plan's values are
    differentiable. On a finite model each state is valued once per level, if that is less work
    than the tree.

    Args:
        model: A problem with discrete actions and `outcomes(state, action)`.
        depth: How many steps to look ahead.
        leaf_value: A number, a table `U[s]` or a function `state -> value`.

    Example:
        >>> import jax, admjax as adm
        >>> search = adm.planning.ForwardSearch(adm.problems.hex_world(), depth=3)
        >>> plan = search.plan(jax.random.key(0), 8)
        >>> int(plan.action), round(float(plan.value), 3)
        (5, 3.754)
    """

    def __check_init__(self) -> None:
        self._require_outcomes()
        dynamics = SearchDynamics(self.model)
        if self._sweeping_work(dynamics) > _MOST_LEAVES:
            refuse_large_tree(dynamics, dynamics.n_outcomes, self._levels, "Lower depth.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        dynamics = SearchDynamics(self.model)
        width = dynamics.n_outcomes
        if math.log10(self._sweeping_work(dynamics)) < _log_leaves(dynamics, width, self._levels):
            return greedy(_swept_values(self, dynamics, root)), Status.start()

        def expand(state: PyTree, allowed: Array, left: StepsLeft, _: Words) -> Children:
            return dynamics.children(state, allowed, left)

        return greedy(tree_values(self, dynamics, root, expand, width)), Status.start()

    def _sweeping_work(self, dynamics: SearchDynamics) -> float:
        states = dynamics.n_states or math.inf
        return states * dynamics.space.n * dynamics.n_outcomes * self._levels


def tree_values(
    planner: LeafPlanner, dynamics: SearchDynamics, root: Root, expand: _Expand, width: int
) -> Float[Array, " a"]:
    """The root's action values. Each level is traced once.

    The upper levels take one child at a time, which bounds the memory. Below them a subtree is
    expanded a level at a time.
    """
    branching, depth = len(root.allowed) * width, planner._levels

    def action_values(states: PyTree, allowed: Array, streams: Words, level: int) -> Array:
        left = after(root.left, level)
        children = jax.vmap(expand, (0, 0, None, 0))(states, allowed, left, streams)
        states = jax.tree.map(lambda part: lax.collapse(part, 0, 3), children.states)
        streams = jax.tree.map(jnp.ravel, jax.vmap(lambda s: substreams(s, branching))(streams))

        def values(states: PyTree, streams: Words) -> Array:
            allowed = jax.vmap(dynamics.available)(states)
            return largest(action_values(states, allowed, streams, level + 1), 1)

        def value_if_needed(child: tuple[Array, Any]) -> Array:
            needed, node = child
            zero = jnp.zeros((), dynamics.dtype)
            return lax.cond(
                in_any_member(needed), lambda: values(*repeated(node, 1))[0], lambda: zero
            )

        if level == depth - 1:
            below = jax.vmap(planner._leaf)(states)
        elif branching ** (depth - level) <= backend_of().block_size:
            below = values(states, streams)
        else:
            needed = (children.probs != 0) & ~children.ended
            below = lax.map(value_if_needed, (needed.ravel(), (states, streams)))
        return dynamics.backup(children, below.reshape(children.probs.shape))

    return action_values(*repeated((root.state, root.allowed, root.stream), 1), level=0)[0]


def _swept_values(planner: LeafPlanner, dynamics: SearchDynamics, root: Root) -> Float[Array, " a"]:
    """The same values on a finite model, from the bottom level up for all states at once."""

    def action_values(U: Array, state: Array, allowed: Array, left: StepsLeft) -> Array:
        children = dynamics.children(state, allowed, left)
        return dynamics.backup(children, U[children.states])

    def sweep(done: Array, U: Array) -> Array:
        left = after(root.left, planner._levels - 1 - done)
        return dynamics.for_all_states(
            lambda state: largest(action_values(U, state, dynamics.available(state), left))
        )

    U = lax.fori_loop(0, planner._levels - 1, sweep, dynamics.for_all_states(planner._leaf))
    return action_values(U, root.state, root.allowed, root.left)


def _log_leaves(dynamics: SearchDynamics, width: int, depth: int) -> float:
    """The base-10 logarithm of a tree's leaves. A chain counts as binary, to bound its depth."""
    return depth * math.log10(max(dynamics.space.n * width, 2))


def refuse_large_tree(dynamics: SearchDynamics, width: int, depth: int, remedy: str) -> None:
    """Refuse a tree with `width` children for each action, if it is too slow or too large."""
    digits = _log_leaves(dynamics, width, depth)
    tree = f"A tree of depth {depth}, with {dynamics.space.n} actions of {width} outcomes,"
    if digits > math.log10(_MOST_LEAVES):
        raise ValueError(
            f"{tree} is too large: it has up to {10 ** (digits % 1):.2g}e+{int(digits)} leaves, "
            f"past the limit of {_MOST_LEAVES:.0e}. {remedy}"
        )
    held = max(dynamics.space.n * width * depth, min(int(10**digits), backend_of().block_size))
    refuse_large(tree, held * (dynamics.state_bytes + dynamics.noise_bytes + 32), remedy)
