"""How often a policy takes each action, by one transposed solve on the host."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from ...core import FiniteProblem
from ...models._host import ChainSolver, LongRun, closed_classes, read_rows
from .choice import Way, is_concrete, way_for
from .solutions import placement


def occupancy_on_host(problem: Any, policy: Any, average: Any) -> Float[Array, "s a"] | None:
    """`None` if the device suits the problem better, or has something to say against it."""
    endless = isinstance(problem, FiniteProblem) and problem.horizon is None
    if not (endless and isinstance(average, bool | np.bool_) and np.shape(problem.gamma) == ()):
        return None
    if not is_concrete(problem, policy) or way_for(problem, bool(average)) is Way.DEVICE:
        return None
    model = read_rows(problem, ends=not average)
    if model is None or (shares := model.shares(policy)) is None:
        return None
    chain = model.rows.mixed(shares)
    try:
        if average:
            visits = LongRun(chain).shares(model.start)
        else:
            closed = closed_classes(chain)
            visits = ChainSolver(chain.stopping(closed)).solve(model.start, transposed=True)
            if visits[closed].any():
                return None
    except FloatingPointError:
        return None
    visits = np.where(model.terminal, 0, np.maximum(visits, 0))
    table = model.table((visits[model.rows.states] * shares).astype(model.dtype), 0)
    return jax.device_put(table, placement(problem, policy))
