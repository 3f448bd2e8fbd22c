"""Backward induction over a fixed number of steps.

    U_0 = the final rewards
    U_k(s) = max_a R(s, a) + gamma sum_s' T(s' | s, a) U_{k-1}(s')

A horizon has no fixed point, so this is a plain `scan` of the backup, and is differentiated as one.
Here `Q` has the action first, and the states keep the shape of the problem's lattice if it has one.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.summation import row_sum
from ..._numerics.ties import least_tied
from ...core import FiniteProblem, TimedPolicy
from ...core._iteration import Status
from ...models import TimeVaryingMDP
from ...models._operators import by_state
from .._backups.base import Backup
from .._backups.schedule import Schedule
from .._criteria.base import Settings
from .._model.model import Model, PolicyTable
from .._solution import Solution
from .._solve.method import Method, Question, Solver
from .._solve.options import Options, horizon_of
from .._solve.running import run
from .stages import ByAction, Decision, Stage, Stages

# Up to this many actions are compared one by one, which XLA fuses into a single pass.
_MOST_UNROLLED = 8


def backward_induction(
    mdp: FiniteProblem | TimeVaryingMDP,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
    progress: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
) -> Solution:
    """The best values and `TimedPolicy` for a fixed number of steps.

    Args:
        horizon: The number of steps; by default the problem's own.
        tol: Fail if rounding may have cost more than this.
        trace: Whether to keep the values with 1, 2, ... steps left.
        max_seconds, progress, throw, mesh: As in `Options`.

    Example:
        >>> import admjax as adm
        >>> plan = adm.mdps.backward_induction(adm.problems.factory_machine(), horizon=3)
        >>> plan.policy.table.tolist()  # repair only while three steps are left
        [[0, 1], [0, 0], [0, 0]]
    """
    horizon = horizon_of(mdp, horizon)  # pyright: ignore[reportArgumentType]
    if horizon is None:
        raise ValueError("backward_induction needs horizon=, because the problem has none.")
    options = Options(
        tol=tol, max_seconds=max_seconds, trace=trace, progress=progress, throw=throw, mesh=mesh
    )
    return run(mdp, BackwardInduction(horizon=horizon), **options)


def unless_horizon(method: Method, mdp: FiniteProblem, horizon: int | None) -> Solver:
    """Backward induction if a horizon is asked for or the problem has one, and else `method`."""
    horizon = horizon_of(mdp, horizon)
    return method if horizon is None else BackwardInduction(horizon=horizon)


class BackwardInduction(Solver):
    """Reverse mode keeps one vector for each step."""

    def solve(
        self, backup: Backup | Schedule, question: Question, settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        assert self.horizon is not None and question.final is not None
        stages = Stages(backup, question.final, self.horizon, settings.budget)

        def step(backup: Backup, Q: ByAction, later: Stage, time: Array) -> Decision:
            if question.policy is None:
                return _optimise(backup, Q)
            return _follow(backup.model, question.policy, Q, later, time)

        return stages.scan_backward(step, question.policy, status)


def _optimise(backup: Backup, Q: ByAction) -> Decision:
    if not backup.greedy:
        table = by_state(Q)
        return Decision(backup.combine(table).reshape(Q.shape[1:]), backup.policy(table))
    best, actions = _best(stop_gradients(Q))
    # The derivative follows the chosen action, and the value is the best.
    chosen = _chosen(Q, actions)
    return Decision(best + (chosen - stop_gradients(chosen)), actions)


def _follow(
    model: Model, policy: PolicyTable | TimedPolicy, Q: ByAction, later: Stage, time: Array
) -> Decision:
    table, shape = policy.table[time] if isinstance(policy, TimedPolicy) else policy, later.U.shape
    if table.ndim == 1:
        return Decision(_chosen(Q, table.reshape(shape)), table.reshape(shape))
    Q = jnp.where(model.available, by_state(Q), 0)
    mixed = row_sum(lambda p, q: p * abs(q), *stop_gradients((table, Q))).max()
    U = row_sum(jnp.multiply, table, Q)
    if later.level is not None:
        U += stop_gradients(model.gamma) * later.level[0] * (table - stop_gradients(table)).sum(1)
    error = (2 * table.shape[1] + 2) * unit_roundoff(U.dtype) * mixed
    return Decision(U.reshape(shape), table, error)


def _best(Q: ByAction) -> tuple[Float[Array, "*state"], Int[Array, "*state"]]:
    """The greatest value, and `first_best` along the first axis."""
    unrolled = len(Q) <= _MOST_UNROLLED
    best = functools.reduce(jnp.maximum, Q) if unrolled else Q.max(0)
    enough = least_tied(best)
    if not unrolled:
        return best, lax.argmax(enough[None] <= Q, 0, jnp.int32)
    actions = jnp.full(best.shape, len(Q) - 1, jnp.int32)
    for action in reversed(range(len(Q) - 1)):
        actions = jnp.where(Q[action] >= enough, action, actions)
    return best, actions


def _chosen(Q: ByAction, actions: Int[Array, "*state"]) -> Float[Array, "*state"]:
    if len(Q) > _MOST_UNROLLED:
        return jnp.take_along_axis(Q, actions[None], 0, mode="promise_in_bounds")[0]
    values = Q[0]
    for action in range(1, len(Q)):
        values = jnp.where(actions == action, Q[action], values)
    return values
