"""A robust sweep against a plain one, and a constrained solve against the full linear program."""

import functools
import multiprocessing
from typing import Any

import highspy
import jax
import numpy as np
from scipy import sparse

import admjax as adm

from ._race import ACCURACY, Row, Timing, race, timed

_SWEEPS, _RADIUS = 200, 0.2
# HiGHS is stopped once it has taken this many times as long, which is past the target.
_PATIENCE = 10.5


def robust_sparse() -> Row:
    """Each state leads to its near neighbours on a ring, and pays by outcome."""
    rng, shape = np.random.default_rng(0), (20_000, 4, 8)
    states = np.arange(shape[0])[:, None, None]
    successors = (states + rng.integers(-50, 50, shape)) % shape[0]
    probs, rewards = rng.dirichlet(np.ones(shape[2]), shape[:2]), rng.random(shape) + states / 1e4
    model = adm.SparseMDP(successors, probs, rewards, 0.99)
    return _against_plain("Robust sweeps, 2e4 x 4 x 8", model)


def robust_dense() -> Row:
    """Each row is a narrow bell, so that the sweeps do not settle at once."""
    rng, states = np.random.default_rng(0), np.arange(600)
    T = rng.random((600, 5, 600)) * np.exp(-(((states[:, None, None] - states) / 2) ** 2))
    rewards = rng.random((600, 5)) + states[:, None] / 300
    model = adm.DiscreteMDP(T / T.sum(-1, keepdims=True), rewards, 0.99)
    return _against_plain("Robust sweeps, dense 600 x 5", model)


def _against_plain(workload: str, model: adm.DiscreteMDP | adm.SparseMDP) -> Row:
    """Whole calls of equally many sweeps, so the worst model's cost counts too."""
    options = {"max_iterations": _SWEEPS, "throw": False}
    robust = functools.partial(adm.mdps.robust_value_iteration, model, radius=_RADIUS)
    plain = functools.partial(adm.mdps.value_iteration, model)
    timings = race({"ours": lambda: robust(**options), "plain": lambda: plain(**options)}, 3)
    if {int(timing.result.iterations) for timing in timings.values()} != {_SWEEPS}:
        raise SystemExit("A solve ended early, so the two did not sweep equally often.")
    found = timings["ours"].result
    moved = abs(adm.mdps.lookahead(found.worst_model, found.U).max(1) - found.U).max()
    if not moved <= 1.001 * found.residual:
        raise SystemExit("The worst model's own sweep is not the robust one.")
    note = f"{timings['ours'].seconds / timings['plain'].seconds:.1f} plain sweeps each"
    return Row(workload, timings["ours"], "plain sweeps", timings["plain"], 1 / 5, note)


def constrained() -> Row:
    """The limit is four fifths of what the best policy would spend."""
    model = adm.problems.garnet(jax.random.key(0), 100_000, 4, 4, 0.95)
    costs = np.random.default_rng(0).random(model.R.shape)
    spending, best = adm.replace(model, rewards=costs), adm.solve(model)
    limit = 0.8 * float(adm.evaluate(spending, best.policy).value)
    asked = {"costs": costs, "limits": limit, "tol": ACCURACY * float(best.value)}
    solve = functools.partial(adm.mdps.solve_constrained, model, **asked)
    (first, _), (seconds, found) = timed(solve), timed(solve)

    # The policy keeps to the limit, and none earns more at its price.
    earned, spent = (float(adm.evaluate(each, found.policy).value) for each in (model, spending))
    priced = adm.replace(model, rewards=model.R - found.multipliers * costs)
    gap = float(adm.solve(priced).value + found.multipliers * limit) / earned - 1
    if not (abs(gap) < ACCURACY and spent < limit * (1 + 1e-7)):
        raise SystemExit(
            f"The answer is wrong: its gap is {gap}, and it spends {spent} of {limit}."
        )

    tables = jax.device_get((model.successors, model.probs, model.R, model.gamma, model.start))
    waited, stopped = _time_highs((*tables, costs, limit), _PATIENCE * seconds)
    peer = Timing(waited, 0, None)
    note = f"gap {abs(gap):.0e}" + "; HiGHS was stopped unfinished" * stopped
    ours = Timing(seconds, max(first - seconds, 0), found)
    return Row("One constraint, 1e5 states", ours, "HiGHS", peer, 10, note)


def _time_highs(tables: tuple[Any, ...], most: float) -> tuple[float, bool]:
    """Its seconds, and whether it was stopped. Its own time limit is not kept on this program."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    child = context.Process(target=_solve_full_program, args=(ready, *tables), daemon=True)
    child.start()
    ready.wait(60)
    waited, _ = timed(lambda: child.join(most))
    stopped = child.is_alive()
    child.kill()
    if not ready.is_set() or not (stopped or child.exitcode == 0):
        raise SystemExit("HiGHS failed.")
    return waited, stopped


def _solve_full_program(ready: Any, *tables: Any) -> None:
    """The variables are the visits to each state and action, in units that make them about 1."""
    successors, probs, R, gamma, start, costs, limit = tables
    n, actions, width = probs.shape
    pairs = np.arange(n * actions)
    at = successors.ravel(), pairs.repeat(width)
    arriving = sparse.csr_array((probs.ravel(), at), (n, len(pairs)))
    leaving = sparse.csr_array((np.ones(len(pairs)), (pairs // actions, pairs)))
    spending = sparse.csr_array(costs.reshape(1, -1))
    rows = sparse.vstack([leaving - float(gamma) * arriving, spending], "csr")
    program = highspy.Highs()
    program.silent()
    program.addVars(len(pairs), np.zeros(len(pairs)), np.full(len(pairs), np.inf))
    program.changeColsCost(len(pairs), pairs.astype(np.int32), -R.ravel())
    bounds = np.append(n * start, -np.inf), np.append(n * start, n * limit)
    program.addRows(n + 1, *bounds, rows.nnz, rows.indptr[:-1], rows.indices, rows.data)
    ready.set()
    program.run()
    raise SystemExit(program.getModelStatus() != highspy.HighsModelStatus.kOptimal)
