"""A concrete MDP as unpadded rows in float64, which is the form that the host's solvers take."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from .graph import runs, spans, strong_components

Vector = Float[np.ndarray, " s"]
StateFlags = Bool[np.ndarray, " s"]
ByRow = Float[np.ndarray, " row"]
RowFlags = Bool[np.ndarray, " row"]
# One row for each state.
Choice = Int[np.ndarray, " s"]

ROUNDOFF = 2.0**-53
_BY_ROW = "states", "stays", "leaks", "rewards", "sizes", "leak_doubts"
_WORKED_OUT = {
    "starts": {"owners"},
    "counts": {"owners"},
    "rounding": {"owners"},
    "sources": {"owners", "states"},
    "bandwidth": {"owners", "states", "columns"},
    "rates": {"owners", "weights", "leaks"},
    "components": {"owners", "states", "columns"},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Each state's choices. A row moves to other states, stays, or *leaks*, which ends the sum.

    Its equation is `rates * U[s] = rewards + sum(weights * U[columns])`. The chance of staying is
    no part of it, so a rare move keeps its digits even where that chance was rounded to 1. A
    discount is a leak, and so each row may have its own. A chain has one row for each state.

    Attributes:
        states: The state of each row, in order. Every state has a row.
        owners: The row of each entry, in order. Every row has an entry.
        columns, weights: Where an entry leads and its discounted chance. One that is no move has
            its own state and the weight 0.
        sizes: The expected magnitude of the reward.
        roundoff: The share by which a weight or a reward may differ from the one that was meant.
        leak_doubts: The amount by which a leak may.
    """

    n_states: int
    states: Int[np.ndarray, " row"]
    owners: Int[np.ndarray, " entry"]
    columns: Int[np.ndarray, " entry"]
    weights: Float[np.ndarray, " entry"]
    stays: ByRow
    leaks: ByRow
    rewards: ByRow
    sizes: ByRow
    leak_doubts: ByRow
    roundoff: float

    @classmethod
    def of(
        cls,
        states: Int[np.ndarray, " row"],
        owners: Int[np.ndarray, " entry"],
        columns: Int[np.ndarray, " entry"],
        probs: Float[np.ndarray, " entry"],
        rewards: ByRow,
        *,
        sizes: ByRow | None = None,
        terminal: StateFlags | None = None,
        roundoff: float = 3 * ROUNDOFF,
    ) -> "Rows":
        """From probabilities above 0 that sum to 1 in each row. A move to `terminal` is a leak."""
        sources, count = states[owners], len(states)
        idle = columns == sources
        ends = np.zeros_like(idle) if terminal is None else terminal[columns]
        at = np.flatnonzero(idle | ends)
        rows, chances, ends = owners[at], probs[at], ends[at]
        stays, leaks = (np.bincount(rows, chances * x, count).astype(float) for x in (~ends, ends))
        columns, weights = columns.astype(np.intp), probs.astype(float)
        columns[at], weights[at] = sources[at], 0
        by_row = stays, leaks, rewards, abs(rewards) if sizes is None else sizes, roundoff * leaks
        n_states = int(states[-1]) + 1 if count else 0
        found = cls(n_states, states, owners, columns, weights, *by_row, roundoff)
        vars(found)["sources"] = sources
        return found

    @classmethod
    def of_matrix(
        cls, P: Any, rewards: ByRow | None = None, states: Any = None, **keywords: Any
    ) -> "Rows":
        """The same from a SciPy CSR array with no stored zeros. By default it is a chain."""
        index = np.arange(P.shape[0])
        entries = index.repeat(np.diff(P.indptr)), P.indices, P.data
        paid = np.zeros(len(index)) if rewards is None else rewards
        rows = cls.of(index if states is None else states, *entries, paid, **keywords)
        return rows.changed(n_states=P.shape[1])

    @functools.cached_property
    def rates(self) -> ByRow:
        """The chance of not staying."""
        return self.leaks + self.total(self.weights)

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, " row+1"]:
        """Where each row's entries begin."""
        return runs(self.owners)

    @functools.cached_property
    def counts(self) -> Int[np.ndarray, " row"]:
        """The number of each row's entries."""
        return self.starts[1:] - self.starts[:-1]

    @functools.cached_property
    def rounding(self) -> ByRow:
        """The share of its terms by which float64 may move each row's equation."""
        return (self.counts + 8.0) * ROUNDOFF

    @functools.cached_property
    def sources(self) -> Int[np.ndarray, " entry"]:
        """The state of each entry."""
        return self.states[self.owners]

    @functools.cached_property
    def components(self) -> Int[np.ndarray, " s"]:
        """The `strong_components` of all the moves."""
        return strong_components(self.n_states, self.sources, self.columns)

    @functools.cached_property
    def bandwidth(self) -> int:
        """The most that a move changes the state's index."""
        return int(abs(self.columns - self.sources).max())

    def total(self, by_entry: np.ndarray) -> ByRow:
        """The sum over each row."""
        return np.bincount(self.owners, by_entry, len(self.states))

    def expect(self, U: Vector) -> ByRow:
        """What each row's moves bring of `U`."""
        return self.total(self.weights * U[self.columns])

    def expect_sizes(self, U: Vector, expected: ByRow) -> ByRow:
        """`expect(abs(U))`, given `expect(U)`."""
        return self.expect(abs(U)) if U.min() < 0 < U.max() else abs(expected)

    def differences(self, U: Vector) -> Float[np.ndarray, " entry"]:
        """What each move adds to `U`, times its weight."""
        return self.weights * (U[self.columns] - U[self.sources])

    def any(self, by_entry: Bool[np.ndarray, " entry"]) -> RowFlags:
        """The rows that have a flagged entry."""
        return flagged(self.owners[np.flatnonzero(by_entry)], len(self.states))

    def having(self, rows: RowFlags) -> StateFlags:
        """The states that have a flagged row."""
        return flagged(self.states[np.flatnonzero(rows)], self.n_states)

    def best(self, by_row: ByRow) -> Vector:
        """The greatest of each state."""
        found = np.full(self.n_states, -np.inf)
        np.maximum.at(found, self.states, by_row)
        return found

    def first(self, rows: RowFlags) -> Choice:
        """Each state's first flagged row, or the number of rows if it has none."""
        found, at = np.full(self.n_states, len(self.states)), np.flatnonzero(rows)
        np.minimum.at(found, self.states[at], at)
        return found

    def greedy(self, by_row: ByRow) -> Choice:
        """Each state's first row among the strictly greatest."""
        return self.first(~(by_row < self.best(by_row)[self.states]))

    def changed(self, **fields: Any) -> "Rows":
        """With these fields, and whatever was worked out from the others."""
        rows, known = dataclasses.replace(self, **fields), vars(self)
        for name, needs in _WORKED_OUT.items():
            if name in known and not needs & fields.keys():
                vars(rows)[name] = known[name]
        return rows

    def discounted(self, discounts: Any, leaks: Any, doubts: Any = 0.0) -> "Rows":
        """With a discount, or one for each row. `leaks` is 1 less it, to within `doubts`."""
        ending = discounts * self.leaks + leaks
        return self.changed(
            weights=self.weights * (discounts[self.owners] if np.ndim(discounts) else discounts),
            stays=discounts * self.stays,
            leaks=ending,
            leak_doubts=self.roundoff * ending + doubts,
        )

    def take(self, rows: Int[np.ndarray, " n"]) -> "Rows":
        """These rows alone. A `Choice` gives its chain."""
        at, owners = spans(self.starts[rows], self.starts[1:][rows])
        by_row = {name: getattr(self, name)[rows] for name in _BY_ROW}
        by_entry = {"owners": owners, "columns": self.columns[at], "weights": self.weights[at]}
        return self.changed(**by_row, **by_entry)

    def mixed(self, shares: ByRow) -> "Rows":
        """The chain of a policy that takes each row with this probability."""
        used = np.flatnonzero(shares)
        rows, shares = self.take(used), shares[used]
        if len(used) == self.n_states:
            return rows
        by_row: Any = {x: np.bincount(rows.states, shares * getattr(rows, x)) for x in _BY_ROW[1:]}
        by_row["leak_doubts"] += self.roundoff * by_row["leaks"]
        by_entry = {"owners": rows.sources, "weights": rows.weights * shares[rows.owners]}
        # The policy's probabilities were rounded too.
        states, roundoff = np.arange(self.n_states), 2 * self.roundoff
        return rows.changed(states=states, roundoff=roundoff, **by_row, **by_entry)

    def stopping(self, rows: RowFlags, rewards: Any = 0.0) -> "Rows":
        """With these rows paying `rewards` and ending at once. Minus infinity bars a row."""
        if not rows.any():
            return self
        at = np.flatnonzero(rows[self.owners])
        columns, weights = self.columns.copy(), self.weights.copy()
        columns[at], weights[at] = self.sources[at], 0
        at = np.flatnonzero(rows)
        paid = np.broadcast_to(rewards, rows.shape)[at]
        sizes = np.where(np.isfinite(paid), abs(paid), 0)
        new = {"stays": 0, "leaks": 1, "rewards": paid, "sizes": sizes, "leak_doubts": 0}
        by_row = {name: getattr(self, name).copy() for name in new}
        for name, values in new.items():
            by_row[name][at] = values
        return self.changed(columns=columns, weights=weights, **by_row)


def flagged(at: Int[np.ndarray, " n"], size: int) -> Bool[np.ndarray, " size"]:
    """Flags that are set at these indices."""
    flags = np.zeros(size, bool)
    flags[at] = True
    return flags
