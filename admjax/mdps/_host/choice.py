"""Whether the device or the host solves a model. A sample of its rows decides, so it costs little.

The device is fastest where a model mixes quickly. The host compiles nothing for a small model,
searches a graph in linear time, and solves linear systems however slowly they mix.
"""

import dataclasses
import enum
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.xla.tracing import is_outermost, under_jit
from ...core._iteration import Status, close_progress, show_progress
from ...models import DiscreteMDP
from ...models._host import FEW_STATES, WIDEST_BAND
from ...models._mdp import is_stored, outcome_shape
from ...models._operators import with_joined_tables
from .._criteria.base import Settings
from .._model.failures import Code, host_status
from .._solution import Solution
from .derivatives import with_host_derivatives
from .optimiser import Control
from .solutions import Answered, Asked, answer

# From a problem, a policy, the settings, and whether the solve is a brief probe.
Compiled = Callable[[Any, Any, Settings, bool], tuple[Solution, Status]]

_SAMPLE, _SEARCH_DEPTH = 64, 64
# Below this discount, sweeps are quick however a model mixes.
_SLOW_DISCOUNT = 0.998
_FEW_OUTCOMES, _THIN_STATE = 2**15, 32
# The most outcomes to list for a problem without tables: for the average, and otherwise.
_MOST_LISTED = {True: 2**26, False: 2**22}
# How long the device has before the host takes over: sweeps for the average, and otherwise rounds.
_BRIEF = {True: 2**13, False: 64}
# The sweeps' gain stands if its bound is this share of it, by the bytes in a number.
_GOOD_ENOUGH = {4: 1e-4, 8: 1e-6}


class Way(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    DEVICE_FIRST = enum.auto()


def way_for(problem: Any, average: bool) -> Way:
    """The way that suits a concrete problem."""
    gamma, n = 1.0 if average else float(np.asarray(problem.gamma)), problem.n_states
    if gamma < _SLOW_DISCOUNT and n > FEW_STATES:
        return Way.DEVICE
    if not is_stored(problem):
        if gamma < _SLOW_DISCOUNT:
            return Way.DEVICE
        outcomes = n * problem.n_actions * outcome_shape(problem).shape[0]
        return Way.DEVICE_FIRST if outcomes <= _MOST_LISTED[bool(average)] else Way.DEVICE
    dense = isinstance(problem, DiscreteMDP)
    table = problem.T if dense else problem.probs
    if len(getattr(table, "devices", tuple)()) > 1 or np.ndim(table) != 3:
        return Way.DEVICE_FIRST if average and table.is_fully_addressable else Way.DEVICE
    states = np.arange(0, n, max(n // _SAMPLE, 1) | 1)
    possible = np.asarray(table)[states] != 0
    if problem._mask is not None:
        possible &= np.asarray(problem._mask)[states, :, None]
    spilled = 0 if dense or problem.overflow is None else len(problem.overflow.rows)
    outcomes = n * np.count_nonzero(possible) / len(states) + spilled
    # The device sweeps a small sparse model in one kernel, which soon makes up for compiling it.
    if n <= (FEW_STATES if dense else FEW_STATES // 2) and outcomes <= _FEW_OUTCOMES:
        return Way.HOST
    if gamma < (1 if dense else _SLOW_DISCOUNT):
        return Way.DEVICE
    if gamma == 1 and not average and outcomes <= max(_THIN_STATE * n, 8 * _FEW_OUTCOMES):
        return Way.HOST
    at = np.nonzero(possible)
    reached = at[2] if dense else np.asarray(problem.successors)[states][at]
    far = np.count_nonzero(abs(reached - states[at[0]]) > WIDEST_BAND)
    is_narrow = far <= len(reached) / 10 or _is_like_a_line(problem)
    return Way.HOST if is_narrow else Way.DEVICE_FIRST


def _is_like_a_line(problem: Any) -> bool:
    """Whether searches from a few states go far and stay narrow, however those are numbered."""
    dense, n = isinstance(problem, DiscreteMDP), problem.n_states
    table, deep = np.asarray(problem.T if dense else problem.probs), 0
    successors = np.broadcast_to(np.arange(n) if dense else problem.successors, table.shape)
    for origin in n // 4, n // 2, 3 * n // 4:
        seen, newest = {origin}, [origin]
        for _ in range(_SEARCH_DEPTH):
            reached = np.unique(successors[newest][table[newest] != 0])
            newest = list(set(reached[(reached >= 0) & (reached < n)].tolist()) - seen)
            if len(newest) > 2 * WIDEST_BAND:
                return False
            if not newest:
                break
            seen.update(newest)
        deep += bool(newest)
    return deep >= 2


def is_concrete(*data: Any) -> bool:
    """Whether the host can read these numbers now."""
    return not is_traced(data) and (is_outermost() or not under_jit())


def by_structure(
    asked: Asked, compiled: Compiled, free: bool, mesh: Mesh | None
) -> tuple[Solution, Status]:
    """The solution, by whichever way suits. Under `grad` alone the numbers are concrete too.

    Args:
        free: Whether any method will do. If not, the host only mends the device's shortfalls.
    """
    problem, policy, settings, average = asked
    budget, known = settings.budget, stop_gradients(asked)
    counts = budget.max_iterations is not None
    way = Way.DEVICE
    if (average if counts or mesh is not None else True) and is_concrete(known):
        way = Way.DEVICE if mesh and mesh.is_multi_process else way_for(known.problem, average)
    if way is Way.DEVICE or (mesh is not None and is_traced(asked)):
        return compiled(problem, policy, settings, False)

    began, swept, status = time.monotonic(), None, None
    if way is Way.DEVICE_FIRST or counts or mesh is not None or not free:
        brief = settings._replace(budget=budget.capped(np.asarray(_BRIEF[bool(average)], np.int32)))
        swept, status = compiled(problem, policy, brief, not counts)
        if not _falls_short(stop_gradients(swept), status, known):
            return swept, status
    if mesh is not None:
        known = known._replace(problem=with_joined_tables(known.problem))
    found = _on_host(known, stop_gradients(swept), began)
    if found and (found.status.converged or status is None or not status.converged):

        def on_device(problem: Any, policy: Any) -> Solution:
            return compiled(problem, policy, settings, False)[0]

        return with_host_derivatives(asked, found, on_device), found.status
    if status is None or (status.code == Code.OUT_OF_ITERATIONS and not counts):
        if budget.max_seconds is not None:
            left = np.maximum(budget.max_seconds - (time.monotonic() - began), 1e-6)
            budget = dataclasses.replace(
                budget, max_seconds=np.asarray(left, budget.max_seconds.dtype)
            )
        swept, status = compiled(problem, policy, settings._replace(budget=budget), False)
    if status.code == Code.COARSE_GAIN:  # Its advice is to go to the host.
        status = host_status(Code.IMPRECISE, float(status.details["number"]))
    return swept, status  # pyright: ignore[reportReturnType]


def _falls_short(solution: Any, status: Status, asked: Asked) -> bool:
    code, budget = Code(int(status.code)), asked.settings.budget
    if code is Code.OUT_OF_ITERATIONS:
        return budget.max_iterations is None
    if code is not Code.CONVERGED:
        return code in (Code.IMPRECISE, Code.COARSE_GAIN, Code.TOO_LONG)
    bound = float(solution.error_bound)
    if not asked.average:
        return bound == np.inf
    gains, share = np.asarray(solution.gains), _GOOD_ENOUGH[solution.U.dtype.itemsize]
    return budget.tol is None and not (np.ptp(gains) == 0 and bound <= share * abs(gains[0]))


def _on_host(asked: Asked, swept: Solution | None, began: float) -> Answered | None:
    budget, rounds = asked.settings.budget, 0

    def tick() -> None:
        nonlocal rounds
        rounds += 1
        if budget.max_seconds is not None and time.monotonic() - began > budget.max_seconds:
            raise TimeoutError
        if budget.progress:
            # The number of rounds is not known, but it is seldom above ten.
            show_progress("solve", (rounds - 1) / (rounds + 4), rounds / (rounds + 5))

    try:
        return answer(asked, swept, Control(tick))
    except TimeoutError:
        return None
    finally:
        if budget.progress:
            close_progress(rounds)  # pyright: ignore[reportArgumentType]
