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
from scipy.sparse import csgraph
from threadpoolctl import threadpool_limits

from .._numerics.arrays import unit_roundoff
from ..core import FiniteProblem
from ..models import DiscreteMDP, to_sparse
from ..models._mdp import is_stored, outcome_shape, to_entries
from ._host_chain import HostChain, Vector, reachable
from ._loop import Settings
from ._process import LOOSEST_ACCURACY
from ._solution import AverageSolution
from ._verdict import Code, Verdict, verdict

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
    sweep: Callable[[Settings], tuple[Any, Verdict]],
    problem: FiniteProblem,
    policy: Any,
    settings: Settings,
) -> tuple[AverageSolution, Verdict]:
    """The answer of `sweep(settings)` if it is accurate, and else that of policy iteration."""
    if not fits_host(problem):
        return sweep(settings)
    hands_over = settings.max_iterations is None and settings.max_seconds is None
    brief = settings._replace(max_iterations=np.asarray(_MOST_SWEEPS, np.int32))  # pyright: ignore[reportArgumentType]
    solution, outcome = sweep(brief if hands_over else settings)
    code = Code(int(outcome.code))
    cut_short = hands_over and code is Code.OUT_OF_ITERATIONS
    rough = code is Code.CONVERGED and settings.tol is None and not _is_accurate(solution)
    if not (cut_short or rough or code in (Code.IMPRECISE, Code.COARSE_GAIN)):
        return solution, outcome

    try:
        # Threads slow down products with single vectors.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            exact = _solved(_Model(problem), solution, policy)
    except FloatingPointError:
        if cut_short:
            solution, outcome = sweep(settings)
        if outcome.code == Code.COARSE_GAIN:
            outcome = verdict(Code.IMPRECISE, number=outcome.number)
        return solution, outcome
    bound = float(exact.error_bound)
    if settings.tol is not None and settings.tol < bound < np.inf:
        exact = _updated(exact, converged=False)
        return exact, verdict(Code.IMPRECISE, number=bound)
    return exact, verdict(Code.CONVERGED)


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
        model = problem if isinstance(problem, DiscreteMDP) else to_sparse(problem)
        entries, self.shape = to_entries(model), (model.n_states, model.n_actions)
        self.terminal, self.mask = np.asarray(model.terminal), np.asarray(model.mask)
        self.start = np.asarray(model.start, float) / np.asarray(model.start, float).sum()
        rows = entries.states.astype(np.int64) * model.n_actions + entries.actions
        probs = entries.probs / self._by_pair(rows, entries.probs).ravel()[rows]
        paid = entries.rewards.astype(float)
        self.R, self.reward_sizes = (
            np.where(
                self.terminal[:, None] | ~self.mask,
                0,
                self._by_pair(rows, probs * r) if r.ndim == 1 else r,
            )
            for r in (paid, abs(paid))
        )
        moving = entries.successors != entries.states
        at = rows[moving], entries.successors[moving]
        self.moves = sparse.csr_array((probs[moving], at), (self.R.size, model.n_states))
        self.rows = np.repeat(np.arange(self.R.size), np.diff(self.moves.indptr))
        self.sources, self.targets = self.rows // model.n_actions, self.moves.indices

    def weights(self, policy: Any) -> _Table:
        """A valid policy's probabilities."""
        policy = np.asarray(policy)
        table = policy[:, None] == np.arange(self.shape[1]) if policy.ndim == 1 else policy
        table = np.where(self.terminal[:, None], self.mask, table).astype(float)
        return table / table.sum(1, keepdims=True)

    def mixed(self, weights: _Table | _Pairs) -> sparse.csr_array:
        """The moves of a policy's chain."""
        probs = weights.ravel()[self.rows] * self.moves.data
        used = probs > 0
        at = self.sources[used], self.targets[used]
        return sparse.csr_array((probs[used], at), (self.shape[0],) * 2)

    def expect(self, by_move: np.ndarray) -> _Table:
        return self._by_pair(self.rows, self.moves.data * by_move)

    def in_end_components(self, allowed: _Pairs) -> _Pairs:
        """The allowed actions that a policy can repeat for ever, and at worst some more."""
        for _ in range(_MOST_ROUNDS):
            _, labels = csgraph.connected_components(self.mixed(allowed), connection="strong")
            leaves = allowed & (self.expect(labels[self.sources] != labels[self.targets]) > 0)
            if not leaves.any():
                break
            allowed = allowed & ~leaves
        return allowed

    def _by_pair(self, rows: Int[np.ndarray, " n"], terms: np.ndarray) -> _Table:
        return np.bincount(rows, terms, self.shape[0] * self.shape[1]).reshape(self.shape)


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
        actions, repeatable = np.asarray(swept.policy), model.in_end_components(model.mask)
        # A reward that cannot be repeated changes no gain, but a large one would hide small gains.
        for counted in repeatable, model.mask:
            run, more = _policy_iteration(model, actions, counted, max(4 * u, _TIE))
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
    visited = reachable(model.mixed(run.weights), model.start > 0) & run.chain.recurrent
    low, high = ((run.weights * (run.changes + each)).sum(1)[visited] for each in (-noise, noise))
    if repeatable is not None:
        ahead = reachable(model.mixed(model.mask), model.start > 0)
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
