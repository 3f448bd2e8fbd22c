"""Linear programs, solved on the host by HiGHS."""

from typing import Any

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " n"]


def minimize(
    cost: Vector, matrix: Any, at_least: Vector, low: Vector, high: Vector
) -> Vector | None:
    """The `x` in `[low, high]` with `matrix @ x >= at_least` that minimises `cost @ x`.

    `matrix` is a SciPy sparse array. Returns `None` if the program has no optimum, or is past
    HiGHS's range: coefficients below 1e15, and bounds below 1e20.
    """
    found = minimize_with_prices(cost, matrix, at_least, low, high)
    return None if found is None else found[0]


def minimize_with_prices(
    cost: Vector, matrix: Any, at_least: Vector, low: Vector, high: Vector
) -> tuple[Vector, Vector] | None:
    """`minimize`, and each row's dual price: how fast the least cost grows with its bound."""
    import highspy

    rows = matrix.tocsr()
    rows.sum_duplicates()
    solver = highspy.Highs()
    solver.silent()
    # HiGHS drops smaller coefficients. This is the least that it allows; its default is 1e-9.
    solver.setOptionValue("small_matrix_value", 1e-12)
    unbounded = np.full(len(at_least), np.inf)
    statuses = (
        solver.addVars(len(cost), low, high),
        solver.changeColsCost(len(cost), np.arange(len(cost), dtype=np.int32), cost),
        solver.addRows(
            len(at_least), at_least, unbounded, rows.nnz, rows.indptr[:-1], rows.indices, rows.data
        ),
    )
    # HiGHS leaves out a part that it refuses, and would go on to solve the rest.
    if highspy.HighsStatus.kError in statuses:
        return None
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    solution = solver.getSolution()
    return np.array(solution.col_value), np.array(solution.row_dual)
