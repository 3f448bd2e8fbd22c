"""The lower bound: point-based policy iteration on beliefs that are drawn afresh each round.

A backup adds a node that leads to older ones, and those are kept while it is. So the bound is a
value that the policy really earns. Now and then the nodes in use are also copied, wired to each
other and evaluated, which leaps ahead where the discount is near 1 and frees the old ones.
Unless the model is small, it begins with a controller that imitates the informed bound's policy.
"""

from typing import NamedTuple

import numpy as np

from .groups import Groups, Tile
from .linear import from_below
from .nodes import NodeBackup, Nodes
from .rows import Indices, Numbers, Rows, row_numbers, spread, stack
from .sample import Sample
from .tables import Branches

_SWEEPS, _SWEEPS_PER_EVALUATION = 9, 3
# If a round's first loop is best at no more than this share of the beliefs, only its last follows.
_HELPFUL = 0.1
# A backup must gain this share of the gap, summed over all steps; an evaluation may lose it.
_PRECISION, _IMITATION_PRECISION = 1e-3, 1e-2
# The nodes kept for their descendants' sake: at most so many for each one in use, and a few more.
_ANCESTORS, _SPARE_NODES = 16, 4096
_FIRST_BELIEFS, _GROWTH = 160, 1.35
# Limits on memory: the entries of a sweep's tables, and those of the policy's vectors.
_MOST_ENTRIES, _MOST_POLICY_ENTRIES = 4e7, 2.5e8


class Root(NamedTuple):
    """The step that leads from the start belief into some nodes, and what they are sure to earn."""

    value: float
    action: int
    successors: Indices
    nodes: Nodes


class Hints(NamedTuple):
    """Beliefs that matter to the upper bound, and its policy among them.

    `successors` is by `[belief, observation]`: one of the beliefs, or -1.
    """

    beliefs: Rows
    weights: Numbers
    actions: Indices
    successors: Indices


class _Points(NamedTuple):
    """Beliefs with their successors, laid out for many sweeps."""

    rewards: Numbers
    branches: Branches
    tiles: list[Tile]


class LowerSearch:
    """Holds a pool of nodes, of which the `active` ones are best at some belief.

    Args:
        groups: The model's groups.
        blind: The value of repeating each action, by `[action, state]`.
        informed: An upper bound of the same form, whose policy guides the first round.
    """

    def __init__(self, groups: Groups, blind: Numbers, informed: Numbers) -> None:
        self.groups, self.tables, self.node_backup = groups, groups.tables, NodeBackup(groups)
        self.sample = Sample(groups)
        self.size = _affordable(_FIRST_BELIEFS, self.node_backup.entries_per_node)
        self.start = self._points(self.tables.start, float)
        self.hash_weights = self.sample.rng.integers(2**62, size=self.tables.n_observations + 2)
        self.pool = self._blind_nodes(blind)
        self._activate(np.arange(len(self.pool.groups)))
        self.root = self._best_root()
        guide = self.pool._replace(values=self._cut(informed))
        action = int((self.tables.start @ informed.T).argmax())
        self.guide: tuple[Nodes, int] | None = None if self.tables.small else (guide, action)

    def values(self, beliefs: Rows) -> Numbers:
        """The bound at beliefs that each lie in one group."""
        return self.best.best(self.groups, self.groups.tiles(beliefs), beliefs.shape[0])[1]

    def improve(self, hints: Hints, gap: float, dtype: type) -> None:
        """One round."""
        groups, sample, tables, tol = self.groups, self.sample, self.tables, _PRECISION * gap
        if len(hints.actions):
            self._evaluate_hints(hints, tol, dtype)
        guide, self.guide = self.guide, None
        sample.redraw(*(guide or (self.best, self.root.action)), *hints[:2], int(self.size), gap)
        count, owners = len(sample.weights), groups.holding(sample.beliefs)
        points = self._points(sample.beliefs, dtype)
        tiles = list(groups.tiles(sample.beliefs, dtype))
        if guide:
            choices = guide[0].take(guide[0].best(groups, tiles, count)[0])
            self._imitate(choices, points, _IMITATION_PRECISION * gap)
        heavy, loop = np.argsort(-sample.weights, kind="stable"), np.zeros(0, int)
        loops_help = True
        for sweep in range(1, _SWEEPS + 1):
            own, values = self.best.best(groups, tiles, count)
            if sweep == _SWEEPS_PER_EVALUATION + 1:
                loops_help = np.isin(self.active[own], loop).mean() > _HELPFUL
            used, homes = np.unique(own[heavy], return_index=True)
            self._activate(self.active[used])
            chosen, Q = self._lookahead(points)
            plans = self._plans(points, chosen, Q.argmax(1), owners, sample.uniform)
            better = Q.max(1) - values > tol / tables.span
            last = sweep == _SWEEPS or not better.any()
            first = len(self.pool.groups)
            if last or (loops_help and sweep % _SWEEPS_PER_EVALUATION == 0):
                self._evaluate_loop(plans[heavy[homes]], self.best.values, tol)
                loop = np.arange(first, len(self.pool.groups))
            self._back_up(plans[better])
            self._activate(np.append(np.arange(first, len(self.pool.groups)), self.active))
            if last:
                break
        self._activate(self.active[np.unique(self.best.best(groups, tiles, count)[0])])
        self.root = self._best_root()
        self._drop_unused(loop)
        each = self.node_backup.entries_per_node + sum(t.beliefs.size for t in points.tiles) / count
        if count >= self.size:
            self.size = _affordable(self.size * _GROWTH, each)

    def _activate(self, nodes: Indices) -> None:
        self.active = nodes[np.argsort(self.pool.groups[nodes], kind="stable")]
        self.best = self.pool.take(self.active)
        self.tables.meter.spend(1e5 + 10 * len(self.best.values) + 2 * len(self.pool.values))

    def _nodes(self, plans: Indices) -> Nodes:
        """Nodes without values, from rows of group, action and successors."""
        sizes = self.groups.sizes[plans[:, 0]]
        return Nodes(plans[:, 0], plans[:, 1], plans[:, 2:], sizes, np.zeros(sizes.sum()))

    def _back_up(self, plans: Indices) -> None:
        """Add a node for each distinct plan, whose successors count among the active nodes."""
        if not len(plans):
            return
        nodes = self._nodes(plans[np.unique(plans @ self.hash_weights, return_index=True)[1]])
        chain, rewards = self.node_backup.chain(nodes, self.best)
        values = self.tables.down(rewards + chain(self.best.values), self.best.values, rewards)
        successors = self.active.astype(np.int32)[nodes.successors]
        self.pool = self.pool.join(nodes._replace(successors=successors, values=values))

    def _evaluate_loop(self, plans: Indices, guess: Numbers, tol: float) -> None:
        """Add and evaluate a node for each plan, whose successors count among these plans."""
        nodes = self._nodes(plans)
        chain, rewards = self.node_backup.chain(nodes, nodes)
        values = from_below(chain.merged(), rewards, guess, tol)
        successors = nodes.successors + len(self.pool.groups)
        self.pool = self.pool.join(nodes._replace(successors=successors, values=values))

    def _imitate(self, choices: Nodes, points: _Points, tol: float) -> None:
        """Add a node for each sampled belief, with the action of that belief's choice.

        It moves on to the node whose belief is most like its posterior. That needs no values, so
        one evaluation carries a reward back from any distance.
        """
        groups, sample, first = self.groups, self.sample, len(self.pool.groups)
        # The likeness of two beliefs is the dot product of their square roots.
        states = groups.members[choices.groups]
        roots = choices._replace(values=sample.beliefs[row_numbers(states), states.indices] ** 0.5)
        tiles = (tile._replace(beliefs=tile.beliefs**0.5) for tile in points.tiles)
        nearest, _ = roots.best(groups, tiles, len(points.branches.pairs))
        plans = self._plans(points, nearest, choices.actions, choices.groups, sample.uniform)
        self._evaluate_loop(plans, choices.values, tol)
        self._activate(np.append(np.arange(first, len(self.pool.groups)), self.active))

    def _evaluate_hints(self, hints: Hints, tol: float, dtype: type) -> None:
        """Add and evaluate the upper bound's policy. A long detour would take a sweep a step."""
        n_groups, known, first = len(self.groups), len(self.best.values), len(self.pool.groups)
        beliefs = stack(self.groups.members, hints.beliefs)
        points, owners = self._points(beliefs, dtype), self.groups.holding(beliefs)
        actions = np.append(np.zeros(n_groups, int), hints.actions)
        chosen, _ = self._lookahead(points)
        plans = self._plans(points, chosen, actions, owners, np.arange(n_groups))
        nodes = self._nodes(plans[n_groups:])
        own = hints.successors >= 0
        nodes.successors[own] = len(self.active) + hints.successors[own]
        chain, rewards = self.node_backup.chain(nodes, self.best.join(nodes))
        later = chain(np.append(self.best.values, nodes.values))
        rewards = self.tables.down(rewards + later, self.best.values, rewards)
        chain = chain._replace(inner=chain.inner[:, known:]).merged()
        values = from_below(chain, rewards, rewards, tol)
        places = np.append(self.active, first + np.arange(len(own))).astype(np.int32)
        successors = places[nodes.successors]
        self.pool = self.pool.join(nodes._replace(successors=successors, values=values))
        self._activate(places)
        self.root = self._best_root()

    def _drop_unused(self, loop: Indices) -> None:
        """Drop the nodes that nothing leads to or, if too many remain, all but the last `loop`."""
        kept, places = self.pool.reachable(self.active)
        most = min(
            _SPARE_NODES + _ANCESTORS * len(self.active),
            max(_MOST_POLICY_ENTRIES / len(self.tables.O[0]), 4 * len(self.active)),
        )
        if len(kept.groups) > most:
            (kept, places), self.active = self.pool.reachable(loop), loop
        self.pool = kept
        self._activate(places[self.active])

    def _best_root(self) -> Root:
        chosen, Q = self._lookahead(self.start)
        action, (pairs, observations, _) = int(Q.argmax()), self.start.branches
        successors = np.full(self.tables.n_observations, self.active[chosen[pairs == action][0]])
        successors[observations[pairs == action]] = self.active[chosen[pairs == action]]
        terms = 2 * len(self.tables.O[0]) + self.tables.terms
        value = self.tables.down(Q.max(), self.best.values, self.tables.R[:, action], terms=terms)
        return Root(value, action, successors, self.pool)

    def _points(self, beliefs: Rows, dtype: type) -> _Points:
        predicted, branches = self.tables.branch(beliefs)
        tiles = list(self.groups.tiles(self.tables.posteriors(predicted, *branches[:2]), dtype))
        return _Points(beliefs @ self.tables.R, branches, tiles)

    def _lookahead(self, points: _Points) -> tuple[Indices, Numbers]:
        """The best active node on each branch, and the value of each action at each belief."""
        pairs, _, chances = points.branches
        chosen, values = self.best.best(self.groups, points.tiles, len(pairs))
        later = np.bincount(pairs, chances * values, points.rewards.size)
        self.tables.meter.spend(5e5 + 30 * len(pairs))
        return chosen, points.rewards + self.tables.gamma * later.reshape(points.rewards.shape)

    def _plans(
        self, points: _Points, chosen: Indices, actions: Indices, owners: Indices, uniform: Indices
    ) -> Indices:
        """Each belief's group, action and successors.

        After an observation that a belief rules out, it does as its group's uniform belief does.
        """
        pairs, observations, _ = points.branches
        table = np.full((*points.rewards.shape, self.tables.n_observations), -1, np.int32)
        table.reshape(points.rewards.size, -1)[pairs, observations] = chosen
        own = table[np.arange(len(actions)), actions]
        successors = np.where(own >= 0, own, table[uniform[owners], actions])
        # What the whole group rules out is never followed. It only must not keep a node alive.
        spare = successors.max(1, keepdims=True).clip(0)
        successors = np.where(successors >= 0, successors, spare)
        return np.column_stack([owners, actions, successors]).astype(np.int32)

    def _blind_nodes(self, blind: Numbers) -> Nodes:
        """A node for each group and action, which repeats that action."""
        tables, groups = self.tables, self.groups
        predicted, branches = tables.branch(groups.members)
        pairs = np.arange(len(groups) * tables.n_actions, dtype=np.int32)
        owners, actions = np.divmod(pairs, tables.n_actions)
        successors = pairs[:, None].repeat(tables.n_observations, 1)
        reached = groups.holding(tables.posteriors(predicted, *branches[:2]))
        at = branches.pairs, branches.observations
        successors[at] = reached * tables.n_actions + actions[branches.pairs]
        return Nodes(owners, actions, successors, groups.sizes[owners], self._cut(blind))

    def _cut(self, Q: Numbers) -> Numbers:
        """Values by `[action, state]`, as the vectors of a node for each group and action."""
        owners, actions = np.divmod(np.arange(len(self.groups) * len(Q)), len(Q))
        states = self.groups.members[owners]
        return Q[spread(actions, states), states.indices]


def _affordable(beliefs: float, entries_each: float) -> float:
    return min(beliefs, max(_MOST_ENTRIES / entries_each, 4))
