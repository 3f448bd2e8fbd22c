"""The loops of Monte Carlo tree search.

On a CPU, the whole search is one kernel if the model allows it. If not, XLA still compiles a small
loop into one, and runs a body of at most eight operations without its scheduler. So the work is
shared evenly between a descent and an ascent that are both small, and as little as possible happens
between them: the ascent makes each state's next choice, and readies the next simulation.

Widening stores neither actions nor outcomes. Each is a fixed function of noise that was drawn up
front, so a revisit reads the same noise and arrives at the same state.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.control import run_if, select
from ..._numerics.random import sampling
from ..._numerics.random.threefry import to_key
from ..._numerics.xla.backend import backend_of
from ..._numerics.xla.one_kernel import as_one_kernel
from ...core import Spec, Uniform
from ...core._interfaces import draw
from ...core._simulation import has_outcomes
from .._lookahead.rollout_lookahead import follower
from .._planner.dynamics import Dynamics, StepsLeft, after, entry, substreams, with_entry
from .._planner.planner import Plan, Root, greedy
from .._planner.state_index import Keys, StateIndex, scrambled
from .._planner.values import may_be_infinite, value_of

if TYPE_CHECKING:
    from .mcts import MCTS

_STATE_WIDENING = 1.0, 0.25
# A node's rows. An action's value is infinite until it is tried, and minus that if it is not
# available. Its weight is its own factor in the exploration bonus.
# A long search has two more, for what rounding has lost of the count and of the value.
_COUNT, _VALUE, _WEIGHT, _LOST_COUNT, _LOST_VALUE = range(5)
_UNSEEN, _DEAD = -1, -2
# A loss is ruinous if it is this many times the size of every other return.
_RUINOUS = 1e3
_FEW_ACTIONS = 8


class _Tree(NamedTuple):
    keys: Keys
    nodes: Float[Array, "row part action"]
    # What each state's next visit will take, or `_UNSEEN`, or `_DEAD` if all is ruled out.
    choices: Int[Array, " row"]
    # The lowest return, negated, and the highest. One is NaN or infinity if anything went wrong.
    extremes: Float[Array, "2"]


class _Place(NamedTuple):
    level: Int[Array, ""]
    state: PyTree
    row: Int[Array, ""]
    ended: Bool[Array, ""]


class _Path(NamedTuple):
    # A row, shifted left, and the choice made there.
    edges: Int[Array, " level"]
    rewards: Float[Array, " level"]


class _Progress(NamedTuple):
    tree: _Tree
    place: _Place
    path: _Path
    # Where this simulation's noise begins.
    first_draw: Int[Array, ""]


class Simulations:
    """One search, while it is traced.

    A learner may give its own discount, and a `leaf` value that takes the steps left as well.
    """

    def __init__(
        self,
        planner: "MCTS",
        root: Root,
        *,
        gamma: Array | None = None,
        leaf: Callable[[PyTree, StepsLeft], Array] | None = None,
    ) -> None:
        self.planner, self.root, self.width = planner, root, planner._width
        self.shift = (self.width - 1).bit_length()
        self.levels, self.draws = planner._levels, planner.simulations * planner._levels
        self.dynamics = dynamics = Dynamics(planner.model, self.draws)
        self.index = StateIndex(dynamics, planner.simulations + 1, root.left is not None)
        self.move = dynamics.sampler()
        if gamma is not None:
            dynamics.gamma = gamma.astype(dynamics.dtype)
        own_leaf = functools.partial(planner._leaf, dynamics)
        self.leaf = leaf or (lambda state, left: own_leaf(state))
        self.follow = None
        if (policy := planner.rollout_policy) is not None:
            self.follow = follower(dynamics, self.move, policy, own_leaf, self.levels - 1)
        real = any(jnp.issubdtype(p.dtype, jnp.floating) for p in jax.tree.leaves(root.state))
        scatters = real and dynamics.noise_bytes > 0 and not has_outcomes(planner.model)
        self.state_widening = planner.state_widening or (_STATE_WIDENING if scatters else None)
        self.parts = planner._parts
        # A rollout may stray into a dead end that the search could avoid, so it proves nothing.
        self.looks_twice = self.follow is None and planner.exploration is None
        self.rules_out = self.follow is None and may_be_infinite(planner.leaf_value)
        self.rules_out |= self.looks_twice

    def run(self) -> Plan:
        """Run every simulation, and read the plan from the root."""
        return self.plan(self.grown())

    def grown(self) -> _Tree:
        """The tree after every simulation."""
        root, dtype, size = self.root, self.dynamics.dtype, self.index.size
        self.noise, streams = (
            self.dynamics.draw(root.stream, self.draws),
            substreams(root.stream, 3),
        )
        if self.state_widening is not None:
            self.picks = draw(Uniform(self.draws), entry(streams, 0), 0, dtype)
        if self.planner.proposal is not None:
            self.proposal_streams = substreams(entry(streams, 1), self.planner.simulations)
        if self.follow is not None:
            self.rollout_streams = substreams(entry(streams, 2), self.planner.simulations)

        nodes = jnp.zeros((size, self.parts, self.width), dtype)
        choices = jnp.full(size, _UNSEEN, jnp.int32)
        tree = _Tree(self.index.empty(), nodes, choices, jnp.full(2, -jnp.inf, dtype))
        row = self.index.find(tree.keys, root.state, root.left)
        self.start = _Place(jnp.int32(0), root.state, row, jnp.bool_(False))
        path = _Path(jnp.zeros(self.levels, jnp.int32), jnp.zeros(self.levels, dtype))
        first = _Progress(
            self._added(tree, self.start, root.allowed), self.start, path, jnp.int32(0)
        )

        def grow(floor: Array | float) -> _Tree:
            def simulate_all(first: _Progress) -> _Progress:
                simulate = functools.partial(self._simulate, floor)
                return lax.while_loop(lambda now: now.first_draw < self.draws, simulate, first)

            return (
                as_one_kernel(simulate_all, first)
                if backend_of().whole_loop
                else simulate_all(first)
            ).tree

        return self._without_ruin(grow, first.tree) if self.looks_twice else grow(-np.inf)

    def _without_ruin(self, grow: Callable[[Array], _Tree], empty: _Tree) -> _Tree:
        """A tree or, if it met a ruinous loss that the root can avoid, one that rules those out.

        Such a loss would swamp the means above it, and the default exploration.
        """

        def look(carry: tuple[_Tree, Array, Array]) -> tuple[_Tree, Array, Array]:
            old, floor, _ = carry
            new, is_first = grow(floor), floor == -jnp.inf
            own_floor, Q = -new.extremes[0] / _RUINOUS, abs(new.nodes[:, _VALUE])
            mixed = (abs(new.extremes[1]) < -own_floor) & ((Q > 0) & (-own_floor > Q)).any()
            size, root = abs(new.extremes).max(), entry(new.nodes, self.start.row)[_VALUE]
            avoided = (size > 0) & (size < -floor) & jnp.isfinite(root).any()
            again = is_first & mixed & jnp.isfinite(own_floor)
            return select(is_first | avoided, new, old), own_floor, again

        first = empty, jnp.full((), -jnp.inf, self.dynamics.dtype), jnp.bool_(True)
        return lax.while_loop(lambda carry: carry[2], look, first)[0]

    def visits(self, tree: _Tree) -> Int[Array, "row action"]:
        """How often each node took each action."""
        return tree.nodes[:, _COUNT::_LOST_COUNT].astype(jnp.int32).sum(1, dtype=jnp.int32)

    def plan(self, tree: _Tree) -> Plan:
        """What the root of a grown tree says."""
        root, row = self.root, self.start.row
        node, visits = entry((tree.nodes, self.visits(tree)), row)
        Q = jnp.where(visits > 0, node[_VALUE], -jnp.inf)
        if self.planner.proposal is None:
            plan = greedy(Q, visits=visits)
        else:
            choices = jnp.arange(self.width, dtype=jnp.int32)
            actions = jax.vmap(self._action, (None, None, 0))(root.state, row, choices)
            # A late candidate may lead on one lucky return.
            best = greedy(jnp.where(visits == visits.max(), Q, -jnp.inf))
            plan = Plan(actions[best.action], best.value, Q, visits=visits, candidates=actions)
        value = jnp.where((tree.extremes < jnp.inf).all(), plan.value, jnp.nan)
        return dataclasses.replace(plan, value=value)

    def _simulate(self, floor: Array | float, now: _Progress) -> _Progress:
        """One simulation. A reward or leaf value at or below `floor` is a dead end."""
        end, path = self._descend(now)
        if self.follow is None:
            value = jnp.where(end.ended, 0, self.leaf(end.state, after(self.root.left, end.level)))
            value = value.astype(self.dynamics.dtype)
        else:
            stream = entry(self.rollout_streams, now.first_draw // self.levels)
            value = self.follow(stream, end.state, end.ended, end.level, self.root.left)
        dead = jnp.bool_(False)
        if self.rules_out:
            dead = (value <= floor) | ~end.ended & (entry(now.tree.choices, end.row) == _DEAD)
        if self.looks_twice:
            ruins = (path.rewards < floor) & (jnp.arange(self.levels) < end.level)
            level = jnp.where(ruins.any(), lax.argmax(ruins, 0, jnp.int32) + 1, end.level)
            end, dead = end._replace(level=level), dead | ruins.any()

        def add(carry: tuple[_Tree, Array]) -> tuple[_Tree, Array]:
            masked = self.root.allowed is not None
            allowed = self.dynamics.available(end.state) if masked else None
            return self._added(carry[0], end, allowed), jnp.bool_(False)

        # Passing `dead` through keeps its read of the tree before the write, and so spares a copy.
        grows = ~(end.ended | dead) & (end.level < self.levels)
        tree, dead = run_if(grows, add, (now.tree, dead))
        now = _Progress(tree, end, path, now.first_draw)
        return self._ascend(self._retreat(now, dead) if self.rules_out else now, value)

    def _retreat(self, now: _Progress, dead: Any) -> _Progress:
        """Rule out an action that met a dead end, and each above it that has nowhere else to go.

        The states further up can avoid it, so the simulation ends and their means do not change.
        """

        def rule_out(carry: tuple[_Tree, Array, Array]) -> tuple[_Tree, Array, Array]:
            tree, level = carry[0], carry[1] - 1
            edge = entry(now.path.edges, level)
            row, choice = edge >> self.shift, edge & ((1 << self.shift) - 1)
            (counts, Q, *rest), taken = entry(tree.nodes, row), jnp.arange(self.width) == choice
            node = jnp.stack([counts + taken, jnp.where(taken, -jnp.inf, Q), *rest])
            nodes = with_entry(tree.nodes, row, node)
            # XLA would copy the table if anything still read the old one.
            node = entry(nodes, row)
            dead = (node[_VALUE] == -jnp.inf).all() & (row != self.start.row)
            chosen = jnp.where(dead, _DEAD, self._choose(node, tree.extremes))
            choices = with_entry(tree.choices, row, chosen)
            return tree._replace(nodes=nodes, choices=choices), level, dead

        tree = lax.while_loop(lambda c: c[2], rule_out, (now.tree, now.place.level, dead))[0]
        place = select(dead, self.start, now.place)
        return _Progress(tree, place, now.path, now.first_draw + dead * self.levels)

    def _descend(self, now: _Progress) -> tuple[_Place, _Path]:
        """Follow the choices to a new state, the episode's end or the full depth."""
        tree = now.tree

        def goes_on(carry: tuple[_Place, _Path]) -> Array:
            at = carry[0]
            return ~at.ended & (at.level < self.levels) & (entry(tree.choices, at.row) >= 0)

        def step(carry: tuple[_Place, _Path]) -> tuple[_Place, _Path]:
            at, path = carry
            choice = entry(tree.choices, at.row)
            edge, draw = at.row << self.shift | choice, now.first_draw + at.level
            if self.state_widening is not None:
                draw = self._widened(edge, entry(entry(tree.nodes, at.row)[_COUNT], choice), draw)
            action, left = self._action(at.state, at.row, choice), after(self.root.left, at.level)
            state, reward, ended = self.move(at.state, action, entry(self.noise, draw), left)
            row = self.index.find(tree.keys, state, after(left))
            path = with_entry(path, at.level, _Path(edge, reward))
            return _Place(at.level + 1, state, row, ended), path

        return lax.while_loop(goes_on, step, (now.place, now.path))

    def _ascend(self, now: _Progress, value: Array) -> _Progress:
        """Add the return to each edge of the path, from the last, and end up at the root."""

        def step(carry: tuple[_Tree, _Place, Array, Array]) -> tuple[_Tree, _Place, Array, Array]:
            tree, place, first_draw, value = carry
            level = place.level - 1
            edge, reward = entry(now.path, level)
            value = reward + self.dynamics.gamma * value
            row, choice = edge >> self.shift, edge & ((1 << self.shift) - 1)
            at = row, jnp.int32(0), choice
            old = lax.dynamic_slice(
                tree.nodes, at, (1, self.parts, 1), allow_negative_indices=False
            )
            new = self._updated(old.ravel(), value).reshape(old.shape)
            nodes = lax.dynamic_update_slice(tree.nodes, new, at, allow_negative_indices=False)
            extremes = jnp.maximum(tree.extremes, jnp.stack([-value, value]))
            choices = with_entry(tree.choices, row, self._choose(entry(nodes, row), extremes))
            first_draw = jnp.where(level == 0, first_draw + self.levels, first_draw)
            tree = _Tree(tree.keys, nodes, choices, extremes)
            return tree, self.start._replace(level=level), first_draw, value

        first = now.tree, now.place, now.first_draw, value
        tree, place, first_draw, _ = lax.while_loop(lambda carry: carry[1].level > 0, step, first)
        return _Progress(tree, place, now.path, first_draw)

    def _added(self, tree: _Tree, at: _Place, allowed: Array | None) -> _Tree:
        """The tree with a node for a new state."""
        weights = zeros = jnp.zeros(self.width, self.dynamics.dtype)
        allowed = jnp.ones(self.width, bool) if allowed is None else allowed
        sound, first = allowed.any(), allowed
        if self.planner.prior is not None:
            prior = value_of("prior", self.planner.prior, at.state, zeros.dtype, zeros.shape)
            prior = jnp.where(allowed, prior, 0)
            sound &= ((prior >= 0) & (prior < jnp.inf)).all()
            prior = jnp.where(prior.sum() > 0, prior, allowed)
            first = weights = prior / prior.sum()
        values = jnp.where(allowed, zeros + jnp.inf, -jnp.inf)
        node = jnp.stack([zeros, values, weights, zeros, zeros][: self.parts])
        left = after(self.root.left, at.level)
        keys = self.index.take(tree.keys, at.row, at.state, left)
        nodes, choices = with_entry((tree.nodes, tree.choices), at.row, (node, first.argmax()))
        return _Tree(keys, nodes, choices, jnp.where(sound, tree.extremes, jnp.nan))

    def _updated(self, column: Float[Array, " part"], value: Array) -> Array:
        """An action's column of its node, after one more return."""
        count, mean, weight, *lost = column
        change, more = (value - mean) / (count + 1), 1
        if lost:
            change, more = change + lost[1], 1 + lost[0]
        total, moved = count + more, mean + change
        if lost:
            lost = more - (total - count), jnp.where(jnp.isinf(mean), 0, change - (moved - mean))
        # An action that is ruled out stays so.
        moved = jnp.where(count == 0, value, jnp.where(mean == -jnp.inf, mean, moved))
        weight = lax.rsqrt(total) if self.planner.prior is None else weight * total / (total + 1)
        return jnp.stack([total, moved, weight, *lost])

    def _choose(self, node: Float[Array, "part action"], extremes: Array) -> Int[Array, ""]:
        """The next action of a node that has been visited."""
        (counts, Q, weights, *_), exploration = node, self.planner.exploration
        if exploration is None:
            spread = extremes[0] + extremes[1]
            exploration = jnp.where(spread > 0, spread / 2, 1)
        total = counts.sum()
        if self.planner.prior is None:
            scores = Q + exploration * jnp.sqrt(jnp.log(total)) * weights
        else:
            tried = jnp.where(jnp.isfinite(Q), counts, 0)
            mean = jnp.where(tried > 0, tried * Q, 0).sum() / jnp.maximum(tried.sum(), 1)
            scores = jnp.where(jnp.isposinf(Q), mean, Q) + exploration * jnp.sqrt(total) * weights
        if self.planner.action_widening is not None:
            offered = jnp.arange(self.width) < _choices(self.planner.action_widening, total + 1)
            scores = jnp.where(offered, scores, -jnp.inf)
        return _first_largest(scores)

    def _action(self, state: PyTree, row: Array, choice: Array) -> Array:
        proposal: Any = self.planner.proposal
        if proposal is None:
            return choice
        model, gamma, space = self.planner.model, self.dynamics.gamma, self.dynamics.space
        key = to_key(entry(self.proposal_streams, _window(row, choice, self.planner.simulations)))
        memory = proposal.init(key, Spec(space, model.observation_space, gamma, model.horizon))
        action = jnp.asarray(proposal.act(key, memory, state, None)[0], gamma.dtype)
        if action.shape != space.shape:
            raise ValueError(f"proposal must give shape {space.shape}, not {action.shape}.")
        return jnp.clip(action, space.low, space.high).astype(gamma.dtype)

    def _widened(self, edge: Array, visits: Array, draw: Array) -> Int[Array, ""]:
        """Where the noise is of this visit's outcome: a new one if allowed, else an earlier one."""
        held, allowed = (_choices(self.state_widening, n) for n in (visits, visits + 1))
        earlier = sampling.below(held, entry(self.picks, draw))
        return _window(edge, jnp.where(allowed > held, held, earlier), self.draws)


def _first_largest(scores: Float[Array, " a"]) -> Int[Array, ""]:
    """`argmax`. For a few scores, comparing them in line makes the whole search a fifth faster."""
    if len(scores) > _FEW_ACTIONS:
        return lax.argmax(scores, 0, jnp.int32)
    best, index = scores[0], jnp.int32(0)
    for action in range(1, len(scores)):
        better = scores[action] > best
        best, index = jnp.where(better, scores[action], best), jnp.where(better, action, index)
    return index


def _choices(widening: Any, visits: Array) -> Int[Array, ""]:
    factor, power = widening
    return jnp.minimum(jnp.ceil(factor * visits**power), visits).astype(jnp.int32)


def _window(owner: Array, position: Array, size: int) -> Int[Array, ""]:
    """A place in a pool of `size` draws, in which each owner reads on from a start of its own."""
    start = scrambled(owner.astype(jnp.uint32) + 1) % np.uint32(size)
    return ((start + position.astype(jnp.uint32)) % np.uint32(size)).astype(jnp.int32)
