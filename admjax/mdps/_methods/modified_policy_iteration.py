"""Modified policy iteration (Puterman, section 6.5).

After each improvement, the policy's own backup `U = R_pi + gamma T_pi U` is repeated a few times.
That costs a fraction of a full backup, and of an exact evaluation.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..._numerics.control import run_if
from ..._numerics.xla.backend import backend_of
from ..._numerics.xla.barriers import prevent_hoisting
from ...core import FiniteProblem
from ...core._errors import as_count
from ...models._operators import Scalar, Values
from .._criteria.base import Certificate, Criterion, Evaluation, Iterates
from .._model.model import Model
from .._solution import Solution
from .._solve.method import Method
from .._solve.options import Options, checked
from .._solve.running import run
from .backward_induction import unless_horizon
from .nearby_actions import has_nearby_actions, improve_nearby
from .policy_iteration import FULL_EVALUATION, linear_solve
from .policy_sweeps import evaluate_if_wanted, sweep_quickly, sweep_times, sweep_until
from .shortlist import FAST_CONTRACTION, back_up_shortlist, has_few_rivals, has_shortlist
from .value_iteration import ValueIteration

# A policy is swept until its changes have shrunk this much, within a cap.
_SHRINK, _MOST_SWEEPS = 10, 96
# Up to this size a linear solve beats sweeps outright.
_ALWAYS_FACTORISE = 64
# Plain sweeps are known to converge from any start, so extrapolation ends after this many rounds.
_MOST_EXTRAPOLATED = 256


def modified_policy_iteration(
    mdp: FiniteProblem, *, sweeps: int | None = None, **options: Unpack[Options]
) -> Solution:
    """Policy iteration that evaluates only in part (Puterman, section 6.5).

    It is what `solve` runs on the device.

    Args:
        sweeps: Evaluation sweeps after each improvement. By default they go on until their
            changes have shrunk tenfold and are extrapolated, and a dense model takes a linear
            solve where that is faster.
        options: See `Options`.
    """
    count = None if sweeps is None else np.asarray(as_count("sweeps", sweeps, least=0), np.int32)
    return run(mdp, ModifiedPolicyIteration(count), **checked(options))  # pyright: ignore[reportArgumentType]


def solve_finite(
    mdp: FiniteProblem, *, horizon: int | None = None, average: bool = False, **options: Any
) -> Solution:
    """What `admjax.solve` runs on a finite problem: the exact method that suits its structure."""
    method = ValueIteration() if np.any(average) else ModifiedPolicyIteration()
    solver = unless_horizon(method, mdp, horizon)
    return run(mdp, solver, average=average, probe=method, **checked(Options(**options)))


class _Carry(NamedTuple):
    """How the solve has gone so far.

    Attributes:
        slow: Whether the last evaluation used all its sweeps.
        contracts_fast: With wide rows, whether the span has always shrunk fast with no policy
            evaluated. With others, whether the last evaluation took only its first sweeps.
    """

    rounds: Int[Array, ""]
    span: Scalar
    slow: Bool[Array, ""]
    contracts_fast: Bool[Array, ""]


class ModifiedPolicyIteration(Method):
    """Sweeps the greedy policy between backups: `sweeps` times, or adaptively if `None`."""

    sweeps: Int[Array, ""] | None = None
    iterates: ClassVar[Iterates] = Iterates(by_policies=True)

    def init(self, criterion: Criterion) -> _Carry:
        span = jnp.full_like(criterion.model.gamma, jnp.inf)
        return _Carry(jnp.int32(0), span, jnp.bool_(False), jnp.bool_(True))

    def step(
        self, criterion: Criterion, last: Certificate, carry: _Carry
    ) -> tuple[Values, Array, _Carry]:
        model, task, adaptive = criterion.model, criterion.improve(last), self.sweeps is None
        # Wide rows often mix at once and are slow to copy, so backups alone are tried first.
        is_wide = model.operator.wide_rows and len(model.R) > _ALWAYS_FACTORISE
        may_skip, skips = adaptive and task.least_sweeps is not None, jnp.bool_(False)
        shortlists = may_skip and has_shortlist(model) and (is_wide or not model.operator.wide_rows)
        if may_skip and is_wide:
            skips = carry.contracts_fast & (FAST_CONTRACTION * task.span < carry.span)
            skips &= task.least_sweeps == 0
        elif shortlists:
            skips = carry.contracts_fast & (carry.rounds > 0) & (task.least_sweeps == 0)
            skips = run_if(
                skips, lambda x: has_few_rivals(prevent_hoisting(last.sweep, x), task), skips
            )

        def evaluate(task: Evaluation, before: Values, after: Values) -> tuple[Values, Array]:
            return evaluate_if_wanted(
                functools.partial(self._evaluate, task, before, carry),
                model,
                task._replace(wanted=task.wanted & ~skips),
                after,
                must_end=adaptive and model.operator.can_factorise,
            )

        if adaptive and task.least_sweeps is not None and has_nearby_actions(model):
            U, work = improve_nearby(evaluate, model, task, last.sweep.before, last.sweep.after)
        else:
            U, work = evaluate(task, last.sweep.before, last.sweep.after)
        if shortlists:
            U, work = run_if(
                task.wanted & skips,
                lambda x: back_up_shortlist(*prevent_hoisting((model, last.sweep), x), task, x[0]),
                (U, work),
            )
        fast = skips if is_wide else ~skips & (work > 0) & (work <= backend_of().first_sweeps)
        return U, work, _Carry(carry.rounds + 1, task.span, work >= _MOST_SWEEPS, fast)

    def _evaluate(
        self,
        task: Evaluation,
        before: Values,
        carry: _Carry,
        follow: Callable[[], Model],
        U: Values,
    ) -> tuple[Values, Any]:
        """Move `U` towards the chain's values, and count the sweeps."""
        chain = follow()
        if self.sweeps is not None:
            return sweep_times(chain, U, self.sweeps), self.sweeps
        if chain.operator.can_factorise and len(U) <= _ALWAYS_FACTORISE:
            return linear_solve(chain, U), FULL_EVALUATION
        span = jnp.maximum(task.span / _SHRINK, task.goal / 2)
        if task.least_sweeps is None:
            U, sweeps = sweep_until(chain, U, span, _MOST_SWEEPS)
        else:
            limits = task.least_sweeps, _MOST_SWEEPS
            may_extrapolate = carry.rounds < _MOST_EXTRAPOLATED
            U, sweeps = sweep_quickly(chain, before, U, span, limits, may_extrapolate)
        if chain.operator.can_factorise:
            # This rare solve makes a chain of its own, so that sweeps need only a float32 copy.
            stalls = carry.slow & (sweeps >= _MOST_SWEEPS)
            U = run_if(stalls, lambda U: linear_solve(prevent_hoisting(follow(), U), U), U)
        return U, sweeps
