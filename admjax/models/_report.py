"""A report on everything that is wrong or suspect in a model."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool

from .._numerics.arrays import is_traced
from ..core import FiniteProblem, Problem, replace
from ..core._errors import ROW_TOLERANCE, name_of, name_of_pair
from ..core._interfaces import given_start
from ._checks.validation import row_sums
from ._continuous.linear_quadratic import LinearQuadratic
from ._game.game import FiniteGame
from ._host import end_components as _cycles
from ._host.graph import StateGraph
from ._host.scan import Scan
from ._mdp.convert import final_table, require_finite
from ._mdp.entries import Entries
from ._network.bayes_net import BayesNet, checked_table
from ._network.gaussian import Gaussian
from ._pomdp.pomdp import DiscretePOMDP
from ._time.semi_markov import SemiMarkovMDP
from ._time.stacking import member
from ._time.varying import TimeVaryingMDP

# The graph of a table-free problem takes up to four bytes for each outcome that it lists.
MOST_OUTCOMES = 5 * 10**8
# The search for reward cycles holds every outcome at once.
MOST_CYCLE_OUTCOMES = 10**7
# A message names this many places and counts the rest.
_MOST_NAMED = 3

_HEADLINES = {
    "probability": "Probabilities are negative or not finite",
    "sum": "Probabilities do not sum to 1",
    "successor": "Successors are out of range",
    "reward": "Rewards are not finite",
    "duration": "Durations are not positive and finite",
}
_REMEDY = " Solve with average=True or horizon=, or lower gamma."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of fault, wherever it occurs in the model.

    Attributes:
        kind: For an error, "shape", "gamma", "start", "no action", "probability", "sum",
            "successor", "reward" or "duration". For a warning, "unreachable",
            "unreachable goal", "dead end", "cycle" or "unchecked".
        message: The fault and its first few places.
        states: The index of every state concerned, in order.
    """

    kind: str
    message: str
    states: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return self.message


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. Print it to read it.

    Attributes:
        errors: What makes the model invalid.
        warnings: What is valid but often a mistake.
    """

    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may still be warnings."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"The model is {'valid' if self.ok else 'not valid'}."]
        lines += [f"error: {finding}" for finding in self.errors]
        lines += [f"warning: {finding}" for finding in self.warnings]
        return "\n".join(lines)


def check(
    model: Problem | BayesNet | Gaussian,
) -> Report:
    """Report a model's faults without raising. It runs on the host.

    Errors make the model invalid: a bad `gamma` or `start`, a state with no action, rows that do
    not sum to 1, numbers that are negative or not finite, and successors out of range. Rows of
    terminal states and of unavailable actions are never used, so they are not read.

    Warnings are for states and goals that the start cannot reach, for dead ends (reachable states
    that lead to no terminal state, in a model that has one) and, at `gamma=1` with no horizon, for
    cycles that make the optimal values infinite.

    A POMDP has the findings of its MDP, and errors for rows of `O` that are no distribution.

    A `TimeVaryingMDP` has the errors of its stages, each with its step, and no warnings. A
    `SemiMarkovMDP` has errors for its durations too.

    Any other model has an error for what its constructor would refuse, as may come of a gradient
    step.

    Raises:
        ValueError: If the problem is traced, or has no table and lists over 5e8 outcomes.

    Example:
        >>> import admjax as adm
        >>> report = adm.check(adm.models.from_grid("S.#G", 0.9))
        >>> report.ok, [finding.kind for finding in report.warnings]
        (True, ['unreachable goal', 'dead end'])
        >>> print(report.warnings[0])
        Terminal states are unreachable from the start: state 2 (0, 3).
    """
    if is_traced(model):
        raise ValueError("check runs on the host, so call it outside jit, vmap and grad.")
    if isinstance(model, BayesNet | Gaussian | FiniteGame | LinearQuadratic):
        return _check_by_rebuilding(model)
    if isinstance(model, DiscretePOMDP):
        hidden = check(model.mdp)
        return Report((*hidden.errors, *_sensor_errors(model)), hidden.warnings)
    if isinstance(model, TimeVaryingMDP):
        return _check_stages(model)
    if isinstance(model, SemiMarkovMDP):
        return _check_durations(model)
    if isinstance(model, Problem) and not isinstance(model, FiniteProblem):
        raise TypeError(f"{type(model).__name__} has no tables. Use admjax.check_contract.")
    require_finite(model)
    return _check_finite(model)


def _check_by_rebuilding(model: BayesNet | Gaussian | Problem) -> Report:
    """An error for each faulty table or, failing that, for whatever else stops a rebuild."""
    tables = model._tables if isinstance(model, BayesNet) else ()
    checks = [
        functools.partial(checked_table, model._structure, v, np.asarray(table), table.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        for v, table in enumerate(tables)
    ]
    errors: dict[str, Finding] = {}
    for check in [*checks, functools.partial(replace, model)]:
        try:
            check()
        except ValueError as error:
            errors[str(error)] = Finding("probability", str(error))
    return Report(tuple(errors.values()))


def _check_stages(model: TimeVaryingMDP) -> Report:
    """The errors of each different stage, at the first step that has it."""
    errors, unlike = [], np.asarray(model._unlike())
    for stage, step in zip(*np.unique(np.asarray(model._order), return_index=True), strict=True):
        found = _check_finite(member(model._tables, stage), cycles=False).errors
        if unlike[stage]:
            found += (Finding("shape", "gamma or the terminal states are not those of step 0."),)
        errors += [dataclasses.replace(each, message=f"At step {step}: {each}") for each in found]
    errors += _final_errors(model, np.where(model.terminal, 0, model.final_reward))
    return Report(tuple(errors))


def _check_durations(model: SemiMarkovMDP) -> Report:
    rate, durations = np.asarray(model.discount_rate), np.asarray(model.durations)
    errors, faults = [], _Faults(model._tables)
    if not (rate.shape == () and 0 <= rate < np.inf):
        errors.append(Finding("gamma", f"The discount rate must be at least 0, not {rate}."))
    at = np.nonzero(
        model.mask & ~model.terminal[:, None] & ~(np.isfinite(durations) & (durations > 0))
    )
    faults.add(at[0], at[1], durations[at])
    errors += [faults.finding("duration")] if faults.count else []
    # Whether a cycle gains or loses depends on the reward of a whole step.
    cycles = not errors and bool(rate == 0)
    paid = model.R if model._from_rates and cycles else model._tables.rewards
    report = _check_finite(eqx.tree_at(lambda it: it.rewards, model._tables, paid), cycles)
    return Report((*errors, *report.errors), report.warnings)


def _check_finite(problem: FiniteProblem, cycles: bool = True) -> Report:
    try:
        model = Scan(problem)
    except ValueError as error:
        return Report((Finding("shape", str(error)),))
    if not model.stored and model.size > MOST_OUTCOMES:
        raise ValueError(
            f"The problem lists {model.size:.3g} outcomes, past the limit of "
            f"{MOST_OUTCOMES:.0e} for check. Check a smaller instance of it."
        )

    gamma, start = np.asarray(problem.gamma), given_start(problem)
    endless = cycles and gamma.shape == () and gamma == 1 and problem.horizon is None
    with np.errstate(invalid="ignore", over="ignore"):
        start_errors = _start_errors(problem, start)
        row_errors, graph, outcomes = _read_rows(problem, model, keep=bool(endless))
    no_action = ~model.terminal & ~model.used.any(1)
    errors = (
        *_gamma_errors(gamma),
        *start_errors,
        *_at(problem, no_action, "no action", "States have no action and are not terminal"),
        *row_errors,
        *_final_errors(problem, final_table(problem)),
    )

    can_end, warnings = graph.reaching_exit(), []
    if not start_errors:
        warnings += _reach_warnings(problem, model.terminal, graph.reached_from(start > 0), can_end)
    if endless and not errors:
        warnings += _cycle_warnings(problem, outcomes, can_end)
    return Report(errors, tuple(warnings))


class _Faults:
    """The places of one kind of error, gathered block by block."""

    def __init__(self, problem: FiniteProblem) -> None:
        self.problem, self.count, self.named = problem, 0, list[str]()
        self.states = np.zeros(problem.n_states, bool)

    def add(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray) -> None:
        labels = self.problem.states, self.problem.actions
        for i in range(min(len(states), _MOST_NAMED - len(self.named))):
            self.named.append(f"{values[i]:.8g} at {name_of_pair(*labels, states[i], actions[i])}")
        self.count += len(states)
        self.states[states] = True

    def finding(self, kind: str) -> Finding:
        message = f"{_HEADLINES[kind]}: {_listing(self.named, self.count)}."
        message += " Those of probability 0 must exist too." * (kind == "successor")
        return Finding(kind, message, tuple(np.flatnonzero(self.states).tolist()))


def _read_rows(
    problem: FiniteProblem, model: Scan, *, keep: bool
) -> tuple[list[Finding], StateGraph, Entries | None]:
    """The errors in the rows, their graph and, if asked and they fit, their possible outcomes."""
    faults = collections.defaultdict[str, _Faults](lambda: _Faults(problem))
    graph, kept, count = StateGraph(model.terminal, model.size), [], 0
    for block, entries in model:
        states, actions, successors, probs, rewards = entries
        outside = (successors < 0) | (successors >= problem.n_states)
        for kind, bad, values in (
            ("probability", ~np.isfinite(probs) | (probs < 0), probs),
            ("successor", outside, successors),
            ("reward", ~np.isfinite(rewards), rewards),
        ):
            if bad.any():
                faults[kind].add(states[bad], actions[bad], values[bad])

        used = model.used[block.start : block.stop]
        rows = (states - block.start) * problem.n_actions + actions
        sums = np.bincount(rows, probs, used.size).reshape(used.shape)
        at = np.nonzero(used & (abs(sums - 1) > ROW_TOLERANCE))
        if len(at[0]):
            faults["sum"].add(block.start + at[0], at[1], sums[at])

        possible = (probs > 0) & ~outside
        graph.add(block, states[possible], successors[possible])
        count += np.count_nonzero(possible)
        if keep := keep and int(count) <= MOST_CYCLE_OUTCOMES:
            kept.append([column[possible] for column in entries])
    errors = [faults[kind].finding(kind) for kind in _HEADLINES if kind in faults]
    return errors, graph, Entries(*map(np.concatenate, zip(*kept, strict=True))) if keep else None


def _sensor_errors(pomdp: DiscretePOMDP) -> Iterator[Finding]:
    sensor, shape = np.asarray(pomdp.O), (pomdp.n_actions, pomdp.n_states, pomdp.n_observations)
    if sensor.shape != shape:
        yield Finding("shape", f"O must have shape {shape}, not {sensor.shape}.")
        return
    sums = row_sums(sensor)
    for kind, bad, values in (
        ("probability", ~np.isfinite(sensor) | (sensor < 0), sensor),
        ("sum", abs(sums - 1) > ROW_TOLERANCE, sums),
    ):
        if len(places := np.argwhere(bad)):
            named = (f"{values[*at]:.8g} at {pomdp._place(*at)}" for at in places[:_MOST_NAMED])
            message = f"{_HEADLINES[kind]} in O: {_listing(named, len(places))}."
            yield Finding(kind, message, tuple(np.unique(places[:, 1]).tolist()))


def _final_errors(problem: Any, final: Any) -> list[Finding]:
    faults = np.zeros(0, bool) if final is None else ~np.isfinite(final)
    return _at(problem, faults, "reward", "Final rewards are not finite")


def _gamma_errors(gamma: np.ndarray) -> list[Finding]:
    if gamma.shape == () and 0 <= gamma <= 1:
        return []
    return [Finding("gamma", f"gamma must be one number in [0, 1], not {gamma}.")]


def _start_errors(problem: FiniteProblem, start: np.ndarray) -> list[Finding]:
    if start.shape != (problem.n_states,):
        return [
            Finding("start", f"start must have shape ({problem.n_states},), not {start.shape}.")
        ]
    if (bad := ~np.isfinite(start) | (start < 0)).any():
        return _at(problem, bad, "start", "Probabilities in start are negative or not finite")
    if abs((total := start.sum(dtype=float)) - 1) > ROW_TOLERANCE:
        return [Finding("start", f"The probabilities in start sum to {total:.6g}, not 1.")]
    return []


def _reach_warnings(
    problem: FiniteProblem, terminal: np.ndarray, reached: np.ndarray, can_end: np.ndarray
) -> Iterator[Finding]:
    missed = "are unreachable from the start"
    yield from _at(problem, ~reached & ~terminal, "unreachable", f"States {missed}")
    yield from _at(problem, ~reached & terminal, "unreachable goal", f"Terminal states {missed}")
    if terminal.any():
        headline = "States are dead ends, from which no terminal state can be reached"
        yield from _at(problem, reached & ~can_end, "dead end", headline)


def _cycle_warnings(
    problem: FiniteProblem, outcomes: Entries | None, can_end: np.ndarray
) -> list[Finding]:
    stopped = "The search for reward cycles at gamma=1 stopped at its limit of"
    if outcomes is None:
        return [Finding("unchecked", f"{stopped} {MOST_CYCLE_OUTCOMES:.0e} outcomes.")]
    try:
        gaining, losing = _cycles.diverging_states(outcomes, problem.n_actions, can_end)
    except TimeoutError:
        return [Finding("unchecked", f"{stopped} {_cycles.MOST_SECONDS} seconds.")]
    diverge = "At gamma=1, values diverge where"
    return [
        *_at(problem, gaining, "cycle", f"{diverge} a cycle gains reward for ever", _REMEDY),
        *_at(problem, losing, "cycle", f"{diverge} every path ends in a costly cycle", _REMEDY),
    ]


def _at(
    problem: FiniteProblem,
    where: Bool[np.ndarray, " s"],
    kind: str,
    headline: str,
    remedy: str = "",
) -> list[Finding]:
    """A finding that names the states `where` it holds, or none if it holds nowhere."""
    states = tuple(np.flatnonzero(where).tolist())
    names = (name_of("state", problem.states, state) for state in states[:_MOST_NAMED])
    message = f"{headline}: {_listing(names, len(states))}.{remedy}"
    return [Finding(kind, message, states)] if states else []


def _listing(first_few: Iterable[str], count: int) -> str:
    """The first `_MOST_NAMED` of `count` places, then how many more there are."""
    more = f"; and {count - _MOST_NAMED} more" if count > _MOST_NAMED else ""
    return "; ".join(first_few) + more
