"""Policy iteration for the average reward (Puterman, section 9.2).

    g = T_pi g,    g + U = R_pi + T_pi U        evaluate the policy's gains and bias
    pi(s) = argmax_a T g, and then R + T U      improve it

A policy's chain may have any number of classes, which takes a search of its graph. So all the
rounds run on the host, in one callback.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ..._numerics.ties import best_index, tie_share
from ..._numerics.xla.callbacks import ask_host
from ...core import FiniteProblem
from ...core._iteration import Budget, Stats, Status
from ...models._host import Choice, HostMDP, Rows, Vector, read_rows
from ...models._mdp import is_stored, require_finite, tabulated
from ...models._operators import Actions, Scalar, Table, Values
from .._backups.base import Backup
from .._criteria.average.criterion import Average
from .._criteria.base import Answer, Settings
from .._host.average import improved_in_turn, solve_average
from .._host.optimiser import Control
from .._model.failures import Code
from .._solution import AverageSolution, Solution, Trace
from .._solve.method import Question, Solver
from .._solve.running import run

# Finds the policy to start from, or gives `None`.
_Guess = Callable[[Rows], Choice | None]


def iterate_for_average(
    mdp: FiniteProblem, guess: _Guess | None = None, **options: Any
) -> AverageSolution:
    """The best gains, from the policy that `guess` finds or else from that of the options."""
    require_finite(mdp)
    for name in "mesh", "progress":
        if options.get(name):
            raise ValueError(f"Policy iteration with average=True takes no {name}. Use solve.")
    tables = stop_gradients(mdp if is_stored(mdp) else tabulated(mdp))
    return run(mdp, _AveragePolicyIteration(tables, guess), average=True, **options)


class _Found(NamedTuple):
    U: Values
    Q: Table
    policy: Actions
    gains: Values
    bound: Scalar
    residual: Scalar
    stats: Stats
    code: Int[Array, ""]


class _AveragePolicyIteration(Solver):
    tables: FiniteProblem
    guess: _Guess | None = eqx.field(static=True)

    def solve(
        self, backup: Backup, question: Question, settings: Settings, status: Status
    ) -> tuple[Solution, Status]:
        model, budget = stop_gradients(backup.model), settings.budget
        if (actions := settings.initial_policy) is None:
            later = 0 if settings.initial is None else model.expect(settings.initial)
            actions = best_index(model.R + later)
        U, zero = jnp.zeros_like(model.start), jnp.zeros_like(model.gamma)
        rows = jax.tree.map(
            lambda x: jnp.zeros_like(x, shape=(budget.trace, *x.shape)), Trace(U, actions, zero)
        )
        stats = Stats(jnp.int32(0), rows if budget.trace else None)
        # This is the answer if the host finds none.
        blank = _Found(
            U, model.R, actions, U, zero + jnp.inf, zero + jnp.inf, stats, jnp.int32(Code.IMPRECISE)
        )
        on_host = functools.partial(_on_host, self.guess)
        found = ask_host(on_host, blank, self.tables, blank, budget, status.running)

        bound = found.bound * (1 + 4 * unit_roundoff(U.dtype))
        bound += model.start_rounding * model.at_start(abs(found.gains))
        status = status.unless_decided(True, found.code, number=found.residual)
        status = status.revoked_if(~jnp.isfinite(found.U).all(), Code.OVERFLOW)
        if budget.tol is not None:
            missed = jnp.isfinite(bound) & (bound > budget.tol)
            status = status.revoked_if(missed, Code.IMPRECISE, number=bound)
        report = bound, found.residual, found.stats, status, found.gains
        answer = Answer(found.U, found.Q, found.policy, model.terminal, *report)
        return Average.solution(backup, answer), status


def _on_host(guess: _Guess | None, tables: Any, blank: Any, budget: Budget, valid: Any) -> Any:
    if not valid or (model := read_rows(tables, ends=False)) is None:
        return blank
    rows, tie, watch = model.rows, tie_share(model.dtype), _Watch(model, budget)
    if guess is None or (policy := guess(rows)) is None:
        policy = np.searchsorted(
            model.pairs, np.arange(rows.n_states) * model.n_actions + blank.policy
        )
    finish = functools.partial(
        solve_average, rows, model.start, tie=tie, control=Control(may_compile=False)
    )
    try:
        policy = improved_in_turn(rows, policy, tie, watch)
        found = finish(policy=policy, improves=watch.code is Code.CONVERGED)
    except FloatingPointError:
        try:
            # A poor policy may mix too slowly to be evaluated. This starts from a good one.
            found, watch.code = finish(), Code.CONVERGED
        except FloatingPointError:
            return blank
        watch(found.policy, found.bias, 0)
    U = watch.relative(found.bias)
    residual = abs(found.excess[found.policy]).max() if watch.code is Code.CONVERGED else watch.gap
    Q, actions = model.table(U[rows.states] + found.excess), watch.actions(found.policy)
    return _Found(U, Q, actions, found.gains, found.bound, residual, watch.stats(), watch.code)  # pyright: ignore[reportArgumentType]


class _Watch:
    """Counts the evaluations, keeps them for a trace, and ends them when the budget is spent."""

    def __init__(self, model: HostMDP, budget: Budget) -> None:
        self._model, self._budget, self._began = model, budget, time.monotonic()
        self._count, self._kept, self.gap, self.code = 0, [], 0.0, Code.CONVERGED

    def __call__(self, policy: Choice, bias: Vector, gap: float) -> bool:
        budget, self._count, self.gap = self._budget, self._count + 1, gap
        if budget.trace:
            self._kept.append((self.relative(bias), self.actions(policy), gap))
        if gap and budget.max_iterations is not None and self._count >= budget.max_iterations:
            self.code = Code.OUT_OF_ITERATIONS
        elif gap and time.monotonic() - self._began > (budget.max_seconds or np.inf):
            self.code = Code.OUT_OF_TIME
        return self.code is not Code.CONVERGED

    def relative(self, bias: Vector) -> Vector:
        return bias - bias[np.argmax(self._model.terminal)]

    def actions(self, policy: Choice) -> Int[np.ndarray, " s"]:
        return self._model.pairs[policy] % self._model.n_actions

    def stats(self) -> Any:
        if not self._budget.trace:
            return Stats(self._count, None)  # pyright: ignore[reportArgumentType]
        shown = np.minimum(np.arange(self._budget.trace), self._count - 1)
        columns: Any = (np.array(column)[shown] for column in zip(*self._kept, strict=True))
        return Stats(self._count, Trace(*columns))  # pyright: ignore[reportArgumentType]
