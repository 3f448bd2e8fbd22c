"""A model with several rewards, on the host: the best policy for a weighted sum, and its totals."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ...core._errors import name_of
from ...models._host import (
    ByRow,
    ChainSolver,
    Choice,
    HostMDP,
    LongRun,
    Rows,
    Vector,
    read_rows,
    repeatable,
)
from .._host import solve_average, solve_total
from .._host.optimiser import Control, Optimiser
from .warm_start import WarmStart, suits_warm_starts

ByObjective = Float[np.ndarray, " objective"]

# Sweeps have settled when they change no value by more than this share.
_SETTLED = 1e-12
# Warm starts are accurate enough unless a total could be this many times the size that matters.
_WIDEST_RANGE = 1e3
TOO_LONG = "The episodes last too long, or the chain mixes too slowly, to be solved in float64."


class Unsolvable(Exception):
    """The question has no answer. Under `jit` the message must travel to where it can be raised."""


class Corner(NamedTuple):
    """What a policy earns from the start.

    Attributes:
        policy: A row for each state or, if it draws its actions, the chance of each row.
        sizes: The totals of the rewards' magnitudes, which are the scale of `totals`.
    """

    policy: Choice | ByRow
    totals: ByObjective
    sizes: ByObjective


class Best(NamedTuple):
    """The certified optimum of a weighted sum.

    Attributes:
        tied: For the average, the rows that are as good as the policy's.
    """

    policy: Choice
    value: float
    bound: float
    tied: Any = None


class Objectives:
    """The model's own reward, and then the `others`. Each solve starts from the last one's answer.

    Args:
        may_compile: Whether JAX may be called, as it may not be from inside a callback.
        limits: The totals of the others that matter, if only some do.
    """

    def __init__(
        self,
        problem: Any,
        others: Float[np.ndarray, "n s a"],
        average: bool,
        may_compile: bool,
        limits: Any = None,
    ) -> None:
        if (model := read_rows(problem, ends=not average)) is None:
            raise Unsolvable("The model is not valid. admjax.check(problem) says why.")
        self.model: HostMDP = model
        self.rows, self.average = model.rows, average
        paid = np.asarray(others, float).reshape(len(others), -1)[:, model.pairs]
        self.tables = np.vstack([self.rows.rewards, paid])
        self.sizes = np.vstack([self.rows.sizes, abs(paid)])
        self._control, self._U = Control(may_compile=may_compile), np.zeros(self.rows.n_states)
        self._policy: Choice | None = None
        self._limits, self._usual = limits, np.zeros(len(self.tables))
        self._warm = WarmStart(self.rows) if not average and suits_warm_starts(self.rows) else None
        if not average:
            self._require_an_end(problem)
            self._optimiser = Optimiser(self.rows, self._control)

    def on_one_thread(self) -> contextlib.AbstractContextManager[Any]:
        """Threads slow down products with single vectors, but stopping them takes time too."""
        if self._warm is None:
            return contextlib.nullcontext()
        from threadpoolctl import threadpool_limits

        return threadpool_limits(1, "blas")

    def improve(self, weights: ByObjective) -> Corner:
        """The best policy for these weights, with no certificate."""
        if self.average:
            found = self._gains(self._weighted(self.rows, weights, slice(None)), self._policy)
            self._policy = found.policy
            return self._corner(found.policy, found.run.shares(self.model.start))
        rewards = weights @ self.tables
        if self._warm and (found := self._warm.maximise(rewards, self._U, self._policy)):
            self._U, self._policy = found
            corner = self._corner(self._policy, visits := self.visits_of(self._policy))
            self._usual = np.maximum(self._usual, corner.sizes)
            if self._limits is not None:
                self._usual[1:] = abs(self._limits)
            if (self.sizes.max(1) * visits.sum() <= _WIDEST_RANGE * self._usual).all():
                return corner
        self._warm = None
        U, policy, _ = self._optimiser.maximise(rewards, self._U, _SETTLED, policy=self._policy)
        if policy is None:
            policy = self.rows.greedy((rewards + self.rows.expect(U)) / self.rows.rates)
        self._U, self._policy = U, policy
        return self._corner(policy, self.visits_of(policy))

    def certify(self, weights: ByObjective, policy: Choice | None = None) -> Best:
        """The best weighted sum of any policy, or that of this one."""
        rows = self.rows if policy is None else self.rows.take(policy)
        rows = self._weighted(rows, weights, slice(None) if policy is None else policy)
        start = self.model.start
        if self.average:
            found = self._gains(rows, self._policy if policy is None else None)
            terms = rows.sizes + rows.total(abs(rows.differences(found.bias)))
            tied = found.excess >= -1e-9 * (terms + abs(found.gains)[rows.states])
            return Best(found.policy, float(start @ found.gains), found.bound, tied)
        how = {"initial": self._U if policy is None else None, "control": self._control}
        totals = solve_total(rows, start > 0, discounted=self.model.gamma < 1, **how)
        if totals is None or not np.isfinite(totals.U).all():
            raise Unsolvable(TOO_LONG)
        return Best(totals.policy, float(start @ totals.U), totals.bound)

    def evaluate(self, shares: ByRow) -> Corner:
        """What the policy that takes each row with this chance earns."""
        used = shares * self.visits(self.rows.mixed(shares))[self.rows.states]
        return Corner(shares, self.tables @ used, self.sizes @ used)

    def visits(self, chain: Rows) -> Vector:
        """The discounted visits to each state or, for the average, its share of the steps."""
        if self.average:
            return LongRun(chain).shares(self.model.start)
        return np.maximum(ChainSolver(chain).solve(self.model.start, transposed=True), 0)

    def visits_of(self, policy: Choice) -> Vector:
        """`visits` for a policy that does not draw, reusing what the last solve has prepared."""
        if self.average:
            return self.visits(self.rows.take(policy))
        if self._warm and (visits := self._warm.visits(policy, self.model.start)) is not None:
            return visits
        return np.maximum(self._optimiser.solver(policy).solve(self.model.start, True), 0)

    def actions(self, policy: Choice) -> np.ndarray:
        """The action of each of a policy's rows."""
        return (self.model.pairs[policy] % self.model.n_actions).astype(np.int32)

    def _corner(self, policy: Choice, visits: Vector) -> Corner:
        return Corner(policy, self.tables[:, policy] @ visits, self.sizes[:, policy] @ abs(visits))

    def _weighted(self, rows: Rows, weights: ByObjective, among: Any) -> Rows:
        tables, sizes = self.tables[:, among], self.sizes[:, among]
        return rows.changed(rewards=weights @ tables, sizes=abs(weights) @ sizes)

    def _gains(self, rows: Rows, policy: Choice | None) -> Any:
        return solve_average(rows, self.model.start, policy=policy, control=self._control)

    def _require_an_end(self, problem: Any) -> None:
        """A policy that never ends would have totals that no mixture could use."""
        if self.rows.leaks.all():
            return
        if (endless := repeatable(self.rows, np.ones(len(self.rows.states), bool))[0]).any():
            state = name_of("state", problem.states, self.rows.states[np.argmax(endless)])
            raise Unsolvable(
                f"With several objectives at gamma=1, every policy must end the episode, but from "
                f"{state} one can go on for ever. Use gamma < 1, or average=True."
            )
