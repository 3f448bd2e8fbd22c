"""What ends an exact solver, and the error that says which limit did."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from .._checks import as_positive
from .._policies.solution import Solution
from .incremental_pruning import Pruner
from .model import ScaledModel
from .pruning import Pruned


class Limits:
    """The options that end a host solver, and the error that says which one did."""

    def __init__(self, tol: Any, max_seconds: Any, throw: bool) -> None:
        self.tol = None if tol is None else as_positive("tol", tol)
        seconds = math.inf if max_seconds is None else as_positive("max_seconds", max_seconds)
        self.deadline = time.monotonic() + seconds
        self.throw = throw and max_seconds is None
        self.remedy = "Raise max_iterations"

    def pruner(self, method: Callable[..., Pruned], tol: float, *, timed: bool) -> Pruner:
        """`method` at this tolerance, which raises `TimeoutError` past the deadline if `timed`."""
        return functools.partial(method, tol=tol, deadline=self.deadline if timed else math.inf)

    def stopped_by(self, error: Exception) -> None:
        """Note that a backup was given up."""
        self.remedy = f"{error}, past the limit of an exact method. Use solve"

    def stalled(self, model: ScaledModel) -> None:
        """Note that more iterations would not help."""
        self.remedy = f"Rounding in {model.dtype} keeps it from shrinking. Loosen tol"
        if self.tol is None:
            self.remedy = "The rewards span too many orders of magnitude for pruning. Use solve"

    def checked(self, solution: Solution) -> Solution:
        """`solution`, unless it has not converged and that is an error."""
        if self.throw and not solution.converged:
            raise RuntimeError(
                f"Not converged: the error bound is still {float(solution.error_bound):.3g}. "
                f"{self.remedy}, or pass throw=False and read .converged."
            )
        return solution
