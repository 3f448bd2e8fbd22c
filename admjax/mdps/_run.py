"""From a problem and options to a checked, differentiable solution, under any criterion."""

import enum
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from .._numerics.arrays import array_module, float_dtype, is_traced, stop_gradients
from .._numerics.control import run_if
from .._numerics.implicit import with_derivatives
from .._numerics.xla.barriers import prevent_folding, prevent_hoisting
from .._numerics.xla.mesh import as_automatic, on_mesh
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, TimedPolicy
from ..core._errors import as_count, is_distribution
from ..models import DiscreteMDP
from ..models._checks import as_array, was_checked
from ..models._mdp import require_finite
from . import _derivatives
from ._average import solve_average
from ._discounted import solve_discounted
from ._graph import with_dead_ends
from ._horizon import final_values, solve_horizon
from ._kernels import Table, chosen
from ._loop import Answer, Settings
from ._methods import GaussSeidel, Method, Soft, best_actions
from ._process import PolicyTable, Process, Rounding, compile_problem
from ._robust import least, worst_case
from ._shards import delivered, with_split_tables
from ._solution import AverageSolution, Solution, Trace
from ._total import solve_total
from ._verdict import Code, Verdict, raise_failure

# A trace, or a finite horizon's policy, holds a number for each state and iteration.
_MOST_KEPT = 10**9
_DEFAULT_TRACE_ROWS, _DEFAULT_TRACE_NUMBERS = 10_000, 10**7


class _Criterion(enum.Enum):
    DISCOUNTED = enum.auto()
    TOTAL = enum.auto()
    EITHER = enum.auto()  # gamma is traced
    AVERAGE = enum.auto()
    HORIZON = enum.auto()


def run(
    problem: FiniteProblem,
    method: Method,
    *,
    policy: PolicyTable | TimedPolicy | None = None,
    rewards: Table | None = None,
    rivals: tuple[FiniteProblem, ...] = (),
    horizon: int | None = None,
    average: bool = False,
    tol: ArrayLike | None = None,
    residual_tol: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    initial_policy: PolicyTable | None = None,
    max_iterations: int | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
    progress: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
) -> Any:
    """Optimise or, given a policy, evaluate it.

    `rewards` stand in for the problem's own. With `rivals`, each backup takes the worst model.
    """
    require_finite(problem)
    criterion = _criterion(problem, horizon, average, policy)
    if tol is not None and residual_tol is not None:
        raise ValueError("Give tol or residual_tol, not both.")
    if horizon is not None and (initial is not None or max_iterations is not None):
        raise ValueError("initial and max_iterations do not apply to a horizon.")
    values = None if initial is None else as_array("initial", initial).astype(float_dtype())
    if values is not None:
        # An answer that had dead ends is a fine start.
        values = array_module(values).where(values == -np.inf, 0, values)
    if values is not None and values.shape != (problem.n_states,):
        raise ValueError(f"initial must hold one value for each of {problem.n_states} states.")
    if max_iterations is not None and not is_traced(max_iterations):
        max_iterations = as_count("max_iterations", max_iterations)

    rows = 0
    if horizon is not None:
        rows = horizon if trace or policy is None else 0
    elif trace:
        rows = int(np.clip(_DEFAULT_TRACE_NUMBERS // problem.n_states, 100, _DEFAULT_TRACE_ROWS))
        rows = max_iterations = (
            rows if max_iterations is None else as_count("max_iterations", max_iterations)
        )
    if rows * problem.n_states > _MOST_KEPT:
        raise ValueError(
            f"Keeping {rows} steps of {problem.n_states} states is past the limit of "
            f"{_MOST_KEPT:.0e} numbers."
        )
    settings = Settings(
        positive("tol", tol),
        positive("residual_tol", residual_tol),
        values,
        initial_policy,
        None if max_iterations is None else _number(max_iterations, np.int32),
        positive("max_seconds", max_seconds),
        rows if trace else 0,
        bool(progress),
    )
    models = problem, *rivals
    checked = _number(all(isinstance(m, DiscreteMDP) and was_checked(m.T) for m in models), bool)
    if mesh is not None:
        if isinstance(method, GaussSeidel):
            raise ValueError("Gauss-Seidel takes the states in turn, so it cannot use a mesh.")
        models = tuple(with_split_tables(each, as_automatic(mesh)) for each in models)

    def solve(mesh: Mesh | None, *arguments: Any) -> Solution:
        solver = functools.partial(_solve, criterion=criterion, horizon=horizon, mesh=mesh)
        if (
            criterion is _Criterion.AVERAGE
            and (mesh is None or not mesh.is_multi_process)
            and not is_traced(arguments, jax.device_put(0))
        ):
            from ._multichain import with_exact_gains  # It loads SciPy's sparse solvers.

            sweeps = functools.partial(solver, *arguments[:-1])
            solution, outcome = with_exact_gains(sweeps, problem, policy, settings)
        else:
            solution, outcome = solver(*arguments)
        if throw:
            raise_failure(problem, outcome, solution.U.dtype, max_seconds is not None, mesh)
        return solution

    solution = on_mesh(solve, mesh, models, checked, rewards, method, policy, settings)
    if trace and horizon is None and not is_traced(solution):
        done = int(solution.iterations)
        trimmed = jax.tree.map(lambda rows: jax.device_put(np.asarray(rows)[:done]), solution.trace)
        solution = eqx.tree_at(lambda solution: solution.trace, solution, trimmed)
    return solution


def positive(name: str, value: Any) -> Any:
    """An option as an array, checked here if it is concrete and on the device if not."""
    if value is None:
        return None
    if np.shape(value) != () or not (
        is_traced(value)
        or (isinstance(value, int | float | np.number | np.ndarray | Array) and 0 < value < np.inf)
    ):
        raise ValueError(f"{name} must be one positive number, not {value!r}.")
    return _number(value, float_dtype())


def _number(value: Any, dtype: Any) -> Any:
    return jnp.asarray(value, dtype) if is_traced(value) else np.asarray(value, dtype)


def _criterion(
    problem: FiniteProblem, horizon: int | None, average: bool, policy: Any
) -> _Criterion:
    if not isinstance(average, bool | np.bool_):
        raise TypeError(f"average must be True or False, not {average!r}.")
    if horizon is not None:
        if average:
            raise ValueError(
                "average=True is for a problem that goes on for ever, with no horizon."
            )
        return _Criterion.HORIZON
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
        return _Criterion.AVERAGE
    # The undiscounted solver takes longer to compile than the rest, so it is left out if it can be.
    gamma = stop_gradients(problem.gamma)
    if is_traced(gamma):
        return _Criterion.EITHER
    stored = np.asarray(gamma)
    total = stored.astype(jax.dtypes.canonicalize_dtype(stored.dtype)) == 1
    return _Criterion.TOTAL if total else _Criterion.DISCOUNTED


@filter_jit
def _solve(
    models: tuple[FiniteProblem, ...],
    checked: Array,
    rewards: Table | None,
    method: Method,
    policy: PolicyTable | TimedPolicy | None,
    settings: Settings,
    criterion: _Criterion,
    horizon: int | None,
    mesh: Mesh | None,
) -> tuple[Solution, Verdict]:
    model, rounding, outcome = worst_case(
        [compile_problem(each, rewards, settings.tol, checked, mesh) for each in models]
    )
    method, policy, settings = _in_dtype((method, policy, settings), model.R.dtype)
    settings = stop_gradients(settings)
    outcome = _check_options(outcome, method, settings)
    if settings.initial_policy is not None:
        actions, outcome = _checked_table(model, settings.initial_policy, outcome)
        settings = settings._replace(initial_policy=actions)
    given = policy
    if policy is not None:
        policy, outcome = checked_policy(model, policy, outcome, horizon)
    if horizon is not None:
        final = least(map(final_values, models))
        solution, outcome = solve_horizon(
            model, rounding, method, settings, outcome, horizon, policy, final
        )
        return delivered(solution, mesh), outcome

    if criterion is _Criterion.AVERAGE:
        model = model.changed(gamma=jnp.ones_like(model.gamma))
    process, undiscounted = model, criterion is not _Criterion.DISCOUNTED
    if policy is not None:
        assert not isinstance(policy, TimedPolicy)
        process, rounding = model.under(policy), rounding.under(*stop_gradients((model, policy)))

    if criterion is _Criterion.AVERAGE:
        answer, gains = solve_average(stop_gradients(process), rounding, settings, outcome)
        known = _derivatives.Known(answer.policy, answer.stopped, answer.verdict.converged)
        found = answer.verdict.blank_if_invalid((answer.U, answer.Q, gains))
        U, Q, gains = with_derivatives(
            process, found, known, known.converged, expression=_derivatives.gains
        )
        if policy is not None:
            Q = model.lookahead(U) - gains[:, None]
        gain = model.at_start(gains)
        kind, extra = AverageSolution, {"value": gain, "gain": gain, "gains": gains}
    else:
        answer = _solve_stationary(
            stop_gradients(process), rounding, stop_gradients(method), settings, outcome, criterion
        )
        # Minus infinity stays out of the arithmetic, where it would make NaN.
        lost, barred = jnp.isneginf(answer.U), jnp.isneginf(answer.Q)
        known = _derivatives.Known(
            answer.policy,
            answer.stopped,
            answer.verdict.converged,
            barred if undiscounted else None,
        )
        finite = jnp.where(lost, 0, answer.U) if undiscounted else answer.U
        found = answer.verdict.blank_if_invalid((finite, answer.Q))
        U, Q = with_derivatives(
            (process, method), found, known, known.converged, expression=_derivatives.values
        )
        if given is None and isinstance(method, Soft):
            given = method.policy(Q)
        if policy is not None:
            Q = model.lookahead(U)
        value = model.at_start(U)
        if undiscounted:
            U = jnp.where(lost, -jnp.inf, U)
            Q = (
                jnp.where(lost[:, None], -jnp.inf, Q)
                if policy is None
                else with_dead_ends(stop_gradients(model), Q, lost)
            )
            value = jnp.where((lost & (model.start > 0)).any(), -jnp.inf, value)
        kind, extra = Solution, {"value": value}

    trace = answer.trace
    if trace is not None and policy is not None:
        # A chain has one action, so the trace shows the policy's likeliest in its place.
        actions = policy if policy.ndim == 1 else best_actions(stop_gradients(policy))
        trace = Trace(trace.U, jnp.broadcast_to(actions, trace.policy.shape), trace.residual)
    solution = kind(
        U=U,
        Q=Q,
        policy=answer.policy if given is None else given,
        error_bound=answer.verdict.vouched(answer.error_bound),
        residual=answer.residual,
        iterations=answer.iterations,
        converged=answer.verdict.converged,
        trace=trace,
        **extra,
    )
    return delivered(solution, mesh), answer.verdict


def _solve_stationary(
    process: Process,
    rounding: Rounding,
    method: Method,
    settings: Settings,
    outcome: Verdict,
    criterion: _Criterion,
) -> Answer:
    if criterion is _Criterion.DISCOUNTED:
        return solve_discounted(process, rounding, method, settings, outcome)
    if criterion is _Criterion.TOTAL:
        return solve_total(process, rounding, method, settings, outcome)

    total = process.gamma == 1

    # Each solver does nothing once there is a verdict, which keeps it off the other's models.
    def only_if(condition: Array) -> Verdict:
        return outcome.unless_decided(~condition, Code.OUT_OF_ITERATIONS)

    def undiscounted(answer: Answer) -> Answer:
        return solve_total(
            prevent_hoisting(process, answer), rounding, method, settings, only_if(total)
        )

    answer = solve_discounted(process, rounding, method, settings, only_if(~total))
    return run_if(total, undiscounted, answer)


def _in_dtype(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def _check_options(outcome: Verdict, method: Method, settings: Settings) -> Verdict:
    temperature = stop_gradients(method.temperature) if isinstance(method, Soft) else None
    for number in jax.tree.leaves((settings.tol, settings.residual_tol, temperature)):
        outcome = outcome.unless_decided(~(number > 0), Code.BAD_OPTION)
    if settings.initial is not None:
        finite = jnp.isfinite(settings.initial)
        outcome = outcome.unless_decided(~finite.all(), Code.BAD_VALUES, state=jnp.argmin(finite))
    return outcome


def checked_policy(
    process: Process, policy: PolicyTable | TimedPolicy, outcome: Verdict, horizon: int | None
) -> tuple[PolicyTable | TimedPolicy, Verdict]:
    """A policy that is safe to follow for `horizon` steps, and a verdict if it was not valid."""
    if not isinstance(policy, TimedPolicy):
        return _checked_table(process, policy, outcome)
    check_each = jax.vmap(_checked_table, (None, 0, None))
    table, outcomes = check_each(process, policy.table[:horizon], outcome)
    return TimedPolicy(table), jax.tree.map(lambda x: x[jnp.argmax(outcomes.code)], outcomes)


def _checked_table(
    process: Process, policy: PolicyTable, outcome: Verdict
) -> tuple[PolicyTable, Verdict]:
    """The policy with rounded rows renormalised, and any valid action where none counts."""
    available = process.available
    # Where the mask is a constant, XLA would take seconds to fold the search through it.
    fallback = jnp.argmax(prevent_folding(available), 1).astype(jnp.int32)
    if policy.ndim == 1:
        valid = (chosen(policy, process.n_actions) & available).any(1)
        policy = jnp.where(valid, policy, fallback)
    else:
        weights = stop_gradients(policy)
        valid = is_distribution(weights) & (available | (weights == 0)).all(1)
        policy = jnp.where(valid[:, None], policy / jnp.where(valid, weights.sum(1), 1)[:, None], 0)
    valid |= process.terminal
    return policy, outcome.unless_decided(~valid.all(), Code.BAD_POLICY, state=jnp.argmin(valid))
