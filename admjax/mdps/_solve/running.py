"""From a problem and a user's options to a checked solution."""

import dataclasses
import functools
from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.xla.mesh import as_automatic, on_mesh, split, whole
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, TimedPolicy
from ...core._iteration import Status
from ...models import TimeVaryingMDP
from ...models._mdp import has_checked_rows, require_finite, with_shared_rows
from ...models._operators import Table, with_split_tables
from .._backups.base import Backup
from .._backups.expected import ExpectedBackup
from .._criteria.average.criterion import Average
from .._criteria.base import Settings
from .._criteria.discounted.criterion import Discounted
from .._criteria.total.criterion import Total
from .._host import Asked, by_structure
from .._model.failures import raise_failure
from .._model.model import PolicyTable
from .._model.policies import checked_policy
from .._model.reading import final_values, read_problem
from .._model.stack import Stack, each, joined, least
from .._solution import Solution
from .method import Criteria, Method, Question, Solver
from .options import checked_on_device, is_average, settings_of
from .time_varying import run_stages


def run(
    problem: FiniteProblem | TimeVaryingMDP,
    solver: Solver,
    backup: Backup = ExpectedBackup(),  # noqa: B008
    *,
    policy: PolicyTable | TimedPolicy | None = None,
    rewards: Table | None = None,
    alternative_models: tuple[FiniteProblem | Stack, ...] = (),
    average: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
    probe: Solver | None = None,
    **options: Any,
) -> Any:
    """Optimise or, given a policy, evaluate it.

    Args:
        backup: Its parameters, as yet without a model.
        rewards: Stand in for the problem's own.
        alternative_models: More models for the backup, if it takes several. A mesh takes no
            `Stack` of them.
        probe: If given, the model's structure may choose the host instead of `solver`. This
            method is tried briefly first where the structure does not settle that.
        options: Those of `settings_of`.
    """
    if isinstance(problem, TimeVaryingMDP):
        asked = {"policy": policy, "rewards": rewards, "average": average, "throw": throw}
        return run_stages(problem, solver, backup, **asked, mesh=mesh, **options)
    require_finite(problem)
    criteria = _criteria(problem, solver.horizon, average, policy)
    settings = settings_of(problem, solver.horizon, policy is None, **options)
    problems: tuple[Any, ...] = problem, *alternative_models
    checked = np.asarray(all(map(has_checked_rows, problems)))
    if mesh is not None:
        if not solver.can_shard:
            raise ValueError(
                "A method that goes state by state, as Gauss-Seidel does, cannot use a mesh."
            )
        problems = tuple(with_split_tables(one, as_automatic(mesh)) for one in problems)

    def solve(mesh: Mesh | None, settings: Settings, *arguments: Any) -> Solution:
        problems, checked, rewards, solver, backup, policy = arguments

        def compiled(problem: Any, policy: Any, settings: Settings, brief: bool) -> Any:
            method = probe if brief and probe is not None else solver
            if probe is not None and len(criteria) == 1:
                # With its cap as a number too, a full solve shares the probe's program.
                most = np.asarray(criteria[0].most_iterations, np.int32)
                settings = settings._replace(budget=settings.budget.capped(most))
            if mesh is None and not backup.maps_rows:
                problem = with_shared_rows(problem)
            inputs = (problem, *problems[1:]), checked, rewards, method, backup, policy
            return _compiled(*inputs, criteria, mesh, settings)

        asked = Asked(problems[0], policy, settings, average)
        if (
            criteria
            and rewards is None
            and ((average and isinstance(solver, Method)) or probe is not None)
        ):
            solution, status = by_structure(asked, compiled, probe is not None, mesh)
        else:
            solution, status = compiled(*asked[:3], False)
        if throw:
            anytime = settings.budget.max_seconds is not None
            raise_failure(problem, status, solution.U.dtype, anytime, mesh)
        return solution

    solution = on_mesh(solve, mesh, settings, problems, checked, rewards, solver, backup, policy)
    if settings.budget.trace and criteria and not is_traced(solution):
        done = int(solution.iterations)
        trimmed = jax.tree.map(lambda rows: jax.device_put(np.asarray(rows)[:done]), solution.trace)
        solution = dataclasses.replace(solution, trace=trimmed)
    return solution


def _criteria(problem: FiniteProblem, horizon: int | None, average: bool, policy: Any) -> Criteria:
    if is_average(average) and horizon is not None:
        raise ValueError("average=True is for a problem that goes on for ever, with no horizon.")
    if horizon is not None:
        return ()
    if problem.horizon is not None:
        raise ValueError(
            f"This method is for an unlimited number of steps, but the problem has a horizon of "
            f"{problem.horizon}. Use solve or evaluate, or replace(problem, horizon=None)."
        )
    if isinstance(policy, TimedPolicy):
        raise ValueError("A TimedPolicy has a value only over a horizon.")
    if np.shape(problem.gamma) != ():
        raise ValueError(
            f"gamma has shape {np.shape(problem.gamma)}; for many models, use batch or jax.vmap."
        )
    if average:
        return (Average,)
    # The undiscounted solver takes longer to compile than the rest, so it is left out if it can be.
    gamma = stop_gradients(problem.gamma)
    if is_traced(gamma):
        return Discounted, Total
    stored = np.asarray(gamma)
    total = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype)) == 1
    return (Total,) if total else (Discounted,)


@filter_jit
def _compiled(
    problems: tuple[FiniteProblem | Stack, ...],
    checked: Array,
    rewards: Table | None,
    solver: Solver,
    backup: Backup,
    policy: PolicyTable | TimedPolicy | None,
    criteria: Criteria,
    mesh: Mesh | None,
    settings: Settings,
) -> tuple[Solution, Status]:
    how = {"tol": settings.budget.tol, "checked": checked, "keep_rewards": backup.maps_rows}
    read = each(functools.partial(read_problem, rewards=rewards, mesh=mesh, **how), problems)
    models, (status, faulty) = each(itemgetter(0), read), _first_fault(each(itemgetter(1), read))
    backup, policy, settings = jax.tree.map(
        lambda x: x.astype(models[0].R.dtype) if eqx.is_inexact_array(x) else x,
        (backup, policy, stop_gradients(settings)),
    )
    backup, status = backup.on(status, *models)
    settings, status = checked_on_device(backup.model, settings, status)
    safe, final = policy, None if criteria else least(each(final_values, problems))
    if policy is not None:
        safe, status = checked_policy(backup.model, policy, status, solver.horizon)
    solution, status = solver.solve(backup, Question(criteria, safe, final), settings, status)
    if policy is not None and criteria:
        solution = dataclasses.replace(solution, policy=policy)
    if faulty is not None:
        status = status._replace(details=status.details | {"model": faulty})
    return _delivered(solution, mesh), status


def _first_fault(statuses: tuple[Any, ...]) -> tuple[Status, Array | None]:
    """The status of the first model that is not valid and, of several, its index or else -1."""
    if len(statuses) == 1:
        return statuses[0], None
    every = joined(statuses)
    index = jnp.argmax(every.failed)
    status = jax.tree.map(lambda leaf: leaf[index], every)
    return status, jnp.where(status.failed, index, -1)


def _delivered(solution: Solution, mesh: Mesh | None) -> Solution:
    """Every device gets the whole solution, but for its largest tables if they divide evenly."""
    if mesh is None:
        return solution
    layout: Any = jax.tree.map(lambda _: whole(mesh), solution)
    if len(solution.U) % mesh.size == 0:
        layout = eqx.tree_at(lambda s: s.Q, layout, split(mesh))
        if hasattr(solution.policy, "table"):
            layout = eqx.tree_at(lambda s: s.policy.table, layout, split(mesh, 1))
    return lax.with_sharding_constraint(solution, layout)
