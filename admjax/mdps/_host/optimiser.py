"""The greatest total reward: sweeps in place while they settle quickly, then policy iteration.

Sweeps cost as much as the model takes to mix, and a linear solve costs the same however slow that
is. Nothing here is trusted: `certificate.py` checks the answer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...models._host import (
    FEW_STATES,
    WIDEST_BAND,
    ByRow,
    ChainSolver,
    Choice,
    Rows,
    Sweeper,
    Vector,
    flagged,
    route,
)

# About as many sweeps of the whole model as a few linear solves cost.
_PATIENCE, _MOST_SWEEPS = 128, 10**5
_MOST_ROUNDS = 10_000
# A narrow band seldom needs more rounds than this, and until then it compiles no sweeps.
_ROUNDS_UNSWEPT = 6
_BRIEF_LEAK = 1e-10


class Control(NamedTuple):
    """How a solve on the host may run.

    Attributes:
        tick: Is called between rounds, and may raise to end the solve.
        may_compile: Whether JAX may be called, as it may not be from inside a callback.
    """

    tick: Callable[[], None] = lambda: None
    may_compile: bool = True


class Found(NamedTuple):
    """Values, their policy unless sweeps found them, and whether they could rise no further."""

    U: Vector
    policy: Any
    settled: bool


class Optimiser:
    """For rows on which every policy that never leaks loses reward for ever.

    Args:
        components, ranks: As for `Sweeper`.
        may_loop: Whether there may be such a policy.

    Attributes:
        acyclic: Whether it is known that no state comes round again.
        sweeping: Whether sweeps are still tried first.
        rounds: The runs of sweeps and the evaluations so far.
    """

    def __init__(
        self,
        rows: Rows,
        control: Control,
        components: Any = None,
        ranks: Any = None,
        may_loop: bool = False,
    ) -> None:
        self.rows, self._control, self._may_loop, self.rounds = rows, control, may_loop, 0
        self._sweep = Sweeper(rows, components, ranks, control.may_compile)
        self._last: tuple[Choice, ChainSolver] | None = None
        self.acyclic = components is not None and components.max() == rows.n_states - 1
        self._narrow = (
            rows.n_states > FEW_STATES and not self.acyclic and rows.bandwidth <= WIDEST_BAND
        )
        self.sweeping = not self._narrow

    def maximise(
        self,
        rewards: ByRow,
        U: Vector,
        share: float,
        amount: float = np.inf,
        *,
        policy: Choice | None = None,
        slack: Any = 0.0,
    ) -> Found:
        """From the values `U` or, where there are no sweeps, from a `policy` that ends.

        Args:
            share, amount: The change at which sweeps have settled.
            slack: The gain that is not worth a change of policy.

        Raises:
            FloatingPointError: If no policy ends soon enough to be evaluated.
        """
        if self.sweeping:
            self._control.tick()
            U, self.sweeping = self._sweep(rewards, U, self._first_sweeps(), share, amount)
            self.rounds, policy = self.rounds + 1, None
            if self.sweeping:
                return Found(U, None, True)
        policy = self._ending(self._greedy(rewards, U)) if policy is None else policy
        try:
            U = self._evaluate(policy, rewards)
        except FloatingPointError:
            policy = self._prompt(rewards)
            U = self._evaluate(policy, rewards)
        return self._iterate(rewards, U, policy, slack)

    def solver(self, policy: Choice) -> ChainSolver:
        """That of a policy's chain. The last one is kept."""
        if self._last is None or not np.array_equal(self._last[0], policy):
            self._last = policy, ChainSolver(self.rows.take(policy), checked=False)
            self.rounds += 1
        return self._last[1]

    def _iterate(self, rewards: ByRow, U: Vector, policy: Choice, slack: Any) -> Found:
        highest = np.full_like(U, -np.inf)
        for done in range(_MOST_ROUNDS):
            better = self._improved(rewards, U, policy, slack)
            # Rounding could keep changing the policy, but it cannot keep setting records.
            if better is policy or not (highest < U).any():
                return Found(U, policy, True)
            highest = np.maximum(highest, U)
            if (swept := done - self._narrow * _ROUNDS_UNSWEPT) >= 0:
                # An improvement alone may carry news of a reward only one state further.
                ahead, _ = self._sweep(rewards, U, min(8 << swept // 4, 4 * _PATIENCE))
                better = self._improved(rewards, ahead, better, 0.0)
            try:
                U, policy = self._evaluate(better, rewards), better
            except FloatingPointError:
                break
        return Found(U, policy, False)

    def _first_sweeps(self) -> int:
        if self.rows.n_states <= FEW_STATES:
            return min(max(self.rows.n_states // 4, 8), _PATIENCE)
        return int(_PATIENCE / max(self._sweep.cyclic_share, _PATIENCE / _MOST_SWEEPS))

    def _greedy(self, rewards: ByRow, U: Vector) -> Choice:
        rows = self.rows
        return rows.greedy(
            rewards + rows.expect(U) - rows.rates * U[rows.states] if U.any() else rewards
        )

    def _improved(self, rewards: ByRow, U: Vector, policy: Choice, slack: Any) -> Choice:
        """Only a clear gain changes the policy, so it keeps ending unless a cycle pays."""
        rows, ahead = self.rows, self.rows.expect(U)
        noise = rows.rounding * (abs(rewards) + rows.expect_sizes(U, ahead))
        least = (rewards + ahead - noise) / rows.rates
        kept = least[policy] + 2 * noise[policy] / rows.rates[policy]
        best = rows.best(least)
        if not (gains := best > kept + slack).any():
            return policy
        return np.where(
            gains, rows.first(least >= np.where(gains, best, np.inf)[rows.states]), policy
        )

    def _evaluate(self, policy: Choice, rewards: ByRow) -> Vector:
        self._control.tick()
        return self.solver(policy).solve(rewards[policy])

    def _ending(self, policy: Choice) -> Choice:
        """The policy wherever it may end, and elsewhere a way to those states."""
        rows = self.rows
        if not self._may_loop:
            return policy
        _, ends = route(rows, flagged(policy, len(rows.states)), np.zeros(rows.n_states, bool))
        if ends.all():
            return policy
        return np.where(ends, policy, route(rows, np.isfinite(rows.rewards), ends)[0])

    def _prompt(self, rewards: ByRow) -> Choice:
        """One of the quickest policies. Another may surely end, yet take exponentially long."""
        rows = self.rows
        hurried = rows.changed(leaks=rows.leaks + _BRIEF_LEAK * rows.rates)
        quickest = Optimiser(hurried, self._control)
        costs = np.where(np.isfinite(rewards), -rows.rates, -np.inf)
        policy = route(rows, np.isfinite(rewards), np.zeros(rows.n_states, bool))[0]
        found = quickest._iterate(costs, quickest._evaluate(policy, costs), policy, 0.5)
        return self._ending(found.policy)
