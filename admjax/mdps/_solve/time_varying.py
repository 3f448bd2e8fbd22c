"""`run` for a model that changes with the step: each stage is read as a model of its own."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import stop_gradients
from ..._numerics.xla.programs import filter_jit
from ...core import TimedPolicy
from ...core._iteration import Status
from ...models import TimeVaryingMDP
from .._backups.base import Backup
from .._backups.schedule import Schedule
from .._criteria.base import Settings
from .._model.failures import Code, raise_failure
from .._model.model import PolicyTable
from .._model.policies import checked_table
from .._model.reading import read_problem
from .._solution import Solution
from .method import Question, Solver
from .options import checked_on_device, settings_of


def run_stages(
    problem: TimeVaryingMDP,
    solver: Solver,
    backup: Backup,
    *,
    policy: PolicyTable | TimedPolicy | None = None,
    rewards: Float[Array, "t s a"] | None = None,
    average: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
    **options: Any,
) -> Solution:
    """Optimise or, given a policy, evaluate it. The solver must be for the model's horizon."""
    if average or solver.horizon is None:
        raise ValueError(
            f"{'average=True' if average else 'This method'} is for an unlimited number of steps, "
            f"but a TimeVaryingMDP ends after its {problem.horizon} stages. Use solve or evaluate."
        )
    if solver.horizon != problem.horizon:
        raise ValueError(
            f"horizon is {solver.horizon}, but the TimeVaryingMDP has {problem.horizon} stages. "
            "Build one from the stages that you want."
        )
    if mesh is not None:
        raise ValueError("A TimeVaryingMDP is solved on one device, so it takes no mesh.")
    settings = settings_of(problem, solver.horizon, True, **options)  # pyright: ignore[reportArgumentType]
    solution, status = _compiled(problem, solver, backup, policy, rewards, settings)
    if throw:
        raise_failure(problem, status, solution.U.dtype, settings.budget.max_seconds is not None)  # pyright: ignore[reportArgumentType]
    return solution


@filter_jit
def _compiled(
    problem: TimeVaryingMDP,
    solver: Solver,
    backup: Backup,
    policy: PolicyTable | TimedPolicy | None,
    rewards: Float[Array, "t s a"] | None,
    settings: Settings,
) -> tuple[Solution, Status]:
    backup, policy, settings = jax.tree.map(
        lambda x: x.astype(problem.gamma.dtype) if eqx.is_inexact_array(x) else x,
        (backup, policy, stop_gradients(settings)),
    )

    def read(stage: Any, unlike: Array) -> tuple[Backup, Status]:
        model, status = read_problem(stage, tol=settings.budget.tol, keep_rewards=backup.maps_rows)
        return backup.on(status.unless_decided(unlike, Code.UNLIKE_STAGES), model)

    backups, statuses = jax.vmap(read)(problem._tables, problem._unlike())
    schedule = Schedule(backups, problem._order, rewards)
    statuses = jax.tree.map(lambda each: each[problem._order], statuses)
    if policy is not None:
        policy, statuses = _checked_policy(schedule, policy, statuses)
    status, step = _earliest(statuses)
    settings, status = checked_on_device(schedule.at(0).model, settings, status)
    final = jnp.where(problem.terminal, 0, problem.final_reward)
    solution, status = solver.solve(schedule, Question((), policy, final), settings, status)  # pyright: ignore[reportArgumentType]
    return solution, status._replace(details=status.details | {"step": step})


def _checked_policy(
    schedule: Schedule, policy: PolicyTable | TimedPolicy, statuses: Status
) -> tuple[TimedPolicy, Status]:
    """A table for each step, checked against that step's mask."""
    horizon = len(schedule.order)
    if isinstance(policy, TimedPolicy):
        tables = policy.table[:horizon]
    else:
        tables = jnp.broadcast_to(policy, (horizon, *policy.shape))

    def check(step: tuple[Array, Array, Status]) -> tuple[PolicyTable, Status]:
        return checked_table(stop_gradients(schedule).at(step[0]).model, *step[1:])

    tables, statuses = lax.map(check, (jnp.arange(horizon), tables, statuses))
    return TimedPolicy(tables), statuses


def _earliest(statuses: Status) -> tuple[Status, Int[Array, ""]]:
    """The status of the first step that failed and that step, or else -1."""
    step = jnp.argmax(statuses.failed)
    status = jax.tree.map(lambda each: each[step], statuses)
    return status, jnp.where(status.failed, step, -1)
