"""What a method is, and the loop that joins one to a backup and a criterion."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from ..._numerics.shapes import chex
from ..._numerics.ties import best_index
from ..._numerics.xla.barriers import prevent_hoisting
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.unrolling import sweeps_per_wait
from ...core import TimedPolicy
from ...core._iteration import Status, iterate
from ...models._operators import Values
from .._backups.base import Backup
from .._backups.followed import followed
from .._criteria.base import Answer, Certificate, Criterion, Iterates, Settings
from .._model.failures import Code
from .._model.model import PolicyTable
from .._solution import Solution, Trace

# One criterion, or `Discounted` and `Total` for a traced `gamma` to choose between.
Criteria = tuple[type[Criterion], ...]


class Solver(eqx.Module):
    """What `run` compiles: anything that turns a backup into a solution."""

    horizon: int | None = eqx.field(static=True, default=None, kw_only=True)
    # Whether the states may be shared among the devices of a mesh.
    can_shard: ClassVar[bool] = True

    @abc.abstractmethod
    def solve(
        self, backup: Backup, question: "Question", settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        """The solution, differentiable in the backup, and how the solve ended."""


class Question(NamedTuple):
    """What is asked of a solver.

    Attributes:
        criteria: None with a horizon.
        policy: The policy to evaluate, or `None` to find the best.
        final: What each state is worth at a horizon.
    """

    criteria: Criteria
    policy: PolicyTable | TimedPolicy | None
    final: Values | None


class Method(Solver):
    """How to reach the next guess at a fixed point. A new method needs only `step`."""

    iterates: ClassVar[Iterates] = Iterates()

    def init(self, criterion: Criterion) -> PyTree:
        """What the method carries from one step to the next."""
        return None

    @abc.abstractmethod
    def step(
        self, criterion: Criterion, last: Certificate, carry: PyTree
    ) -> tuple[Values, Int[Array, ""] | int, PyTree]:
        """The values to back up next, the sweeps that they took, and the new carry."""

    def solve(
        self, backup: Backup, question: Question, settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        policy: Any = question.policy
        whole, criterion = backup, question.criteria[-1]
        if policy is not None:
            backup = followed(whole, policy)
        answer = _solve_either(stop_gradients(backup), self, question.criteria, settings, status)
        solution = criterion.solution(backup, answer)
        if policy is None:
            return solution, answer.status
        if (trace := solution.trace) is not None:
            # A chain has one action, so the trace shows the policy's likeliest in its place.
            actions = policy if policy.ndim == 1 else best_index(stop_gradients(policy))
            trace = Trace(trace.U, jnp.broadcast_to(actions, trace.policy.shape), trace.residual)
        if whole.affine:
            Q = criterion.action_values(whole.model, solution)
        else:
            Q = whole.lookahead(solution.U)
        return dataclasses.replace(solution, Q=Q, policy=policy, trace=trace), answer.status


def solve_with(
    backup: Backup, method: Method, kind: type[Criterion], settings: Settings, status: Status
) -> Answer:
    """Let the method propose and the criterion certify, until the status has a code."""
    if method.iterates.by_policies and not (backup.affine and backup.greedy):
        raise ValueError(
            f"{type(method).__name__} evaluates policies, so it needs expected values."
        )

    def solve(backup: Backup, method: Method, settings: Settings, status: Status) -> Answer:
        criterion = kind(backup, method.iterates, settings, status)
        first, status = criterion.start()

        def step(state: tuple[Certificate, PyTree], status: Status, iteration: Array) -> Any:
            U, work, carry = method.step(criterion, *state)
            chex.assert_equal_shape([U, backup.model.start])
            new, status = criterion.certify(U, state[0], status, iteration, jnp.int32(work + 1))
            return (new, carry), status

        (last, _), status, stats = iterate(
            step,
            (first, method.init(criterion)),
            settings.budget.capped(kind.most_iterations),
            status=status,
            done=criterion.done,
            check_every=1 if method.iterates.by_policies else sweeps_per_wait(first.sweep.after),
            row=lambda state: state[0].row,
            distance=lambda state: state[0].distance,
        )
        status = status.noting(Code.OUT_OF_ITERATIONS, number=last.residual)
        return criterion.finish(last, status, stats)

    arguments = backup, method, settings, status
    if not (kind.whole_loop and backup.model.operator.fits_one_kernel):
        return solve(*arguments)
    # Dispatching a small model's operations one by one would take most of the time.
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    return as_one_kernel(lambda arrays: solve(*eqx.combine(arrays, rest)), arrays)


def _solve_either(
    backup: Backup, method: Method, criteria: Criteria, settings: Settings, status: Status
) -> Answer:
    if len(criteria) == 1:
        return solve_with(backup, method, criteria[0], settings, status)
    (discounted, total), is_total = criteria, backup.model.gamma == 1

    # A solve does nothing once there is a code, which keeps each off the other's models.
    def only_if(condition: Array) -> Status:
        return status.unless_decided(~condition, Code.OUT_OF_ITERATIONS)

    def undiscounted(answer: Answer) -> Answer:
        pinned = prevent_hoisting(backup, answer)
        return solve_with(pinned, method, total, settings, only_if(is_total))

    answer = solve_with(backup, method, discounted, settings, only_if(~is_total))
    return run_if(is_total, undiscounted, answer)
