"""A graph of beliefs with upper bounds on their values.

Each branch of a node leads to a mixture of nodes and corners: see `teeth`. That makes an MDP, whose
values bound the optimal ones because those are convex.
"""

from typing import Any

import numpy as np
from scipy import sparse

from . import simplex
from .groups import Groups, Tile
from .rows import Indices, Numbers, Rows, lengths, rows_of, spread, stack
from .teeth import TEETH, costs_of, fit


class Graph:
    """Node 0 is the start belief. A pair is `node * n_actions + action`.

    Attributes:
        exact: Whether the model is so small that each branch gets the best mixture of all.
        corners: The bound where the state is known.
        corner_nodes: The node of each corner, or -1.
        values: The bound at each node.
        predicted: The distribution of the next state, by pair.
        pairs, observations, chances, teeth, weights: One row for each branch, in order of pair.
    """

    def __init__(self, groups: Groups, corners: Numbers) -> None:
        self.groups, self.tables, self.corners = groups, groups.tables, corners.copy()
        tables, widest = groups.tables, int(groups.sizes.max())
        # In a larger model, the many tiles would cost more than their better mixtures gain.
        self.exact = tables.small and widest <= simplex.MOST_STATES
        self.n_teeth = widest if self.exact else TEETH
        self.corner_nodes = np.full(tables.n_states, -1)
        self.beliefs = self.predicted = sparse.csr_array((0, tables.n_states))
        self.values, self.rewards = np.zeros(0), np.zeros((0, tables.n_actions))
        self.pairs, self.observations = np.zeros((2, 0), int)
        self.chances, self.weights = np.zeros(0), np.zeros((0, self.n_teeth))
        self.teeth = np.zeros((0, self.n_teeth), np.int32)
        self._known: dict[int, int] = {}
        self._members = [np.zeros(0, int)] * len(groups)
        self._points = [np.zeros((0, size)) for size in groups.sizes]
        self._append(tables.start)

    def __len__(self) -> int:
        return len(self.values)

    def up(self, Q: Any) -> Any:
        """The most that the results of a backup may be, given its rounding and its teeth's."""
        terms = self.tables.terms + 2 * (int(self.groups.sizes.max()) + 2 * self.n_teeth)
        return self.tables.up(Q, self.corners, self.values, self.rewards, terms=terms)

    @property
    def entries(self) -> int:
        """Roughly, the numbers stored."""
        points = sum(points.size for points in self._points)
        return points + 2 * self.predicted.nnz + 3 * self.teeth.size

    def posteriors(self, branches: Indices) -> Rows:
        """The belief that each of these branches leads to."""
        pairs, observations = self.pairs[branches], self.observations[branches]
        return self.tables.posteriors(self.predicted, pairs, observations)

    def mixed(self, branches: Indices, beliefs: Rows, corners: Numbers, values: Numbers) -> Numbers:
        """What these branches' mixtures make of any values at the corners and the nodes."""
        depths = self.beliefs @ corners - values
        return beliefs @ corners - (self.weights[branches] * depths[self.teeth[branches]]).sum(1)

    def refit(self, branches: Indices, beliefs: Rows) -> None:
        """Give these branches, which lead to `beliefs`, better teeth if there are any."""
        depths, widths = self.beliefs @ self.corners - self.values, lengths(self.beliefs)
        weights = np.zeros((len(branches), self.n_teeth))
        teeth = np.zeros(weights.shape, int)

        def solve_tile(tile: Tile, nodes: Indices, points: Numbers) -> None:
            own = tile.rows, slice(points.shape[1])
            at, weights[own] = simplex.fit(tile.beliefs, points, depths[nodes])
            teeth[own] = nodes[at]

        def fit_tile(tile: Tile, nodes: Indices, points: Numbers, costs: Numbers) -> None:
            at, weights[tile.rows] = fit(tile.beliefs, points, depths[nodes], costs)
            teeth[tile.rows] = nodes[at]

        last, nodes, points, costs = -1, np.zeros(0, int), np.zeros(0), np.zeros(0)
        with self.tables.meter.sharing() as do:
            for tile in self.groups.tiles(beliefs):
                group, _, columns, dense = tile
                if group != last or not isinstance(columns, slice):
                    nodes, points = self._members[group], self._points[group][:, columns]
                    last = group if isinstance(columns, slice) else -1
                    useful = (depths[nodes] > 0) & (np.count_nonzero(points, 1) == widths[nodes])
                    each = 3 + 10 * useful.sum() / (len(nodes) + 1)
                    self.tables.meter.spend(5e4 + points.size * each)
                    nodes, points = nodes[useful], points[useful]
                    costs = costs_of(points, depths[nodes]) if len(nodes) else points
                if len(nodes) and self.exact:
                    pivots = 2 * dense.shape[1]
                    self.tables.meter.spend(pivots * (5e4 + 5 * dense.size * dense.shape[1]))
                    do(pivots * len(dense) * len(nodes), solve_tile, tile, nodes, points)
                elif len(nodes):
                    # Only the products leave Python's lock free for long.
                    self.tables.meter.spend(TEETH * (5e4 + 12 * dense.size))
                    scores = len(dense) * len(nodes) * (1 + dense.shape[1] / 16)
                    do(TEETH * scores, fit_tile, tile, nodes, points, costs)
        before = (self.weights[branches] * depths[self.teeth[branches]]).sum(1)
        better = (weights * depths[teeth]).sum(1) > before
        self.teeth[branches[better]] = teeth[better]
        self.weights[branches[better]] = weights[better]

    def attach(self, branches: Indices, beliefs: Rows, nodes: Indices) -> None:
        """Make each node the one tooth of a branch, which leads to nearly its belief."""
        points = self.beliefs[nodes]
        ratios = beliefs[spread(np.arange(len(nodes)), points), points.indices] / points.data
        self.teeth[branches], self.weights[branches] = nodes[:, None], 0
        self.weights[branches, 0] = np.minimum.reduceat(ratios, points.indptr[:-1])

    def add(self, beliefs: Rows) -> Indices:
        """The node of each belief, which is made if it is new."""
        count, keys = len(self), self.tables.keys(beliefs).tolist()
        nodes = np.array([self._known.setdefault(key, len(self._known) + 1) for key in keys])
        distinct, first = np.unique(nodes, return_index=True)
        if len(first := first[distinct >= count]):
            self._append(beliefs := beliefs[first])
            single = np.flatnonzero(lengths(beliefs) == 1)
            self.corner_nodes[beliefs.indices[beliefs.indptr[single]]] = count + single
            for group, rows, columns, dense in self.groups.tiles(beliefs):
                whole = np.zeros((len(rows), self.groups.sizes[group]))
                whole[:, columns] = dense
                self._members[group] = np.append(self._members[group], count + rows)
                self._points[group] = np.concatenate([self._points[group], whole])
        return nodes

    def lower_to(self, values: Numbers) -> None:
        """Keep the tighter bound at each node."""
        self.values = np.minimum(self.values, values)
        states = np.flatnonzero(self.corner_nodes >= 0)
        at_nodes = self.values[self.corner_nodes[states]]
        self.corners[states] = np.minimum(self.corners[states], at_nodes)

    def mixtures(self) -> Rows:
        """The discounted future of each pair, from the corners' values and the nodes' excess."""
        offsets = self.n_teeth * np.searchsorted(self.pairs, np.arange(self.rewards.size + 1))
        weights = (self.weights * self.chances[:, None]).ravel()
        teeth = rows_of(weights, self.teeth.flatten(), offsets, len(self))
        teeth.eliminate_zeros()
        self.tables.meter.spend(2e6 + 20 * (self.predicted.nnz + teeth.nnz))
        return self.tables.gamma * sparse.hstack([self.predicted, teeth], format="csr")

    def excess(self, linked: np.ndarray) -> tuple[Rows, Numbers]:
        """What `mixtures` takes, as an affine map of the nodes' values.

        That is the corners' values, then what each node has beyond its mixture of corners. The
        corners that are `linked` take the value of their node, and the rest keep theirs.
        """
        offsets = np.append(0, np.cumsum(linked))
        corners = rows_of(np.ones(offsets[-1]), self.corner_nodes[linked], offsets, len(self))
        nodes = sparse.eye_array(len(self), format="csr") - self.beliefs @ corners
        fixed = np.where(linked, 0, self.corners)
        self.tables.meter.spend(1e6 + 20 * self.beliefs.nnz)
        return stack(corners, nodes), np.append(fixed, -(self.beliefs @ fixed))

    def _append(self, beliefs: Rows) -> None:
        predicted, (pairs, observations, chances) = self.tables.branch(beliefs)
        self.pairs = np.append(self.pairs, pairs + self.rewards.size)
        self.observations = np.append(self.observations, observations)
        self.chances = np.append(self.chances, chances)
        self.teeth = np.concatenate([self.teeth, np.zeros((len(pairs), self.n_teeth), np.int32)])
        self.weights = np.concatenate([self.weights, np.zeros((len(pairs), self.n_teeth))])
        self.beliefs = stack(self.beliefs, beliefs)
        self.predicted = stack(self.predicted, predicted)
        self.rewards = np.concatenate([self.rewards, beliefs @ self.tables.R])
        first = self.tables.up(beliefs @ self.corners, self.corners, terms=lengths(beliefs).max())
        self.values = np.append(self.values, first)
        self.tables.meter.spend(5e5 + 30 * len(self.pairs) + 5 * self.predicted.nnz)
