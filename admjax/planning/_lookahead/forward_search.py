"""Searches of the whole tree to a fixed depth, over listed outcomes or over samples."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from ..._numerics.arrays import largest
from ..._numerics.random.threefry import Words
from ..._numerics.xla.batching import in_any_member
from ...core._errors import as_count
from .._planner.dynamics import (
    Children,
    Dynamics,
    StepsLeft,
    after,
    block_size,
    refuse_large,
    repeated,
    substreams,
)
from .._planner.planner import Fault, LeafPlanner, Plan, Root, greedy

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
        dynamics = Dynamics(self.model)
        if self._sweeping_work(dynamics) > _MOST_LEAVES:
            _refuse_large_tree(dynamics, dynamics.n_outcomes, self._levels, "Lower depth.")

    def _search(self, root: Root) -> tuple[Plan, Fault]:
        dynamics = Dynamics(self.model)
        leaf, width = functools.partial(self._leaf, dynamics), dynamics.n_outcomes
        if math.log10(self._sweeping_work(dynamics)) < _digits(dynamics, width, self._levels):
            return greedy(_by_sweeps(dynamics, leaf, root, self._levels)), Fault.NONE

        def expand(state: PyTree, allowed: Array, left: StepsLeft, _: Words) -> Children:
            return dynamics.children(state, allowed, left)

        return greedy(_by_tree(dynamics, expand, width, leaf, root, self._levels)), Fault.NONE

    def _sweeping_work(self, dynamics: Dynamics) -> float:
        states = dynamics.n_states or math.inf
        return states * dynamics.space.n * dynamics.n_outcomes * self._levels


class SparseSampling(LeafPlanner):
    """Forward search over a few sampled outcomes of each action (book, section 9.5).

    Its work, `(actions * samples)**depth`, does not depend on the number of states. The value is
    biased upwards, and tends to that of `ForwardSearch` as `samples` grows.

    Args:
        model: A problem with discrete actions.
        depth: How many steps to look ahead.
        samples: How many outcomes to draw for each action in each state.
        leaf_value: A number, a table `U[s]` or a function `state -> value`.

    Example:
        >>> import jax, admjax as adm
        >>> search = adm.planning.SparseSampling(adm.problems.hex_world(), depth=2, samples=8)
        >>> int(search.plan(jax.random.key(0), 15).action)
        5
    """

    _: dataclasses.KW_ONLY
    samples: int = eqx.field(static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_discrete()
        self.samples = as_count("samples", self.samples)
        remedy = "Lower depth or samples, or use MCTS."
        _refuse_large_tree(Dynamics(self.model), self.samples, self._levels, remedy)

    def _search(self, root: Root) -> tuple[Plan, Fault]:
        shape = len(root.allowed), self.samples
        dynamics = Dynamics(self.model, draws=math.prod(shape) ** self._levels)
        move = jax.vmap(jax.vmap(dynamics.sampler(), (None, 0, 0, None)), (None, 0, 0, None))

        def expand(state: PyTree, allowed: Array, left: StepsLeft, stream: Words) -> Children:
            actions = jnp.indices(shape, jnp.int32)[0]
            states, rewards, ended = move(state, actions, dynamics.draw(stream, *shape), left)
            used = jnp.broadcast_to(allowed[:, None], shape)
            probs = used.astype(dynamics.dtype) / self.samples
            rewards = jnp.where(used, rewards, 0)
            return Children(probs, states, rewards, ended, allowed)

        leaf = functools.partial(self._leaf, dynamics)
        Q = _by_tree(dynamics, expand, self.samples, leaf, root, self._levels)
        return greedy(Q), Fault.NONE


def _by_tree(
    dynamics: Dynamics,
    expand: _Expand,
    width: int,
    leaf: Callable[[PyTree], Array],
    root: Root,
    depth: int,
) -> Float[Array, " a"]:
    """The root's action values. Each level is traced once.

    The upper levels take one child at a time, which bounds the memory. Below them a subtree is
    expanded a level at a time.
    """
    branching = len(root.allowed) * width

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
            below = jax.vmap(leaf)(states)
        elif branching ** (depth - level) <= block_size():
            below = values(states, streams)
        else:
            needed = (children.probs != 0) & ~children.ended
            below = lax.map(value_if_needed, (needed.ravel(), (states, streams)))
        return dynamics.backup(children, below.reshape(children.probs.shape))

    return action_values(*repeated((root.state, root.allowed, root.stream), 1), level=0)[0]


def _by_sweeps(
    dynamics: Dynamics, leaf: Callable[[PyTree], Array], root: Root, depth: int
) -> Float[Array, " a"]:
    """The same values on a finite model, from the bottom level up for all states at once."""

    def action_values(U: Array, state: Array, allowed: Array, left: StepsLeft) -> Array:
        children = dynamics.children(state, allowed, left)
        return dynamics.backup(children, U[children.states])

    def sweep(done: Array, U: Array) -> Array:
        left = after(root.left, depth - 1 - done)
        return dynamics.for_all_states(
            lambda state: largest(action_values(U, state, dynamics.available(state), left))
        )

    U = lax.fori_loop(0, depth - 1, sweep, dynamics.for_all_states(leaf))
    return action_values(U, root.state, root.allowed, root.left)


def _digits(dynamics: Dynamics, width: int, depth: int) -> float:
    """The base-10 logarithm of a tree's leaves. A chain counts as binary, to bound its depth."""
    return depth * math.log10(max(dynamics.space.n * width, 2))


def _refuse_large_tree(dynamics: Dynamics, width: int, depth: int, remedy: str) -> None:
    digits = _digits(dynamics, width, depth)
    tree = f"A tree of depth {depth}, with {dynamics.space.n} actions of {width} outcomes,"
    if digits > math.log10(_MOST_LEAVES):
        raise ValueError(
            f"{tree} is too large: it has up to {10 ** (digits % 1):.2g}e+{int(digits)} leaves, "
            f"past the limit of {_MOST_LEAVES:.0e}. {remedy}"
        )
    held = max(dynamics.space.n * width * depth, min(int(10**digits), block_size()))
    refuse_large(tree, held * (dynamics.state_bytes + dynamics.noise_bytes + 32), remedy)
