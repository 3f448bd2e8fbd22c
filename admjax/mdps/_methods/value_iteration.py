"""Value iteration (book, section 7.5).

    U_{k+1}(s) = max_a R(s, a) + gamma sum_s' T(s' | s, a) U_k(s')

The backup is a contraction, so from any start the iterates approach the optimal values.
"""

from typing import Unpack

from jaxtyping import ArrayLike

from ...core import FiniteProblem
from ...models._operators import Values
from .._criteria.base import Certificate, Criterion
from .._solution import Solution
from .._solve.method import Method
from .._solve.options import Options, checked
from .._solve.running import run


def value_iteration(
    mdp: FiniteProblem, *, residual_tol: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """Repeat the backup `U = max_a (R + gamma T U)`, from zero (book, section 7.5).

    It stops as soon as the changes of one sweep pin the optimum down to `tol`, and returns that
    estimate. With `residual_tol`, or when it is cut short, it returns the last sweep as it is.

    Args:
        residual_tol: The book's rule, in place of `tol`: stop once no value changes this much.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> sweeps = adm.mdps.value_iteration(drone, residual_tol=1e-3, trace=True).trace.U
        >>> [round(float(u), 3) for u in sweeps[2]]
        [20.908, 12.384]
    """
    return run(mdp, ValueIteration(), residual_tol=residual_tol, **checked(options))


class ValueIteration(Method):
    """The output of one backup is the input of the next."""

    def step(
        self, criterion: Criterion, last: Certificate, carry: None
    ) -> tuple[Values, int, None]:
        return last.sweep.after, 0, carry
