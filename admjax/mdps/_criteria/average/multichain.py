"""Average reward by policy iteration on the host (Puterman, section 9.2).

Sweeps round every state on the scale of the largest bias, and need as long as the chain takes to
mix. For a concrete model, this takes over from them wherever that would cost accuracy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from threadpoolctl import threadpool_limits

from ...._numerics.arrays import unit_roundoff
from ...._numerics.ties import tie_share
from ....core import FiniteProblem
from ....core._iteration import Status
from ....models._host import HostTables, in_end_components, reached_from
from ....models._mdp import is_stored, outcome_shape
from ..._model.failures import Code, new_status
from ..._model.rounding import LOOSEST_ACCURACY
from ..._solution import AverageSolution
from ..base import Settings
from .host_chain import HostChain, Vector

_Table = Float[np.ndarray, "s a"]
_Pairs = Bool[np.ndarray, "s a"]

_MOST_OUTCOMES, _MOST_SWEEPS, _MOST_ROUNDS = 2**26, 2**13, 1000
# The sweeps' answer stands if its bound is this share of the gain, by the bytes in a number.
_GOOD_ENOUGH = {4: 1e-4, 8: 1e-6}
_TIE = 1e-11


def fits_host(problem: FiniteProblem) -> bool:
    """Whether the problem's outcomes may be listed on the host."""
    pairs = problem.n_states * problem.n_actions
    return is_stored(problem) or pairs * outcome_shape(problem).shape[0] <= _MOST_OUTCOMES


def with_exact_gains(
    sweep: Callable[[Settings], tuple[Any, Status]],
    problem: FiniteProblem,
    policy: Any,
    settings: Settings,
) -> tuple[AverageSolution, Status]:
    """The answer of `sweep(settings)` if it is accurate, and else that of policy iteration."""
    if not fits_host(problem):
        return sweep(settings)
    budget = settings.budget
    hands_over = budget.max_iterations is None and budget.max_seconds is None
    brief = settings._replace(budget=budget.capped(np.asarray(_MOST_SWEEPS, np.int32)))
    solution, status = sweep(brief if hands_over else settings)
    code = Code(int(status.code))
    cut_short = hands_over and code is Code.OUT_OF_ITERATIONS
    rough = code is Code.CONVERGED and budget.tol is None and not _is_accurate(solution)
    if not (cut_short or rough or code in (Code.IMPRECISE, Code.COARSE_GAIN)):
        return solution, status

    try:
        # Threads slow down products with single vectors.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            exact = _solved(_Model(problem), solution, policy)
    except FloatingPointError:
        if cut_short:
            solution, status = sweep(settings)
        if status.code == Code.COARSE_GAIN:
            status = new_status(Code.IMPRECISE, number=status.details["number"])
        return solution, status
    bound = float(exact.error_bound)
    if budget.tol is not None and budget.tol < bound < np.inf:
        exact = _updated(exact, converged=False)
        return exact, new_status(Code.IMPRECISE, number=bound)
    return exact, new_status(Code.CONVERGED)


def long_run_shares(problem: FiniteProblem, policy: Any) -> _Table:
    """How often each action is taken in the long run; never at a terminal state."""
    model = _Model(problem)
    weights = model.weights(policy)
    shares = HostChain(model.mixed(weights)).shares(model.start)
    return (shares * ~model.terminal)[:, None] * weights


def _is_accurate(solution: AverageSolution) -> bool:
    gains, share = np.asarray(solution.gains), _GOOD_ENOUGH[solution.U.dtype.itemsize]
    return bool(np.ptp(gains) == 0 and np.asarray(solution.error_bound) <= share * abs(gains[0]))


class _Model:
    """The moves between different states, with a row for each state and action."""

    def __init__(self, problem: FiniteProblem) -> None:
        self.tables = tables = HostTables(problem)
        self.terminal, self.mask, self.start = tables.terminal, tables.mask, tables.start
        self.R, self.reward_sizes = tables.R[0], tables.reward_sizes[0]
        self.shape, listed = tables.mask.shape, tables.transitions.tocoo()
        actions, sources = np.divmod(listed.row.astype(np.int64), tables.n_states)
        moving = sources != listed.col
        self.sources, self.targets = sources[moving], listed.col[moving]
        self.probs = listed.data[moving]
        self.rows = self.sources * self.shape[1] + actions[moving]

    def weights(self, policy: Any) -> _Table:
        """A valid policy's probabilities."""
        policy = np.asarray(policy)
        table = policy[:, None] == np.arange(self.shape[1]) if policy.ndim == 1 else policy
        table = np.where(self.terminal[:, None], self.mask, table).astype(float)
        return table / table.sum(1, keepdims=True)

    def mixed(self, weights: _Table | _Pairs) -> sparse.csr_array:
        """The moves of a policy's chain."""
        probs = weights.ravel()[self.rows] * self.probs
        used = probs > 0
        at = self.sources[used], self.targets[used]
        return sparse.csr_array((probs[used], at), (self.shape[0],) * 2)

    def expect(self, by_move: np.ndarray) -> _Table:
        return np.bincount(self.rows, self.probs * by_move, self.R.size).reshape(self.shape)


class _Evaluation(NamedTuple):
    """A policy's long run.

    Attributes:
        sizes: The gains of the rewards' magnitudes, which are the scale of `gains`.
        changes: What a backup of the bias would add to it.
        scales: The size of the terms in `changes`.
    """

    weights: _Table
    chain: HostChain
    gains: Vector
    sizes: Vector
    bias: Vector
    changes: _Table
    scales: _Table


def _evaluated(model: _Model, policy: Any, counted: _Pairs) -> _Evaluation:
    """With only the `counted` rewards. Raises `FloatingPointError` if float64 is not enough."""
    weights, R, paid = model.weights(policy), counted * model.R, counted * model.reward_sizes
    chain, rewards = HostChain(model.mixed(weights)), (weights * R).sum(1)
    gains, sizes = chain.gains(rewards), chain.gains((weights * paid).sum(1))
    bias = chain.bias(rewards, gains)
    steps = bias[model.targets] - bias[model.sources]
    changes = R + model.expect(steps)
    missed = chain.gains(abs((weights * changes).sum(1) - gains))
    ends = chain.gains(np.ones_like(gains))
    if not (np.isfinite(bias).all() and (missed <= 1e-6 * sizes).all() and np.allclose(ends, 1)):
        raise FloatingPointError
    return _Evaluation(weights, chain, gains, sizes, bias, changes, paid + model.expect(abs(steps)))


def _policy_iteration(
    model: _Model, actions: Int[np.ndarray, " s"], counted: _Pairs, tie: float
) -> tuple[_Evaluation, int]:
    """The best policy's long run, and the number of evaluations."""
    best, allowed = _evaluated(model, actions, counted), model.mask.copy()
    for rounds in range(1, _MOST_ROUNDS):
        better = _improved(model, best, actions, allowed, tie)
        if (better == actions).all():
            return best, rounds
        tried = _evaluated(model, better, counted)
        # An action can lose too little in one step to show, and yet close a cycle that loses more.
        falls = tried.gains < best.gains - 100 * tie * np.maximum(best.sizes, tried.sizes)
        if (harms := falls & (better != actions)).any():
            allowed[harms, better[harms]] = False
        else:
            actions, best = better, tried
    raise FloatingPointError


def _solved(model: _Model, swept: AverageSolution, policy: Any) -> AverageSolution:
    """Improve on the sweeps' policy, or evaluate the given one."""
    u, rounds = unit_roundoff(swept.U.dtype), int(swept.iterations)
    if policy is None:
        actions, repeatable = np.asarray(swept.policy), in_end_components(model.tables)
        # A reward that cannot be repeated changes no gain, but a large one would hide small gains.
        for counted in repeatable, model.mask:
            run, more = _policy_iteration(model, actions, counted, tie_share(swept.U.dtype))
            actions, rounds = run.weights.argmax(1), rounds + more
        swept = _updated(swept, policy=actions)
    else:
        run, repeatable, rounds = _evaluated(model, policy, model.mask), None, rounds + 1

    # The model's own numbers were rounded too.
    gain, noise = model.start @ run.gains, 4 * max(u, 1e-15) * run.scales
    low, high = _range_of_gains(model, run, noise, repeatable)
    bound = max(high - gain, gain - low) + 4 * u * (high - low + abs(gain))
    # Where chance decides among classes of different gain, the range is no bound worth stating.
    blur = (run.weights * noise).sum(1)[run.chain.recurrent].max()
    if bound > LOOSEST_ACCURACY * (model.start @ run.sizes) + 4 * blur:
        bound = np.inf
    U, excess = run.bias - run.bias[np.argmax(model.terminal)], run.changes - run.gains[:, None]
    found = {
        "U": U,
        "Q": np.where(model.mask, U[:, None] + excess, -np.inf),
        "gains": run.gains,
        "gain": gain,
        "value": gain,
        "error_bound": bound,
        "residual": abs((run.weights * excess).sum(1)).max(),
    }
    return _updated(swept, converged=True, iterations=rounds, **found)


def _updated(solution: AverageSolution, **fields: Any) -> AverageSolution:
    """With these fields, in the types and on the devices of the old ones."""
    for name, value in fields.items():
        old = getattr(solution, name)
        place = old.sharding if old.committed else None
        fields[name] = jax.device_put(np.asarray(value, old.dtype), place)
    return dataclasses.replace(solution, **fields)


def _range_of_gains(
    model: _Model, run: _Evaluation, noise: _Table, repeatable: _Pairs | None
) -> tuple[float, float]:
    """The least gain that the policy can come to from the start, and the most that any can.

    Whatever the bias, a class's gain is a mean of the changes that a backup makes to it.
    """
    visited = reached_from(model.mixed(run.weights), model.start > 0) & run.chain.recurrent
    low, high = ((run.weights * (run.changes + each)).sum(1)[visited] for each in (-noise, noise))
    if repeatable is not None:
        ahead = model.tables.reachable()
        high = (run.changes + noise)[repeatable & ahead[:, None]]
    return low.min(), high.max()


def _improved(
    model: _Model, run: _Evaluation, actions: Int[np.ndarray, " s"], allowed: _Pairs, tie: float
) -> Int[np.ndarray, " s"]:
    """Actions that clearly lead to a better gain or, if there are none, to a better bias."""
    rises = run.gains[model.targets] - run.gains[model.sources]
    rises[abs(rises) <= tie * np.maximum(run.sizes[model.targets], run.sizes[model.sources])] = 0
    rise, slack = model.expect(rises), 1e-9 * model.expect(abs(rises))
    kept = np.take_along_axis(rise, actions[:, None], 1)
    merit = np.where(allowed & (rise > np.maximum(kept, 0) + slack), rise, 0)
    if not merit.any():
        excess = run.changes - run.gains[:, None]
        doubt = _TIE * (run.scales + run.sizes[:, None])
        doubt += 1e-14 * model.expect(abs(run.bias[model.targets]))
        as_good = allowed & (rise >= np.minimum(kept, 0) - slack)
        merit = np.where(as_good & (excess > doubt), excess, 0)
    return np.where(merit.any(1), merit.argmax(1), actions)
