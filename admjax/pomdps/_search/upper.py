"""The upper bound: a graph of beliefs that grows where its policy's flow meets the widest gap."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from .graph import Graph
from .groups import Groups
from .linear import Chain, fixed_point, from_above
from .lower import Hints
from .rows import Indices, Numbers, Rows, largest, normalised, row_numbers, rows_of

# A round first adds this many nodes and this share of those it has, then dives for as many again.
_NEW_NODES, _GROWTH = 16, 0.15
# Flow also follows actions that lose less than about this share of the gap, over all steps.
_NEARLY_BEST = 0.7
# The share of a branch's gap that a node is expected to close, if nothing like it is stored.
_EXPECTED_GAIN = 0.1
# A branch is hinted to lead to a node that makes up more than this share of its belief.
_SIMILAR = 0.5
# The shares of the gap that may be lost to inexact solves, and to dropping a belief's least states.
_PRECISION, _TRUNCATION = 1e-3, 1e-2
_MOST_ENTRIES = 1.5e8


class UpperSearch:
    """Grows and solves a `Graph`.

    Args:
        groups: The model's groups.
        corners: An upper bound for each known state.
        exact: Where that is the optimal value.
        lower: A lower bound at any beliefs, which only guides the search.
    """

    def __init__(
        self, groups: Groups, corners: Numbers, exact: np.ndarray, lower: Callable[[Rows], Numbers]
    ) -> None:
        self.graph, self.tables, self.lower = Graph(groups, corners), groups.tables, lower
        n_states, n_branches = self.tables.n_states, len(self.graph.pairs)
        # By node: the lower bound, the discounted visits, and how the actions share them.
        self.lows, self.flow = np.zeros(1), np.ones(1)
        self.policy = np.full((1, self.tables.n_actions), 1 / self.tables.n_actions)
        self.first_corners, self.low_corners = corners, corners.copy()
        self.corner_flow = np.zeros(n_states)
        self.inexact = np.flatnonzero((groups.of >= 0) & ~exact)
        # By branch, as of its last fit: the gap, what a node may close, and the graph's size.
        self.fits = np.tile([[1.0, 0, 0]], (n_branches, 1))

    @property
    def value(self) -> float:
        """The bound at the start belief."""
        return float(self.graph.values[0])

    def hints(self, count: int) -> Hints:
        """The beliefs where most of the gap is, and what the graph's policy does there."""
        graph, n_actions = self.graph, self.tables.n_actions
        weights = self.flow * (graph.values - self.lows)
        nodes = 1 + largest(weights[1:], count)
        places, actions = np.full(len(graph), -1), self.policy.argmax(1)
        places[nodes] = np.arange(len(nodes))
        owners, taken = np.divmod(graph.pairs, n_actions)
        branches = np.flatnonzero((places[owners] >= 0) & (taken == actions[owners]))
        main = branches, graph.weights[branches].argmax(1)
        following = np.where(graph.weights[main] > _SIMILAR, places[graph.teeth[main]], -1)
        successors = np.full((len(nodes), self.tables.n_observations), -1)
        successors[places[owners[branches]], graph.observations[branches]] = following
        return Hints(graph.beliefs[nodes], weights[nodes], actions[nodes], successors)

    def improve(self, floor: float) -> None:
        """One round. `floor` is the lower bound at the start belief."""
        graph, tables, gap = self.graph, self.tables, self.value - floor
        self.low_corners[self.inexact] = self.lower(self._corners(self.inexact))
        self.lows = np.append(floor, self.lower(graph.beliefs[1:]))
        budget = int(_NEW_NODES + _GROWTH * len(graph))
        reach = self._reach(self.flow[:, None] * self.policy, 0, slice(None))
        gaps, _, fitted = self.fits.T
        stale = reach * gaps * (1 - fitted / (len(graph) + 1))
        self._refit(largest(stale, budget * len(reach) // len(graph)))
        size = abs(graph.corners).max() + gap
        if graph.entries < _MOST_ENTRIES:
            # A share that the corners hardly feel may still risk a huge penalty.
            worst = max(size, -tables.R[tables.reachable].min())
            least = min(_TRUNCATION * gap / tables.span / worst, 0.1 / graph.groups.sizes.max())
            self._grow(reach, budget, least)
        self._solve(gap, size)

    def _grow(self, reach: Numbers, budget: int, least: float) -> None:
        """Expand the most promising corners and branches, and theirs while they promise as much."""
        graph, n_states = self.graph, self.tables.n_states
        promise = self.corner_flow * (graph.corners - self.low_corners) * (graph.corner_nodes < 0)
        promise = np.append(promise, reach * self.fits[:, 1])
        chosen = largest(promise * (promise > 1e-4 * promise.max()), budget)
        cutoff = promise[chosen].min() if len(chosen) == budget else 1e-4 * promise.max()
        states, chosen = chosen[chosen < n_states], chosen[chosen >= n_states] - n_states
        count, first, most = len(graph), len(graph.pairs), len(graph) + 2 * budget
        self._add(self._corners(states), self.corner_flow[states])
        reach = reach[chosen]
        while True:
            if len(chosen):
                beliefs = graph.posteriors(chosen)
                # A belief without its least shares fits under far more others.
                graph.attach(chosen, beliefs, self._add(normalised(beliefs, least), reach))
                self.fits[chosen, 1] = 0
            if len(graph) == count:
                return
            Q = self._back_up(count, first)
            if len(graph) > most:
                return
            flow = self.flow[count:, None] * self._shares(Q, self.lows[count:])
            reach = self._reach(flow, count, slice(first, None))
            promise = reach * self.fits[first:, 1]
            chosen = largest(promise * (promise > cutoff), budget // 2)
            if not len(chosen) and len(graph) < most - budget:
                chosen = self._untried(Q, count, first)
            reach, chosen = reach[chosen], first + chosen
            count, first = len(graph), len(graph.pairs)

    def _untried(self, Q: Numbers, node: int, branch: int) -> Indices:
        """The branches of each new node's best action that leads anywhere new.

        A step back looks best until the graph is solved, which would leave a corridor to be
        explored one step a round.
        """
        gaps, promise, _ = self.fits[branch:].T
        pairs = self.graph.pairs[branch:] - node * self.tables.n_actions
        new = promise > _PRECISION * gaps
        leads_anywhere_new = np.bincount(pairs, new, Q.size).reshape(Q.shape) > 0
        open_ = leads_anywhere_new & (self.lows[node:, None] < Q)
        taken = np.where(open_, Q, -np.inf).argmax(1)[:, None] == np.arange(Q.shape[1])[None]
        chances = self.graph.chances[branch:] * new * (taken & open_).ravel()[pairs]
        return largest(chances * promise, 2 * len(Q))

    def _corners(self, states: Indices) -> Rows:
        offsets = np.arange(len(states) + 1)
        return rows_of(np.ones(len(states)), states, offsets, self.tables.n_states)

    def _add(self, beliefs: Rows, flow: Numbers) -> Indices:
        graph, count = self.graph, len(self.graph)
        if not len(flow):
            return np.zeros(0, int)
        nodes = graph.add(beliefs)
        self.flow = np.append(self.flow, np.bincount(nodes, flow, len(graph))[count:])
        self.lows = np.append(self.lows, self.lower(graph.beliefs[count:]))
        self.fits = np.pad(self.fits, ((0, len(graph.pairs) - len(self.fits)), (0, 0)))
        return nodes

    def _reach(self, flow: Numbers, node: int, branches: slice) -> Numbers:
        """The flow along `branches`, given that of each action at the nodes from `node` on."""
        pairs = self.graph.pairs[branches] - node * self.tables.n_actions
        return self.tables.gamma * flow.ravel()[pairs] * self.graph.chances[branches]

    def _shares(self, Q: Numbers, lows: Numbers) -> Numbers:
        """How the flow at each node divides among its actions."""
        best = Q.max(1, keepdims=True)
        room = np.maximum(_NEARLY_BEST * (best - lows[:, None]) / self.tables.span, 1e-290)
        shares = np.exp(np.maximum(Q - best, -50 * room) / room)
        shares[shares < 1e-2] = 0
        return shares / shares.sum(1, keepdims=True)

    def _refit(self, branches: Indices) -> Numbers:
        """Fit these branches and update their statistics. Returns their values."""
        graph, beliefs = self.graph, self.graph.posteriors(branches)
        graph.refit(branches, beliefs)
        values = graph.mixed(branches, beliefs, graph.corners, graph.values)
        lows = self.lower(beliefs)
        gaps = np.maximum(values - lows, 0)
        # Where the mixture overrates even the lower bound, a node is sure to help.
        overrated = graph.mixed(branches, beliefs, self.low_corners, self.lows) - lows
        expected = _EXPECTED_GAIN * gaps * (1 - graph.weights[branches].max(1))
        promise = np.maximum(np.minimum(overrated, gaps), expected)
        self.fits[branches] = np.column_stack([gaps, promise, np.full(len(gaps), len(graph))])
        return values

    def _back_up(self, node: int, branch: int) -> Numbers:
        """Give the nodes from `node` on their first values. Returns those of their actions."""
        graph, tables = self.graph, self.tables
        values = self._refit(np.arange(branch, len(graph.pairs))) * graph.chances[branch:]
        rewards = graph.rewards[node:]
        later = np.bincount(graph.pairs[branch:] - node * tables.n_actions, values, rewards.size)
        Q = graph.up(rewards + tables.gamma * later.reshape(rewards.shape))
        graph.lower_to(np.append(graph.values[:node], Q.max(1)))
        return Q

    def _solve(self, gap: float, size: float) -> None:
        """Solve the graph's MDP, and find the flow of its policy from the start belief."""
        graph, tables, mixtures = self.graph, self.tables, self.graph.mixtures()

        def look() -> Numbers:
            excess = np.append(graph.corners, graph.values - graph.beliefs @ graph.corners)
            return graph.up(graph.rewards + (mixtures @ excess).reshape(graph.rewards.shape))

        # A corner's node takes over only once it does better than the corner's first bound.
        expanded, best = graph.corner_nodes >= 0, (Q := look()).max(1)
        excess, fixed = graph.excess(expanded & (best[graph.corner_nodes] < self.first_corners))
        rewards = graph.rewards + (mixtures @ fixed).reshape(Q.shape) + (graph.up(Q) - Q)
        chain = Chain(mixtures, excess, tables)
        graph.lower_to(from_above(chain, rewards, graph.values, _PRECISION * gap))
        graph.lower_to((Q := look()).max(1))

        self.policy = self._shares(Q, self.lows)
        shares: Rows = sparse.csr_array(self.policy)
        pairs = row_numbers(shares) * tables.n_actions + shares.indices
        outer = rows_of(shares.data, pairs, shares.indptr, rewards.size) @ mixtures
        back = Chain(outer, graph.excess(expanded)[0], tables).transposed()
        start = (np.arange(len(graph)) == 0).astype(float)
        self.flow = fixed_point(back, start, self.flow, _PRECISION * gap / size).clip(0)
        between = self.flow @ outer
        self.corner_flow = between[: tables.n_states] - between[tables.n_states :] @ graph.beliefs
