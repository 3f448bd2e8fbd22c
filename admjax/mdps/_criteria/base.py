"""What a criterion is, and what passes between it and a method.

A method proposes values, and a criterion certifies one full backup of them. So whatever shortcut
a method takes can cost time, but cannot falsify a bound.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._numerics.arrays import stop_gradients
from ..._numerics.implicit import root, with_derivatives
from ...core._iteration import Budget, Stats, Status
from ...models._operators import Actions, Scalar, States, Table, Values
from .._backups.base import Backup
from .._model.failures import blank_if_invalid, bound_or_infinity
from .._model.model import Model, PolicyTable
from .._solution import Solution, Trace


class Settings(NamedTuple):
    """A solve's options. Numbers are arrays, so a new one compiles nothing."""

    budget: Budget = Budget()
    residual_tol: Scalar | None = None
    initial: Values | None = None
    initial_policy: Actions | None = None


class Iterates(NamedTuple):
    """All that a criterion knows of a method. By default it proposes the last backup's output.

    Attributes:
        by_policies: The values are those of improving policies. They are not the book's sweeps, so
            they may be shifted, and with no discount they must rise from below.
        exact: Each policy is evaluated in full.
        in_place: The method makes a sweep of its own, which the backup only certifies.
    """

    by_policies: bool = False
    exact: bool = False
    in_place: bool = False

    @property
    def shows_input(self) -> bool:
        """Whether the iterate that a user sees is the input of a backup, not its output."""
        return self.exact or self.in_place


class Sweep(NamedTuple):
    """One full backup: `Q = lookahead(before)`, and `after = combine(Q)`."""

    before: Values
    Q: Table
    after: Values


class Certificate(NamedTuple):
    """What a criterion makes of a sweep.

    Attributes:
        policy: The improved policy.
        distance: How many times larger the error is than it should end.
        own: Whatever else the criterion keeps.
    """

    sweep: Sweep
    policy: Actions | None
    residual: Scalar
    distance: Scalar
    row: Trace | None
    own: Any


class Evaluation(NamedTuple):
    """The policy that a criterion wants evaluated next, and how well.

    Attributes:
        span: The spread of the last backup's changes.
        goal: The spread at which the solve will stop.
        wanted: False when a plain backup should come next.
        stopped: With no discount, the states where the policy has nothing left to earn.
        least_sweeps: With a discount, the sweeps needed by small values that `span` does not see.
    """

    policy: Actions
    span: Scalar
    goal: Scalar
    wanted: Any = True
    stopped: States | None = None
    least_sweeps: Scalar | None = None


class Answer(NamedTuple):
    """What a solve found, before derivatives are attached.

    Attributes:
        stopped: Where the policy has nothing left to earn.
        gains: Each state's reward per step, under the average criterion.
    """

    U: Values
    Q: Table
    policy: PolicyTable
    stopped: States
    error_bound: Scalar
    residual: Scalar
    stats: Stats
    status: Status
    gains: Values | None = None


class Criterion(abc.ABC):
    """Made once for each solve. It does nothing if `status` already has a code."""

    # The cap on iterations, unless the user gives one.
    most_iterations: ClassVar[int]
    # Whether a small model's solve is plain enough to be compiled whole.
    whole_loop: ClassVar[bool] = False
    # The iterations that the first certificate counts as.
    done: int = 0
    # The least that each value can be.
    floor: Values | float = -np.inf

    def __init__(
        self, backup: Backup, iterates: Iterates, settings: Settings, status: Status
    ) -> None:
        self.backup, self.iterates, self.settings, self.status = backup, iterates, settings, status
        self.prepare()

    @abc.abstractmethod
    def prepare(self) -> None:
        """Work out what all the iterations share. It may replace `backup` and `status`."""

    @abc.abstractmethod
    def start(self) -> tuple[Certificate, Status]:
        """A safe place to start from."""

    @abc.abstractmethod
    def certify(
        self, U: Values, old: Certificate, status: Status, iteration: Array, work: Array
    ) -> tuple[Certificate, Status]:
        """Back up the proposal `U`, which took so many sweeps of `work`, and judge the result."""

    def improve(self, certificate: Certificate) -> Evaluation:
        """What a method that goes by policies should evaluate next."""
        raise ValueError(f"{type(self).__name__} takes no method that evaluates policies.")

    @abc.abstractmethod
    def finish(self, last: Certificate, status: Status, stats: Stats) -> Answer:
        """The best answer that the last certificate allows, and its error bound."""

    @classmethod
    def solution(cls, backup: Backup, answer: Answer) -> Solution:
        """The answer, differentiable in the backup."""
        U, Q = differentiable(backup, (answer.U, answer.Q), answer)
        policy = answer.policy if backup.greedy else backup.policy(Q)
        return Solution(U, Q, policy, backup.model.at_start(U), **report(answer))

    @classmethod
    def action_values(cls, model: Model, solution: Solution) -> Table:
        """`Q` for all the model's actions, from the solution of one policy's chain."""
        return model.lookahead(solution.U)

    @property
    def model(self) -> Model:
        return self.backup.model

    def initial(self) -> tuple[Values, Table]:
        """The values to start from, and their lookahead."""
        if self.settings.initial is None:
            return jnp.zeros_like(self.model.start), self.model.R
        U = jnp.where(self.model.terminal, 0, self.settings.initial)
        return U, self.backup.lookahead(U)

    def row(self, sweep: Sweep, policy: Actions, old: Any, residual: Scalar) -> Trace | None:
        """What the trace shows of a sweep, if there is a trace."""
        if not self.settings.budget.trace:
            return None
        shown = old.policy if self.iterates.exact and old is not None else policy
        return Trace(sweep.before if self.iterates.shows_input else sweep.after, shown, residual)


def report(answer: Answer) -> dict[str, Any]:
    """The fields of a `Solution` that say how good it is."""
    return {
        "error_bound": bound_or_infinity(answer.status, answer.error_bound),
        "residual": answer.residual,
        "iterations": answer.stats.iterations,
        "converged": answer.status.converged,
        "trace": answer.stats.trace,
    }


def differentiable(
    backup: Backup,
    found: tuple[Values, Table],
    answer: Answer,
    restrict: Callable[[Backup, Any], tuple[Backup, States]] | None = None,
    known: PyTree = None,
) -> tuple[Values, Table]:
    """`found`, which is `U` and `Q`, differentiated as the fixed point with its policy held fixed.

    `restrict(backup, known)` may give the backup that was solved in fact, and where it stops. It
    is traced only if a derivative is taken.
    """

    def equation(backup: Backup, found: tuple[Values, Table], given: Any) -> tuple[Values, Table]:
        policy, stopped, converged, known = given
        if restrict is not None:
            backup, stopped = restrict(backup, known)
        # Without convergence the linear system may be singular, so it is made trivial.
        stopping = backup.changed(lambda model: model.stopping(stopped | ~converged))
        solver = stop_gradients(stopping).tangent_solver(stop_gradients(found[0]), policy)
        back_up = stopping.under(policy)
        U = root(lambda U: U - back_up(U), found[0], solver)
        return U, backup.lookahead(U)

    status = answer.status
    given = answer.policy, answer.stopped, status.converged, known
    found = blank_if_invalid(status, found)
    return with_derivatives(backup, found, given, status.converged, expression=equation)
