"""How often a policy takes each action, by one transposed solve on the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import stop_gradients
from ..._numerics.xla.host_maps import linear_on_host
from ...core import FiniteProblem
from ...models._host import ChainSolver, LongRun, closed_classes, read_rows
from ...models._operators import Table, Values, chosen
from .choice import Way, is_concrete, way_for
from .derivatives import deviation, limit, policy_and_model, tangent_of, with_first_derivative
from .solutions import placement


def occupancy_on_host(
    problem: Any, policy: Any, average: Any, on_device: Callable[[Any, Any], Table]
) -> Table | None:
    """`None` if the device suits the problem better, or has something to say against it."""
    endless = isinstance(problem, FiniteProblem) and problem.horizon is None
    if not (endless and isinstance(average, bool | np.bool_) and np.shape(problem.gamma) == ()):
        return None
    known = stop_gradients((problem, policy))
    if not (isinstance(known[1], jax.Array | np.ndarray) and is_concrete(known)):
        return None
    if way_for(known[0], bool(average)) is Way.DEVICE:
        return None
    model = read_rows(known[0], ends=not average)
    if model is None or (shares := model.shares(known[1])) is None:
        return None
    chain = model.rows.mixed(shares)
    try:
        if average:
            solver: Any = LongRun(chain)
            visits = solver.shares(model.start)
        else:
            closed = closed_classes(chain)
            solver = ChainSolver(chain.stopping(closed))
            visits = solver.solve(model.start, transposed=True)
            if visits[closed].any():
                return None
    except FloatingPointError:
        return None
    counted = np.where(model.terminal, 0, np.maximum(visits, 0))
    table = model.table((counted[model.rows.states] * shares).astype(model.dtype), 0)
    table, visits = jax.device_put((table, visits.astype(model.dtype)), placement(known))

    def change(inputs: tuple[Any, Any], step: tuple[Any, Any]) -> Table:
        def pushed(weights: Any) -> tuple[Values, Values]:
            return _flows((*inputs, weights, bool(average)), (*step, None, None))

        started, flows = pushed(visits)
        if not average:
            moved = linear_on_host(solver.solve, started + flows, transposed=True)
        else:
            # The shares move within their classes, and so do the chances of arriving in each.
            if solver.n_classes > 1:
                started += pushed(deviation(solver, model.start, True).astype(model.dtype))[1]
            moved = linear_on_host(functools.partial(limit, solver), started, transposed=True)
            moved += linear_on_host(functools.partial(deviation, solver), flows, transposed=True)
        return _by_pair((*inputs, visits), (*step, moved))

    return with_first_derivative((problem, policy), table, change, on_device)


@tangent_of
def _flows(problem: Any, policy: Array, visits: Values, average: bool) -> tuple[Values, Values]:
    """The start, and where one step takes these visits."""
    policy, model = policy_and_model(problem, policy)
    chain, discount = model.under(policy), 1 if average else model.gamma
    (flows,) = jax.vjp(lambda U: discount * chain.expect(U)[:, 0], visits)[1](visits)
    return model.start / stop_gradients(model.start.sum()), flows


@tangent_of
def _by_pair(problem: Any, policy: Array, visits: Values) -> Table:
    policy, model = policy_and_model(problem, policy)
    shares = chosen(policy, model.n_actions) if policy.ndim == 1 else policy
    return jnp.where(model.terminal[:, None] | ~model.available, 0, visits[:, None] * shares)
