"""What ends an exact solver, and the error that says which limit did."""

import math
import time
from typing import Any

from ...core._iteration import FIRST_FAILURE, OUT_OF_ITERATIONS, OUT_OF_TIME, Budget, Status
from .._policies.solution import Solution

STALLED, TOO_MANY_VECTORS, TOO_MANY_NODES = range(FIRST_FAILURE, FIRST_FAILURE + 3)

_PAST_LIMIT = ", past the limit of an exact method. Use solve"
_REMEDIES = {
    OUT_OF_ITERATIONS: "Raise max_iterations",
    STALLED: "Rounding in {dtype} keeps it from shrinking. Loosen tol",
    TOO_MANY_VECTORS: "A backup needs {count:,} vectors of {n_states:,} entries" + _PAST_LIMIT,
    TOO_MANY_NODES: "The controller needs {count:,} nodes" + _PAST_LIMIT,
}


class LimitReached(Exception):
    """A backup is given up, for want of time or memory."""

    def __init__(self, code: Any, **details: Any) -> None:
        self.status = host_status(code, **details)


def host_status(code: Any, **details: Any) -> Status:
    """A status of Python numbers, so that nothing is compiled."""
    return Status(code, details)


def deadline_of(budget: Budget) -> float:
    """When the budget's time is up, if it starts at this call."""
    return time.monotonic() + (budget.max_seconds or math.inf)


def check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise LimitReached(OUT_OF_TIME)


def checked(solution: Solution, status: Status, budget: Budget, throw: bool) -> Solution:
    """`solution`, unless it fell short and that is an error. `status` tells what stopped it."""
    if not throw or budget.max_seconds is not None or solution.converged:
        return solution
    remedy = _REMEDIES[int(status.code)].format(dtype=solution.value.dtype, **status.details)
    if status.code == STALLED and budget.tol is None:
        remedy = "The rewards span too many orders of magnitude for pruning. Use solve"
    raise RuntimeError(
        f"Not converged: the error bound is still {float(solution.error_bound):.3g}. "
        f"{remedy}, or pass throw=False and read .converged."
    )
