"""From a user's question to the host's solvers, and from their answers to a `Solution`."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from ..._numerics.arrays import unit_roundoff
from ..._numerics.ties import tie_share
from ..._numerics.xla.mesh import whole
from ...core import FiniteProblem
from ...core._iteration import Status
from ...models._host import (
    ROUNDOFF,
    ByRow,
    ChainSolver,
    Choice,
    HostMDP,
    LongRun,
    Rows,
    Solve,
    StateFlags,
    Vector,
    closed_classes,
    read_rows,
)
from .._criteria.base import Settings
from .._model.failures import Code, host_status
from .._model.model import PolicyTable
from .._solution import AverageSolution, Solution
from .average import solve_average
from .optimiser import Control
from .total import solve_total

# Larger ones might add up to more than float64 holds.
_LARGEST_REWARD = 1e280


class Asked(NamedTuple):
    """A question. `policy` is the one to evaluate, or `None` to find the best."""

    problem: FiniteProblem
    policy: PolicyTable | None
    settings: Settings
    average: bool


class Answered(NamedTuple):
    """An answer, and what its derivative solves with: the policy's long run, or its `totals`."""

    solution: Solution
    status: Status
    chain: Solve | LongRun


@np.errstate(all="ignore")
def answer(asked: Asked, swept: Solution | None, control: Control) -> Answered | None:
    """The host's answer to a concrete question, or `None` if the device must decide it.

    That is so for any question that is not valid, since the device names what is wrong.

    Args:
        swept: What the device has found so far.
    """
    if (model := read_rows(asked.problem, ends=not asked.average)) is None:
        return None
    rows, initial, misses = model.rows, asked.settings.initial, model.misses
    if rows.sizes.max() > _LARGEST_REWARD:
        return None
    if initial is not None and not np.isfinite(initial := np.asarray(initial, float)).all():
        return None
    if asked.policy is not None:
        if (shares := model.shares(asked.policy)) is None:
            return None
        rows, misses = rows.mixed(shares), np.bincount(rows.states, shares * misses)
    tol = None if (tol := asked.settings.budget.tol) is None else float(tol)
    if asked.average:
        found = _average(model, rows, swept, control)
    else:
        if swept is not None:
            initial = np.nan_to_num(np.asarray(swept.U, float), posinf=0, neginf=0)
        found = _total(model, rows, misses, tol, initial, control)
    if found is None:
        return None

    fields, code, state, chain = found
    U, dtype, limits = fields["U"], model.dtype, np.finfo(model.dtype)
    if code is Code.CONVERGED and not abs(U).max(initial=0, where=-np.inf < U) <= limits.max:
        code = Code.OVERFLOW
    bound = fields["error_bound"] if code < Code.OVERFLOW and fields["error_bound"] >= 0 else np.inf
    bound = bound * (1 + 4 * unit_roundoff(dtype)) + float(limits.tiny) * (bound > 0)
    if code is Code.CONVERGED and tol is not None and tol < bound < np.inf:
        code = Code.IMPRECISE
    chosen = fields.pop("policy")
    fields = {name: np.asarray(x, dtype) for name, x in (fields | {"error_bound": bound}).items()}
    rounds = fields.pop("iterations") + (0 if swept is None else np.asarray(swept.iterations))
    fields |= {
        "iterations": np.asarray(rounds, np.int32),
        "converged": np.asarray(code is Code.CONVERGED),
    }
    if asked.policy is None:
        fields["policy"] = (model.pairs[chosen] - model.n_actions * np.arange(len(U))).astype(
            np.int32
        )
    elif asked.policy.ndim == 2:
        fields["policy"] = np.asarray(asked.policy, dtype)
    else:
        fields["policy"] = np.asarray(asked.policy)
    kind = AverageSolution if asked.average else Solution
    solution = kind(**_placed(fields, asked, swept), trace=None if swept is None else swept.trace)
    return Answered(solution, host_status(code, bound, state), chain)


def _totals_along(rows: Rows, policy: Choice, lost: StateFlags, may_rest: bool) -> Solve:
    """`ChainSolver.solve`, made when first needed. Nothing counts at lost states or at rest."""

    @functools.cache
    def prepared() -> tuple[ChainSolver, np.ndarray]:
        chain = rows.take(policy)
        stopped = lost | (closed_classes(chain) if may_rest else chain.rates == 0)
        return ChainSolver(chain.stopping(stopped)), ~stopped

    def solve(sides: Vector, transposed: bool) -> Vector:
        solver, moving = prepared()
        return moving * solver.solve(moving * sides, transposed)

    return solve


def placement(*data: Any) -> Any:
    """Where JAX would put a result of `data`: with a committed array, or else nowhere special."""
    tied = (x for x in jax.tree.leaves(data) if isinstance(x, jax.Array) and x.committed)
    place = next((x.sharding for x in tied), None)
    return whole(place.mesh) if isinstance(place, NamedSharding) else place


def _placed(fields: dict[str, Any], asked: Asked, swept: Solution | None) -> dict[str, Any]:
    if swept is None:
        return jax.device_put(fields, placement(asked))
    olds = {name: getattr(swept, name) for name in fields}
    places = {name: old.sharding if old.committed else None for name, old in olds.items()}
    return {name: jax.device_put(x, places[name]) for name, x in fields.items()}


def _total(
    model: HostMDP,
    rows: Rows,
    misses: ByRow,
    tol: float | None,
    initial: Vector | None,
    control: Control,
) -> tuple[dict[str, Any], Code, int, Any] | None:
    how = {"tol": tol, "initial": initial, "tie": tie_share(model.dtype), "control": control}
    how["discounted"] = model.gamma < 1
    # The bound also covers the rows as they are stored, unless what they miss adds up to too much.
    stored = rows.changed(leak_doubts=np.maximum(rows.leak_doubts, misses))
    found = solve_total(stored, model.start > 0, **how)
    is_loose = (
        found is None
        or found.code is Code.TOO_LONG
        or (found.code < Code.ENDLESS and found.bound == np.inf)
    )
    if is_loose and (misses > rows.leak_doubts).any():
        found = solve_total(rows, model.start > 0, **how)
    if found is None:
        return None
    every, lost, Q = model.rows, np.isneginf(found.U), found.Q
    U = np.where(lost, 0, found.U)
    if rows is not every:
        Q = every.rewards + every.expect(U) + every.stays * U[every.states]
        Q[every.any(lost[every.columns] & (every.weights > 0))] = -np.inf
        Q[lost[every.states] & (every.stays > 0)] = -np.inf
    # The results are rounded, and so were the start's probabilities.
    u, begun = unit_roundoff(model.dtype), U[model.start > 0]
    rounding = (u + np.log2(16 * len(U)) * ROUNDOFF) * abs(U).max() + 2 * u * np.ptp(begun)
    fields = {
        "U": found.U,
        "Q": model.table(Q.astype(model.dtype, copy=False)),
        "policy": found.policy,
        "value": -np.inf if model.start[lost].any() else (model.start * U).sum(),
        "error_bound": found.bound + rounding,
        "residual": found.residual,
        "iterations": found.rounds,
    }
    return fields, found.code, found.state, _totals_along(rows, found.policy, lost, found.may_rest)


def _average(
    model: HostMDP, rows: Rows, swept: Solution | None, control: Control
) -> tuple[dict[str, Any], Code, int, Any] | None:
    every, policy = model.rows, None
    if swept is not None and rows is every:
        pairs = np.arange(rows.n_states) * model.n_actions + np.asarray(swept.policy)
        policy = np.searchsorted(model.pairs, pairs)
    try:
        how = {"policy": policy, "tie": tie_share(model.dtype), "control": control}
        found = solve_average(rows, model.start, **how)
    except FloatingPointError:
        return None
    U, gain = found.bias - found.bias[np.argmax(model.terminal)], (model.start * found.gains).sum()
    excess = found.excess
    if rows is not every:
        excess = every.rewards + every.total(every.differences(U)) - found.gains[every.states]
    fields = {
        "U": U,
        "Q": model.table(U[every.states] + excess),
        "policy": found.policy,
        "gains": found.gains,
        "gain": gain,
        "value": gain,
        "error_bound": found.bound,
        "residual": abs(found.excess[found.policy]).max(),
        "iterations": found.rounds,
    }
    return fields, Code.CONVERGED, 0, found.run
