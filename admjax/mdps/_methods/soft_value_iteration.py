"""Value iteration with a soft maximum over actions (book, section 18.5)."""

from typing import Unpack

from jaxtyping import ArrayLike

from ...core import FiniteProblem
from ...core._iteration import positive
from .._backups.soft import SoftBackup
from .._solution import Solution
from .._solve.options import Options, checked
from .._solve.running import run
from .backward_induction import unless_horizon
from .value_iteration import ValueIteration


def soft_value_iteration(
    mdp: FiniteProblem,
    *,
    temperature: ArrayLike = 1.0,
    horizon: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Entropy-regularised values, `U = temperature * logsumexp(Q / temperature)` (section 18.5).

    `.policy` is `softmax(Q / temperature)`, and is differentiable, in `temperature` too. Terminal
    states are worth 0.

    Args:
        temperature: The weight of the policy's entropy.
        horizon: The number of steps; by default the problem's own, or unlimited.
        options: See `Options`.
    """
    backup = SoftBackup(positive("temperature", temperature))
    return run(mdp, unless_horizon(ValueIteration(), mdp, horizon), backup, **checked(options))
