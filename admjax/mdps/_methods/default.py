"""What `admjax.solve` runs on a finite problem."""

from typing import Any

import numpy as np

from ...core import FiniteProblem
from .._solution import Solution
from .._solve.options import Options, checked
from .._solve.running import run
from .backward_induction import unless_horizon
from .modified_policy_iteration import ModifiedPolicyIteration
from .value_iteration import ValueIteration


def solve_finite(
    mdp: FiniteProblem, *, horizon: int | None = None, average: bool = False, **options: Any
) -> Solution:
    """The fastest exact method for the criterion."""
    method = ValueIteration() if np.any(average) else ModifiedPolicyIteration()
    return run(
        mdp, unless_horizon(method, mdp, horizon), average=average, **checked(Options(**options))
    )
