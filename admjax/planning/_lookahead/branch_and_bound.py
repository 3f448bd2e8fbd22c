"""Forward search that skips the actions which cannot win."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics.arrays import to_device
from ..._numerics.control import select
from ..._numerics.ties import first_best, least_tied
from ..._numerics.xla.batching import in_turn
from ...core._errors import as_count, refuse_large
from ...core._iteration import Status
from .._planner.dynamics import SearchDynamics, after, entry, repeated, with_entry
from .._planner.failures import Failure
from .._planner.planner import LeafPlanner, Plan, Root, greedy
from .._planner.values import Values, as_values, exceeds, value_of


class BranchAndBound(LeafPlanner):
    """Forward search that skips actions whose upper bound cannot win (book, section 9.4).

    Actions are tried depth first, by falling bound. The action and value are those of
    `ForwardSearch`, provided that `upper_bound` is never below that search's values. This holds
    if `leaf_value <= U* <= upper_bound`. A bound that is seen to be too low is an error.

    Args:
        model: A problem with discrete actions and `outcomes(state, action)`.
        depth: How many steps to look ahead.
        leaf_value: The lower bound: a number, a table `U[s]` or a function `state -> value`.
        upper_bound: Likewise, or a bound for each action: a table `Q[s, a]` or a function that
            gives its rows.
        max_nodes: A search that would visit more states is an error.

    Example:
        >>> import jax, admjax as adm
        >>> mdp = adm.problems.hex_world()
        >>> bound = adm.planning.optimistic_bound(mdp)
        >>> search = adm.planning.BranchAndBound(mdp, depth=3, upper_bound=bound)
        >>> round(float(search.plan(jax.random.key(0), 8).value), 3)
        3.754
    """

    _: dataclasses.KW_ONLY
    upper_bound: Values
    max_nodes: ArrayLike = 10**8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_outcomes()
        dynamics = SearchDynamics(self.model)
        shapes = (), (dynamics.space.n,)
        self.upper_bound = as_values("upper_bound", self.upper_bound, self.model, *shapes)
        self.max_nodes = to_device(as_count("max_nodes", self.max_nodes), np.int32)
        held = (self._levels + dynamics.space.n) * dynamics.n_outcomes
        size = held * (dynamics.state_bytes + 16)
        refuse_large(f"A search of depth {self._levels:,}", size, "Lower depth.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(lambda: _Search(self, root).run())


class _Frame(NamedTuple):
    """A state on the path from the root, and the action that is being valued there."""

    state: PyTree
    # The bound of each action that is still to be tried, and minus infinity for the others.
    bounds: Float[Array, " a"]
    Q: Float[Array, " a"]
    action: Int[Array, ""]
    bound: Float[Array, ""]
    children: PyTree
    # What each child's value will count for in `Q[action]`, and 0 once it has.
    weights: Float[Array, " k"]


class _Progress(NamedTuple):
    level: Int[Array, ""]
    stack: _Frame
    nodes: Int[Array, ""]
    exceeded: Bool[Array, ""]


class _Search:
    """One search, while it is traced. Its stack is explicit, so depth costs no compilation."""

    def __init__(self, planner: BranchAndBound, root: Root) -> None:
        self.planner, self.root, self.dynamics = planner, root, SearchDynamics(planner.model)

    def run(self) -> tuple[Plan, Status]:
        first = self._frame(self.root.state, self.root.allowed, 0)
        children = self.dynamics.children(self.root.state, self.root.allowed, self.root.left)
        bounds = jax.vmap(jax.vmap(lambda state: self._bound(state).max()))(children.states)
        self.size = self.dynamics.size(children, bounds)[first.bounds.argmax()]
        stack = repeated(first, self.planner._levels)
        most = jnp.asarray(self.planner.max_nodes).astype(jnp.uint32)
        last = lax.while_loop(
            lambda at: (at.level >= 0) & (at.nodes <= most) & ~at.exceeded,
            self._advance,
            _Progress(jnp.int32(0), stack, jnp.uint32(1), jnp.bool_(False)),
        )
        status = Status.start().unless_decided(last.exceeded, Failure.BAD_BOUND)
        plan = greedy(last.stack.Q[0], nodes=last.nodes.astype(jnp.int32))
        return plan, status.unless_decided(last.nodes > most, Failure.MAX_NODES)

    def _advance(self, at: _Progress) -> _Progress:
        frame = entry(at.stack, at.level)
        waiting, best = frame.weights != 0, frame.Q.max()
        wanted = frame.bounds > best
        # At the root a tie matters too, if it would go to a lower action.
        lower = jnp.arange(len(wanted)) < first_best(frame.Q)
        ties = (frame.bounds >= least_tied(best)) & (frame.bounds > -jnp.inf)
        wanted |= (at.level == 0) & lower & ties

        def enter_child() -> _Progress:
            state = entry(frame.children, waiting.argmax())
            child = self._frame(state, self.dynamics.available(state), at.level + 1)
            return at._replace(level=at.level + 1, stack=with_entry(at.stack, at.level + 1, child))

        def try_action() -> _Progress:
            action = lax.argmax(jnp.where(wanted, frame.bounds, -jnp.inf), 0, jnp.int32)
            tried, count = self._with_action(frame, action, at.level)
            return at._replace(stack=with_entry(at.stack, at.level, tried), nodes=at.nodes + count)

        def leave() -> _Progress:
            above = jnp.maximum(at.level - 1, 0)
            parent = entry(at.stack, above)
            child = (parent.weights != 0).argmax()
            Q = parent.Q.at[parent.action].add(parent.weights[child] * best)
            credited = parent._replace(Q=Q, weights=parent.weights.at[child].set(0))
            parent = select(at.level > 0, credited, parent)
            return at._replace(level=at.level - 1, stack=with_entry(at.stack, above, parent))

        move = jnp.where(waiting.any(), 0, jnp.where(wanted.any(), 1, 2))
        exceeded = ~waiting.any() & exceeds(frame.Q[frame.action], frame.bound, self.size)
        return lax.switch(move, [enter_child, try_action, leave])._replace(exceeded=exceeded)

    def _bound(self, state: PyTree) -> Array:
        dtype, shapes = self.dynamics.dtype, ((), self.root.allowed.shape)
        return value_of("upper_bound", self.planner.upper_bound, state, dtype, *shapes)

    def _frame(self, state: PyTree, allowed: Array, level: ArrayLike) -> _Frame:
        dynamics, bound = self.dynamics, self._bound
        children = dynamics.children(state, allowed, after(self.root.left, level))
        if (bounds := bound(state)).shape == ():
            bounds = dynamics.backup(children, jax.vmap(jax.vmap(bound))(children.states))
        bounds = jnp.where(allowed, bounds, -jnp.inf)
        # A NaN would lose every comparison. In `Q` it reaches the root, and is reported.
        Q = jnp.where(jnp.isnan(bounds), bounds, -jnp.inf)
        states, weights = entry(children.states, 0), jnp.zeros_like(children.probs[0])
        no_bound = jnp.full_like(bounds[0], jnp.inf)
        return _Frame(state, bounds, Q, jnp.int32(0), no_bound, states, weights)

    def _with_action(self, frame: _Frame, action: Array, level: Array) -> tuple[_Frame, Array]:
        """The frame with all of an action's value but its inner children's, and their count."""
        dynamics, leaf, left = self.dynamics, self.planner._leaf, after(self.root.left, level)
        children = dynamics.children_by(frame.state, action, jnp.bool_(True), left)
        at_bottom = level == self.planner._levels - 1
        zeros = jnp.zeros_like(children.probs)
        leaves = lax.cond(at_bottom, lambda: jax.vmap(leaf)(children.states), lambda: zeros)
        return _Frame(
            frame.state,
            frame.bounds.at[action].set(-jnp.inf),
            frame.Q.at[action].set(dynamics.backup(children, leaves)),
            action,
            frame.bounds[action],
            children.states,
            jnp.where(at_bottom | children.ended, 0, dynamics.gamma * children.probs),
        ), (children.probs != 0).sum(dtype=jnp.uint32)
