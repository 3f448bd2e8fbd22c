"""A semi-Markov model as the rows that the host's solvers take, and their answers.

With a discount, each row has its own chance to end. For the average, its moves and its reward are
divided by its duration, which gives an ordinary model with the same gains and bias (Schweitzer,
1971). All of this may run inside a callback, so it makes no JAX call.
"""

import itertools
import time
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import unit_roundoff
from ..._numerics.ties import tie_share
from ...core._iteration import Budget, Status
from ...models import SemiMarkovMDP
from ...models._host import (
    ROUNDOFF,
    ByRow,
    ChainSolver,
    HostMDP,
    LongRun,
    Rows,
    closed_classes,
    read_rows,
)
from .._criteria.base import Settings
from .._host import Control, solve_average, solve_total
from .._model.failures import Code, host_status

# A `gamma` may have been rounded on its way in. One so near 1 that this would move its rate by more
# than this share is taken to have come with all its digits, as a Python number does.
_MOST_DOUBT = 1e-3
# A bound above this share of the answer is worth more solves, by the bytes in a number.
_LOOSE = {4: 3e-5, 8: 1e-8}


class Found(NamedTuple):
    """The fields of a solution in the model's type, and those of `derivatives.Known`."""

    U: Float[Array, " s"]
    Q: Float[Array, "s a"]
    gains: Float[Array, " s"]
    actions: Int[Array, " s"]
    error_bound: Float[Array, ""]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    stops: Bool[Array, " s"]
    remainders: Float[Array, "2 s"]
    has_bias: Bool[Array, ""]
    status: Status


class _Spent(Exception):
    """Ends a solve with the code of the cap that it reached."""


def unsolved(model: SemiMarkovMDP, status: Status, xp: Any = np) -> Found:
    """Values of 0, of which nothing is known."""
    shape, dtype = model.durations.shape, model.durations.dtype
    U, far = xp.zeros(shape[0], dtype), xp.full((), np.inf, dtype)
    actions, stops = xp.zeros(shape[0], np.int32), xp.ones(shape[0], bool)
    known = stops, xp.stack([U, U]), xp.zeros((), bool)
    return Found(U, xp.zeros(shape, dtype), U, actions, far, far, actions[0], *known, status)


@np.errstate(all="ignore")
def solved(
    model: SemiMarkovMDP,
    weights: Any,
    settings: Settings,
    status: Status,
    *,
    average: bool,
    may_compile: bool,
) -> Found:
    """The best policy's values or, given its `weights`, another's, unless `status` has a code."""
    host = _read(model, average, ends=not average) if int(status.code) == Code.RUNNING else None
    if host is None:
        return unsolved(model, status if int(status.code) else host_status(Code.BAD_ROW))
    rows = host.rows if weights is None else host.rows.mixed(_shares(model, host, weights, average))
    control = Control(_ticker(settings.budget), may_compile)
    try:
        if average:
            found = _average(host, rows, _durations(model, host), control)
        else:
            found = _total(host, rows, bool(np.asarray(model.discount_rate) > 0), settings, control)
    except _Spent as spent:
        found = host_status(spent.args[0], np.inf)
    except FloatingPointError:
        found = host_status(Code.IMPRECISE, np.inf)
    if isinstance(found, Status):
        return unsolved(model, found)

    fields, policy = found
    exact, dtype = np.stack([fields["U"], fields["gains"]]), model.durations.dtype
    fields["remainders"] = np.nan_to_num(exact - exact.astype(dtype))
    fields["actions"] = host.pairs[policy] % host.n_actions
    fits = abs(exact).max(initial=0, where=exact > -np.inf) <= np.finfo(dtype).max
    blank = unsolved(model, host_status(Code.CONVERGED if fits else Code.OVERFLOW))
    return blank._replace(**{x: np.asarray(fields[x], getattr(blank, x).dtype) for x in fields})


@np.errstate(all="ignore")
def tangent(
    model: SemiMarkovMDP, weights: Any, stops: Any, sides: Any, *, average: bool, transposed: bool
) -> np.ndarray:
    """Solve with the Jacobian of an equation of `derivatives`. NaN if that cannot be done."""
    failed, host = np.full_like(sides, np.nan), _read(model, average, ends=False)
    if host is None or (shares := _shares(model, host, weights, average)) is None:
        return failed
    chain = host.rows.mixed(shares)
    try:
        if average:
            waits = (weights * model.durations).sum(1, dtype=float)
            x = _long_run_tangent(LongRun(chain), waits, sides.astype(float), transposed)
        else:
            x = ChainSolver(chain.stopping(stops)).solve(sides.astype(float), transposed)
    except FloatingPointError:
        return failed
    return x.astype(sides.dtype)


def _read(model: SemiMarkovMDP, average: bool, ends: bool) -> HostMDP | None:
    if (host := read_rows(model._tables, ends=ends)) is None:
        return None
    rows, durations, dtype = host.rows, _durations(model, host), model.durations.dtype
    rate, u = 0.0 if average else float(np.asarray(model.discount_rate)), unit_roundoff(dtype)
    rewards, discounts, losses = model._sojourns(rows.rewards, durations, rate)
    sizes = model._sojourns(rows.sizes, durations, rate).rewards
    # The duration and the rate were rounded too. A mean wait is one over a rounded sum.
    roundoff = (8 + model._from_rates * int(np.diff(rows.starts).max())) * u
    if average:
        per_time = {"rewards": rewards / durations, "sizes": sizes / durations}
        rows = rows.changed(weights=rows.weights / durations[rows.owners], **per_time)
    else:
        doubt = roundoff * rate + (not model._from_rates) * min(u, _MOST_DOUBT * rate)
        rows = rows.changed(rewards=rewards, sizes=sizes, roundoff=roundoff)
        rows = rows.discounted(discounts, losses, doubt * durations * discounts)
    return host._replace(rows=rows.changed(roundoff=roundoff), dtype=dtype)


def _durations(model: SemiMarkovMDP, host: HostMDP) -> ByRow:
    return np.asarray(model.durations, float).ravel()[host.pairs]


def _shares(model: SemiMarkovMDP, host: HostMDP, weights: Any, average: bool) -> Any:
    """The chance of each row or, for the average, its share of its state's time."""
    if (shares := host.shares(weights)) is None or not average:
        return shares
    times = shares * _durations(model, host)
    return times / np.bincount(host.rows.states, times)[host.rows.states]


def _ticker(budget: Budget) -> Any:
    began, rounds = time.monotonic(), itertools.count(1)

    def tick() -> None:
        if budget.max_iterations is not None and next(rounds) > int(budget.max_iterations):
            raise _Spent(Code.OUT_OF_ITERATIONS)
        if budget.max_seconds is not None and time.monotonic() - began > float(budget.max_seconds):
            raise _Spent(Code.OUT_OF_TIME)

    return tick


def _total(
    host: HostMDP, rows: Rows, discounted: bool, settings: Settings, control: Control
) -> Any:
    """The fields that were found and the policy's rows, or else the status of a failure."""
    tol = None if (tol := settings.budget.tol) is None else float(tol)
    initial = None if settings.initial is None else np.asarray(settings.initial, float)
    how: dict[str, Any] = {
        "tol": tol,
        "initial": initial,
        "tie": tie_share(host.dtype),
        "control": control,
    }
    how["discounted"] = discounted
    if (found := solve_total(rows, host.start > 0, **how)) is None:
        return _why_not(rows, host, control)
    if found.code is not Code.CONVERGED:
        return host_status(found.code, found.bound, found.state)
    every, lost, chain = host.rows, np.isneginf(found.U), rows.take(found.policy)
    U, bound = np.where(lost, 0, found.U), found.bound
    # The solver is content with a bound that all rows share, in which the fastest rate dominates.
    if tol is None and bound > (goal := _LOOSE[host.dtype.itemsize] * abs(U).max()) > 0:
        again = solve_total(rows, host.start > 0, **how | {"tol": goal, "initial": U})
        if again is not None and again.code is Code.CONVERGED:
            bound = min(bound, again.bound + abs(again.U - found.U).max(initial=0, where=~lost))
    Q = every.rewards + every.expect(U) + every.stays * U[every.states]
    Q[lost[every.states] | every.any(lost[every.columns] & (every.weights > 0))] = -np.inf
    # An action that is not taken has a discount of its own in doubt.
    rounding = (2 * unit_roundoff(host.dtype) + every.leak_doubts.max()) * abs(U).max()
    fields = {"U": found.U, "Q": host.table(Q), "gains": 0 * U, "residual": found.residual}
    fields |= {"error_bound": bound + rounding, "iterations": found.rounds}
    resting = False if chain.leaks.all() else closed_classes(chain)
    return fields | {"stops": host.terminal | lost | resting}, found.policy


def _why_not(rows: Rows, host: HostMDP, control: Control) -> Status:
    """With no discount, some cycle both pays and costs. Its gain says whether it diverges."""
    endless = rows.stopping(rows.leaks > 0)
    gains = solve_average(endless.changed(leaks=0 * rows.leaks), host.start, control=control).gains
    diverges = gains.max() > rows.roundoff * rows.sizes.max()
    return host_status(Code.UNBOUNDED if diverges else Code.TOO_LONG, state=int(gains.argmax()))


def _average(host: HostMDP, rows: Rows, durations: ByRow, control: Control) -> Any:
    found = solve_average(rows, host.start, tie=tie_share(host.dtype), control=control)
    every, gain, bound = host.rows, host.start @ found.gains, found.bound
    if bound > _LOOSE[host.dtype.itemsize] * abs(gain):
        bound = min(bound, _weighted_bound(rows, host.start, found, control))
    U = found.bias - found.bias[np.argmax(host.terminal)]
    excess = every.rewards + every.total(every.differences(U)) - found.gains[every.states]
    chain = rows.take(found.policy)
    classes = len(np.unique(chain.components[found.run.recurrent]))
    fields = {
        "U": U,
        "Q": host.table(U[every.states] + durations * excess),
        "gains": found.gains,
        "error_bound": bound + 2 * unit_roundoff(host.dtype) * (host.start @ abs(found.gains)),
        "residual": abs(found.excess[found.policy]).max(),
        "iterations": found.rounds,
        "has_bias": classes in (1, found.run.recurrent.sum()),
    }
    return fields, found.policy


def _weighted_bound(rows: Rows, start: np.ndarray, found: Any, control: Control) -> float:
    """A bound on the gain in which each row's rounding counts for the time that is spent there.

    A fast rate has a large rounding, but is soon left. What a backup adds to the bias has the same
    gains as the rewards, and those are found with each row's doubt added, and then taken off. That
    holds if the doubt covers the new bias too.
    """

    def doubts(of: Rows, *biases: np.ndarray) -> ByRow:
        steps = sum(of.total(abs(of.differences(bias))) for bias in biases)
        return (of.roundoff + of.rounding) * (of.sizes + steps)

    gain, bound = start @ found.gains, 0.0
    for own, sign in (rows, 1), (rows.take(found.policy), -1):
        changes = own.rewards + own.total(own.differences(found.bias))
        padding = 2 * doubts(own, found.bias)
        for _ in range(3):
            paid, sizes = changes + sign * padding, abs(changes) + padding
            moved = own.changed(rewards=paid, sizes=sizes, roundoff=3 * ROUNDOFF)
            try:
                other = solve_average(moved, start, policy=found.policy, control=control)
            except FloatingPointError:
                return np.inf
            if ((needed := doubts(own, found.bias, other.bias)) <= padding).all():
                break
            padding = np.maximum(padding, 2 * needed)
        else:
            return np.inf
        bound = max(bound, abs(start @ other.gains - gain) + other.bound)
    return bound


def _long_run_tangent(run: LongRun, waits: Any, sides: Any, transposed: bool) -> np.ndarray:
    """The bias and gains for `L gains = sides[0]` and `waits gains + L bias = sides[1]`.

    `L` is one less the chain of the decisions, and `run` is the same chain in time.
    """
    limit = run.shares if transposed else run.gains

    def total(rewards: np.ndarray) -> np.ndarray:
        return run.bias(rewards - limit(rewards), transposed)

    if transposed:
        later = total(sides[0])
        return np.stack([total(sides[1] - later), limit(sides[1]) + later]) / waits
    drift, rewards = sides / waits
    rise = total(drift)
    return np.stack([total(rewards - rise), limit(rewards) + rise])
