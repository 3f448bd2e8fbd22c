"""Value iteration against the worst probabilities (Iyengar, 2005; Nilim and El Ghaoui, 2005).

    U(s) = max_a min_{p in P(s, a)} sum_k p_k (r_k + gamma U(s'_k))

Each row has a set `P(s, a)` of its own, so one model is the worst from every state at once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.control import run_if
from ..._numerics.ties import near_best, tie_share
from ...core import FiniteProblem
from ...core._interfaces import Policy
from ...core._iteration import Status
from ...models import DiscreteMDP, SparseMDP, TimeVaryingMDP, to_dense, to_sparse
from ...models._checks import Table
from ...models._mdp import require_finite
from ...models._operators import Actions, TransitionOperator, Values, chosen
from .._backups.base import Backup
from .._backups.worst_case import Listed, WorstCaseBackup, wide_rows
from .._criteria.base import Settings
from .._criteria.total.criterion import Total
from .._methods.backward_induction import unless_horizon
from .._methods.policy_evaluation import table_and_horizon
from .._methods.value_iteration import ValueIteration
from .._model.failures import Code
from .._model.graph import route
from .._model.reading import final_values
from .._solution import Solution
from .._solve.method import Question, Solver
from .._solve.options import Options, checked
from .._solve.running import run
from .doubts import by_next_state, checked_bounds, checked_radius

Bound = Table | Callable[[Any], Table]

# Over a horizon, the worst model is kept if it has at most this many probabilities.
_MOST_KEPT = 10**8


class RobustSolution(Solution):
    """The values that a policy is sure to earn, and the model on which it earns no more.

    Attributes:
        worst_model: The given model with the worst probabilities. With a horizon it is a
            `TimeVaryingMDP`, or `None` if that would hold more than 1e8 probabilities.
    """

    worst_model: Any


def robust_value_iteration(
    mdp: FiniteProblem,
    *,
    radius: Table | None = None,
    lower: Bound | None = None,
    upper: Bound | None = None,
    policy: Policy | None = None,
    horizon: int | None = None,
    **options: Unpack[Options],
) -> RobustSolution:
    """The best policy if each row may be any in a set, `U = max_a min_p E_p[r + gamma U']`.

    The policy earns at least `U` on every model whose rows are in their sets, and exactly `U` on
    `.worst_model`. The values are differentiable in the model, the radius and the bounds. At
    `gamma=1` with no horizon, `error_bound` is infinite.

    Args:
        radius: Each row may change by this much in all, `sum |p - T[s, a]|`, among the outcomes
            that it allows. One number, or a table by `[s, a]`. From 2 up, the worst is certain.
        lower, upper: In place of `radius`, bounds on each probability. Each is a table in the shape
            of `mdp.T` or of a sparse model's `probs`, or a function such as `lambda p: p + 0.1`,
            which leaves impossible outcomes so. What lies outside 0 to 1 is clipped.
        policy: One to judge, in place of the best. It may be any that `evaluate` takes, and the
            values are differentiable in its probabilities.
        horizon: The number of steps; by default the problem's own, or unlimited.
        options: See `Options`. It takes no `mesh`.

    Example:
        >>> import admjax as adm
        >>> robust = adm.mdps.robust_value_iteration(adm.problems.factory_machine(), radius=0.2)
        >>> [round(float(p), 2) for p in robust.worst_model.T[0, 0]]  # it breaks twice as often
        [0.8, 0.2]
    """
    require_finite(mdp)
    if (radius is None) == (lower is None) or (lower is None) != (upper is None):
        raise ValueError("Give either radius=, or both lower= and upper=.")
    if options.get("mesh") is not None:
        raise ValueError("robust_value_iteration runs on one device, so it takes no mesh.")
    model: Any = mdp if isinstance(mdp, DiscreteMDP) else to_sparse(mdp)
    if radius is None:
        model = to_dense(model) if by_next_state(model, lower, upper) else model
        sets: Any = None, *checked_bounds(model, lower, upper)
    else:
        model = to_sparse(model) if _is_faster_sparse(model) else model
        sets = (checked_radius(model, radius),)
    wide = wide_rows(getattr(model, "overflow", None), model.n_states * model.n_actions)
    table, horizon = (None, horizon) if policy is None else table_and_horizon(mdp, policy, horizon)
    inner = unless_horizon(ValueIteration(), model, horizon)
    solver = _WithWorstProbabilities(inner, horizon=inner.horizon)
    backup = WorstCaseBackup(*sets, wide=wide)
    solution = run(model, solver, backup, policy=table, **checked(options))
    if (probs := solution.worst_model) is None:
        return solution
    if inner.horizon is not None:
        return dataclasses.replace(solution, worst_model=_by_step(model, probs))
    worst = _with_probabilities(model, probs)
    if isinstance(mdp, DiscreteMDP) and isinstance(worst, SparseMDP):
        worst = _with_probabilities(mdp, Listed(worst.T))
    return dataclasses.replace(solution, worst_model=worst)


class _WithWorstProbabilities(Solver):
    """A solver whose solution holds the worst probabilities where their model will be."""

    inner: Solver

    def solve(
        self, backup: Backup, question: Question, settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        assert isinstance(backup, WorstCaseBackup)
        if self.horizon is not None:
            return self._over_horizon(backup, question, settings, status, self.horizon)
        solution, status = self.inner.solve(backup, question, settings, status)
        worst = backup.worst_probabilities(solution.U)
        if Total in question.criteria and question.policy is None:
            fixed = stop_gradients(backup), stop_gradients(solution)
            policy, status = _sure_to_collect(*fixed, status)
            solution = dataclasses.replace(solution, policy=policy, converged=status.converged)
        return RobustSolution(**vars(solution), worst_model=worst), status

    def _over_horizon(
        self, backup: WorstCaseBackup, question: Any, settings: Settings, status: Status, steps: int
    ) -> tuple[Solution, Status]:
        """The probabilities have the step as a first axis. The trace has the values they need."""
        keeps = steps * backup.model.operator.stored_outcomes <= _MOST_KEPT
        budget = dataclasses.replace(settings.budget, trace=steps) if keeps else settings.budget
        found, status = self.inner.solve(backup, question, settings._replace(budget=budget), status)
        fields: Any = vars(found) | ({} if settings.budget.trace else {"trace": None})
        worst = None
        if keeps and found.trace is not None:
            later = jnp.concatenate([question.final[None], found.trace.U[:-1]])[::-1]
            worst = lax.map(backup.worst_probabilities, later.astype(found.U.dtype))
        return RobustSolution(**fields, worst_model=worst), status


class _Forced(TransitionOperator):
    """Reaches only the states that none of the worst models for `values` keeps it from."""

    backup: WorstCaseBackup
    values: Values
    tie: float = eqx.field(static=True)

    def expect(self, U: Values) -> Array:
        return self.backup.least_chance(self.values, U, self.tie)

    def follow(self, actions: Actions) -> TransitionOperator:
        raise NotImplementedError


def _sure_to_collect(
    backup: WorstCaseBackup, solution: Any, status: Status
) -> tuple[Actions, Status]:
    """At `gamma=1`, an action may tie for best although some model holds it in a free cycle."""
    model, U, Q = backup.model, solution.U, solution.Q
    tie = 256 * tie_share(U.dtype)

    def choose(carry: tuple[Actions, Status]) -> tuple[Actions, Status]:
        policy, status = carry
        size = jnp.where(jnp.isfinite(U), abs(U), 0)
        slack = solution.residual + tie * size
        tied, nearly = (near_best(Q, x) | chosen(policy, model.n_actions) for x in (0, slack))
        tied, nearly = tied & model.available, nearly & model.available
        spent = model.terminal | (U <= 0)
        stages = [(tied, model.terminal), (tied, spent), (nearly, spent)]
        forced = model.changed(operator=_Forced(backup, U, tie))
        policy, found, _ = route(forced, stages, policy)
        return policy, status.revoked_if(~found.all(), Code.UNEARNED, state=jnp.argmin(found))

    return run_if(status.converged & (model.gamma == 1), choose, (solution.policy, status))


def _with_probabilities(model: Any, probs: Listed) -> Any:
    if isinstance(model, DiscreteMDP):
        return eqx.tree_at(lambda each: each.T, model, probs.table)
    if probs.overflow is not None:
        model = eqx.tree_at(lambda each: each.overflow.probs, model, probs.overflow)
    return eqx.tree_at(lambda each: each.probs, model, probs.table)


def _by_step(model: Any, probs: Listed) -> TimeVaryingMDP:
    """It is made from one stage, since tracing a constructor for each would be slow."""
    steps, stage = len(probs.table), model
    if model.horizon is not None:
        kind: Any = DiscreteMDP if isinstance(model, DiscreteMDP) else SparseMDP
        arguments = kind._arguments(model, {}) | {"horizon": None, "final_reward": None}
        stage = kind(**arguments)
    same = TimeVaryingMDP(
        [stage] * steps, final_values(model) if model._has_final_reward() else None
    )
    tables = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, *x.shape[1:])), same._tables)
    stages = _with_probabilities(tables, probs), jnp.arange(steps, dtype=jnp.int32)
    return eqx.tree_at(lambda each: (each._tables, each._order), same, stages)


def _is_faster_sparse(model: Any) -> bool:
    """Rewards by outcome give each dense row an order of its own, which is slow to find."""
    if not isinstance(model, DiscreteMDP) or model.rewards.ndim == 2 or model.n_states <= 32:
        return False
    return not is_traced(model) and bool(np.count_nonzero(model.T) <= model.T.size / 2)
