"""Linear programs, solved on the host by HiGHS."""

from typing import Any

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " n"]


def minimize(
    cost: Vector, matrix: Any, at_least: Vector, low: Vector, high: Vector
) -> Vector | None:
    """The `x` in `[low, high]` with `matrix @ x >= at_least` that minimises `cost @ x`.

    `matrix` is a SciPy sparse array. Returns `None` if the program has no optimum.
    """
    import highspy

    rows = matrix.tocsr()
    solver = highspy.Highs()
    solver.silent()
    solver.addVars(len(cost), low, high)
    solver.changeColsCost(len(cost), np.arange(len(cost), dtype=np.int32), cost)
    unbounded = np.full(len(at_least), np.inf)
    solver.addRows(
        len(at_least), at_least, unbounded, rows.nnz, rows.indptr[:-1], rows.indices, rows.data
    )
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    return np.array(solver.getSolution().col_value)
