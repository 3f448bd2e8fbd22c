"""Multi-agent A*: the best joint plan of a team."""

import hashlib
import heapq
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from ..._numerics.ties import first_best
from ...core._iteration import CONVERGED, FIRST_FAILURE, OUT_OF_ITERATIONS, OUT_OF_TIME, Budget
from ...models import DecPOMDP
from .._plans.host_game import KEY_ERROR, MOST_NUMBERS, HostGame, host_budget, keys_of, plan_horizon
from .._plans.plan_sets import Plans
from . import bayesian_game as bayesian
from .bayesian_game import Rule, Table
from .occupancy import Occupancy, advance, at_start, earned_after, plans_of
from .shared_information import SharingBound
from .solution import TeamSolution, plan_solution

_MOST_BYTES = 10**9
# Partial rules are extended this many at a time, or fewer if their tables are large.
_BATCH, _BATCH_NUMBERS = 128, 2**21
# The work that the bound may take at the start, and at any later occupancy.
_FIRST_BUDGET, _LATER_BUDGET = 5e7, 2e6
_WORK_PER_SECOND = 5e7
# A search that is still open after this many iterations starts again with more work on its bound.
_PATIENCE, _SECOND_EFFORT = 1000, 8
# A greedy completion keeps about this many joint types, and fewer once time is up.
_GREEDY_TYPES, _HASTY_TYPES = 256, 16

_OUT_OF_MEMORY = FIRST_FAILURE
_OBSTACLES = {
    CONVERGED: "cannot certify tol in this precision",
    OUT_OF_ITERATIONS: "reached max_iterations",
    OUT_OF_TIME: "ran out of time",
    _OUT_OF_MEMORY: "ran out of memory",
}


def multiagent_a_star(
    team: DecPOMDP,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_iterations: int | None = None,
    max_seconds: float | None = None,
    throw: bool = True,
) -> TeamSolution:
    """The best joint plan, by heuristic search with history clustering. It runs on the host.

    The search fixes one action at a time, for sets of histories that a player has no reason to
    tell apart. Its bound lets the players share their observations one step late. Whenever it
    stops, the optimum lies in `[value, value + error_bound]`. Under `grad`, the derivative of
    `value` is that of the plan found.

    Args:
        team: The model.
        horizon: The number of steps; by default the model's own.
        tol: The `error_bound` to reach. By default, only rounding is allowed.
        max_iterations: A cap on the batches of partial plans that are extended.
        max_seconds: A cap on running time. With it, falling short is no error: read `.converged`.
        throw: Whether to raise a `RuntimeError` if the search stops short, as it does once it
            holds a gigabyte.

    Example:
        >>> import admjax as adm
        >>> best = adm.games.multiagent_a_star(adm.problems.lost_hiker(), horizon=2)
        >>> round(float(best.value), 2), best.policy[0].actions.tolist()[0]
        (7.36, 0)
    """
    instead = " For an endless task, use games.controller_gradient_ascent."
    horizon = plan_horizon(team, horizon, instead)
    budget, tables = host_budget(tol, max_iterations, max_seconds), HostGame(team, DecPOMDP)
    search = _Search(tables, horizon, budget)
    code = search.run()

    merging = 2 * search.merge_error * tables.scale(horizon)
    rounding = tables.rounding(horizon, search.value) + merging
    gap = max(search.upper_bound, search.finished) - search.value + rounding
    converged = code == CONVERGED if budget.tol is None else gap <= budget.tol
    if throw and max_seconds is None and not converged:
        raise RuntimeError(
            f"The search {_OBSTACLES[code]}, with the optimum in "
            f"[{search.value:.8g}, {search.value + gap:.8g}]. Loosen tol=, or pass max_seconds= "
            "for the best plan so far."
        )
    return plan_solution(team, search.plans, search.value, gap, search.iterations, converged)


class _Turn(NamedTuple):
    """One player's choice of a rule, after those of the players before it.

    Attributes:
        order: The player's types, the most decisive first.
        optimistic: The later players' table if each type of this one got its way in every entry.
        losses: What each action of each type, in `order`, takes from `optimistic`.
    """

    now: Occupancy
    fixed: tuple[Rule, ...]
    order: Int[np.ndarray, " type"]
    optimistic: Table
    losses: Table


class _Batch(NamedTuple):
    """Actions for the first few types of a turn, by falling bound."""

    turn: _Turn
    actions: Int[np.ndarray, "n assigned"]
    bounds: Float[np.ndarray, " n"]


class _Search:
    """Best-first search over batches of partial rules, with greedy completions to prune by."""

    def __init__(self, tables: HostGame, horizon: int, budget: Budget) -> None:
        self.tables, self.horizon, self.budget = tables, horizon, budget
        self.deadline = time.monotonic() + budget.max_seconds
        self.value, self.upper_bound = -math.inf, math.inf
        self.merge_error, self.iterations = 0.0, 0
        # A bound no higher than this is not worth following.
        self._threshold = -math.inf
        # The best value of a finished branch. Its plan, which settles ties, may earn a hair less.
        self.finished = -math.inf
        self.plans: list[Plans] = []
        self._ticket = itertools.count(0, -1)
        # The numbers that one joint type turns into in a step.
        self._width = tables.O.shape[-1] * max(tables.n_states, len(tables.T))
        self._begin(effort=1)

    def _begin(self, effort: int) -> None:
        self.heuristic, self._effort = SharingBound(self.tables, self.horizon), effort
        self._heap: list[tuple[float, int, _Batch]] = []
        self._reached: dict[bytes, float] = {}
        self._bytes, self._until_greedy = 0, 0
        self._visit(at_start(self.tables))

    def run(self) -> int:
        """Search until the best plan is known, or give the code of what stood in the way."""
        while self._heap and (top := -self._heap[0][0]) > self._threshold:
            self.upper_bound = min(self.upper_bound, top)
            if self.upper_bound <= self._threshold:
                break
            if time.monotonic() > self.deadline:
                return OUT_OF_TIME
            if self.iterations >= self.budget.max_iterations:
                return OUT_OF_ITERATIONS
            if self._is_full():
                return _OUT_OF_MEMORY
            self.iterations += 1
            if self.iterations == _PATIENCE and self.heuristic.cut:
                self._begin(_SECOND_EFFORT)
            else:
                self._extend(heapq.heappop(self._heap)[2])
        self.upper_bound = max(self.value, min(self.upper_bound, self._threshold))
        return CONVERGED

    def _visit(self, now: Occupancy) -> None:
        """Open the next step, unless an equal occupancy was reached with as much reward."""
        self.merge_error = max(self.merge_error, now.merge_error)
        content = repr((now.time, now.mass.shape)).encode() + keys_of(now.mass.reshape(1, -1))[0]
        key = hashlib.blake2b(content, digest_size=16).digest()
        slack = KEY_ERROR * min(abs(now.earned), self.tables.scale(1))
        if now.earned <= self._reached.get(key, -math.inf) + slack:
            return
        self._reached[key] = now.earned
        table = self._table(now)
        self._until_greedy -= 1
        if self._until_greedy < 0:
            self._complete_greedily(now, table)
            self._until_greedy = 8 * (self.horizon - now.time)
        self._open(now, (), table)

    def _table(self, now: Occupancy) -> Table:
        """The game of the next step, with the bound on all later steps in its payoffs."""
        tables, rows = self.tables, now.mass.reshape(-1, self.tables.n_states)
        chances = rows.sum(1, keepdims=True)
        live = chances[:, 0] > 0
        budget = self._effort * (_LATER_BUDGET if now.time else _FIRST_BUDGET)
        budget = min(budget, (self.deadline - time.monotonic()) * _WORK_PER_SECOND / 2)
        payoffs = np.zeros((len(rows), len(tables.T)))
        bounds = self.heuristic(rows[live] / chances[live], self.horizon - now.time, budget)
        payoffs[live] = tables.gamma**now.time * chances[live] * bounds
        shape = *now.mass.shape[:-1], *tables.n_actions
        return bayesian.interleaved(payoffs.reshape(shape), tables.n_players)

    def _open(self, now: Occupancy, fixed: tuple[Rule, ...], table: Table) -> None:
        """Begin the turn of the next player."""
        waiting = self.tables.n_players - len(fixed)
        bound = now.earned + float(bayesian.relaxed_value(table, waiting))
        if bound <= self._threshold:
            return
        if waiting == 1 and now.time + 1 == self.horizon:
            self.finished = max(self.finished, bound)
            return self._offer(now, (*fixed, first_best(table)))
        best = table.max(1, keepdims=True)
        losses = best - table
        order = np.argsort(-losses.reshape(len(table), -1).sum(1), kind="stable")
        turn = _Turn(now, fixed, order, best.sum((0, 1)), losses[order])
        self._bytes += _size(turn)
        unassigned = np.zeros((1, 0), np.min_scalar_type(table.shape[1]))
        self._push(_Batch(turn, unassigned, np.array([bound])))

    def _extend(self, batch: _Batch) -> None:
        """Work on the best of a batch, and put back the rest."""
        turn, actions, bounds = batch
        (types, count), assigned = turn.losses.shape[:2], actions.shape[1]
        room = min(_BATCH, 1 + _BATCH_NUMBERS // turn.losses.size)
        taken = 1 if assigned == types else room
        self._push(_Batch(turn, actions[taken:], bounds[taken:]))
        actions = actions[:taken][bounds[:taken] > self._threshold]
        tables = turn.optimistic - turn.losses[np.arange(assigned), actions].sum(1)
        if assigned == types:
            fixed = *turn.fixed, actions[0, np.argsort(turn.order)].astype(int)
            if len(fixed) < self.tables.n_players:
                return self._open(turn.now, fixed, tables[0])
            return self._visit(advance(self.tables, turn.now, fixed))

        tables = np.moveaxis(tables, 0, -1)
        for losses in turn.losses[assigned:]:
            tables = tables[..., None, :] - np.moveaxis(losses, 0, -1)[..., None]
            tables = tables.reshape(*turn.optimistic.shape, count * len(actions))
            bounds = turn.now.earned + bayesian.relaxed_value(tables, turn.optimistic.ndim // 2)
            kept = np.flatnonzero(bounds > self._threshold)
            chosen, parents = np.divmod(kept, len(actions))
            actions = np.column_stack([actions[parents], chosen.astype(actions.dtype)])
            tables, bounds = tables[..., kept], bounds[kept]
            if not 0 < len(kept) <= room:
                break
        order = np.argsort(-bounds, kind="stable")
        self._bytes += actions.nbytes + bounds.nbytes + 500
        self._push(_Batch(turn, actions[order], bounds[order]))

    def _push(self, batch: _Batch) -> None:
        if len(batch.bounds) and batch.bounds[0] > self._threshold:
            heapq.heappush(self._heap, (-float(batch.bounds[0]), next(self._ticket), batch))

    def _complete_greedily(self, now: Occupancy, table: Table) -> None:
        players = self.tables.n_players
        while now.earned + bayesian.relaxed_value(table, players) > self._threshold:
            rules = bayesian.alternating_maximization(table, players)
            if now.time + 1 == self.horizon:
                return self._offer(now, rules)
            late = time.monotonic() > self.deadline
            if self.plans and (late or self._is_too_wide(now)):
                return
            wanted = _HASTY_TYPES if late else _GREEDY_TYPES
            joint_types = min(wanted, MOST_NUMBERS / 4 / self._width)
            now = advance(self.tables, now, rules, max(1, round(joint_types ** (1 / players))))
            table = self._table(now)

    def _offer(self, now: Occupancy, rules: Sequence[Rule]) -> None:
        """Keep a complete plan if it is the best so far."""
        if (value := earned_after(self.tables, now, rules)) > self.value:
            self.value, self.plans = value, plans_of(self.tables, now, rules)
            tol = self.budget.tol
            self._threshold = value + (float(self.tables.tie(value)) if tol is None else tol / 2)

    def _is_too_wide(self, now: Occupancy) -> bool:
        """Whether the step after `now` could need too large an array."""
        size = math.prod(now.mass.shape[:-1]) * self._width
        return now.time + 1 < self.horizon and size > MOST_NUMBERS // 4

    def _is_full(self) -> bool:
        """Whether the next step would not fit, even after dropping what has been pruned."""
        if self._bytes > _MOST_BYTES:
            self._heap = [entry for entry in self._heap if -entry[0] > self._threshold]
            heapq.heapify(self._heap)
            batches = [entry[2] for entry in self._heap]
            self._bytes = sum({id(batch.turn): _size(batch.turn) for batch in batches}.values())
            self._bytes += sum(b.actions.nbytes + b.bounds.nbytes + 500 for b in batches)
            self._bytes += 150 * len(self._reached)
            if self._bytes > 0.8 * _MOST_BYTES:
                return True
        return self._is_too_wide(self._heap[0][2].turn.now)


def _size(turn: _Turn) -> int:
    """About how many bytes a turn keeps alive."""
    return turn.losses.nbytes + turn.optimistic.nbytes + turn.now.mass.nbytes + 2000
