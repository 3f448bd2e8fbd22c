"""Relative value iteration (Puterman, section 8.5).

With no discount the values grow by the gain at every step, so they are centred after each backup.
The method is value iteration, and the `Average` criterion does the rest.
"""

from typing import Unpack

from ...core import FiniteProblem
from .._solution import AverageSolution
from .._solve.options import Options, checked
from .._solve.running import run
from .value_iteration import ValueIteration


def relative_value_iteration(mdp: FiniteProblem, **options: Unpack[Options]) -> AverageSolution:
    """The best long-run reward per step: `gain + U = max_a (R + T U)` (Puterman, section 8.5).

    `gamma` is ignored and `tol` bounds the gain's error. Periodic chains converge, and so do
    models whose gain depends on the state. Where sweeps are slow or inaccurate, policy iteration on
    the host finishes the solve of a concrete model.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.mdps.relative_value_iteration(adm.problems.river_swim()).gain), 4)
        0.9075
    """
    return run(mdp, ValueIteration(), average=True, **checked(options))
