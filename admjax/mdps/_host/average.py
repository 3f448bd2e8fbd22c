"""Average reward by policy iteration on the host (Puterman, section 9.2).

Sweeps round every state on the scale of the largest bias, and need as long as the chain takes to
mix. Linear solves do neither. Only a row's moves are read, so its weights may be rates as well.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._host import (
    ByRow,
    Choice,
    LongRun,
    RowFlags,
    Rows,
    Vector,
    distances,
    repeatable,
)
from .._model.rounding import LOOSEST_ACCURACY
from .optimiser import Control, Optimiser

_MOST_ROUNDS, _TIE = 1000, 1e-11
# The best policy with so slight a discount is seldom far from the best for the average.
_SLIGHT_LEAK = 1e-8

# Sees each policy, its bias and the most that a change would add, and says whether to stop.
Watch = Callable[[Choice, Vector, float], bool]


class Gains(NamedTuple):
    """A solve's answer, in float64.

    Attributes:
        excess: What a backup by each row would add to the bias, beyond the gain.
        bound: On the error of the gain from the start, the model's rounding included.
        run: The policy's chain, factorised.
    """

    gains: Vector
    bias: Vector
    excess: ByRow
    policy: Choice
    bound: float
    rounds: int
    run: LongRun


class _Evaluation(NamedTuple):
    """A policy's long run.

    Attributes:
        sizes: The gains of the rewards' magnitudes, which are the scale of `gains`.
        changes: What a backup of the bias would add to it.
        scales: The size of the terms in `changes`.
    """

    policy: Choice
    chain: Rows
    run: LongRun
    gains: Vector
    sizes: Vector
    bias: Vector
    changes: ByRow
    scales: ByRow


@np.errstate(all="ignore")
def solve_average(
    rows: Rows,
    start: Vector,
    *,
    policy: Choice | None = None,
    tie: float = _TIE,
    control: Control = Control(),  # noqa: B008
    improves: bool = True,
) -> Gains:
    """The best gains of rows that never leak. Raises `FloatingPointError` if float64 is not enough.

    Args:
        policy: The one to start from.
        tie: Gains that differ by at most this share tie.
        improves: If not, the answer is that of `policy`. Its bound is still on the best gain.
    """
    if len(rows.states) == rows.n_states:
        best, rounds = _evaluated(rows, np.arange(rows.n_states), None), 1
        lasting = best.run.recurrent
    elif policy is not None and not improves:
        best, rounds = _evaluated(rows, policy, None), 1
        lasting = repeatable(rows, np.ones(len(rows.states), bool))[0]
    else:
        policy, rounds = _farsighted(rows, control) if policy is None else (policy, 0)
        lasting, best = repeatable(rows, np.ones(len(rows.states), bool))[0], None
        # A reward that cannot be repeated changes no gain, but a large one would hide small gains.
        if rows.sizes[~lasting].any():
            repeated = rows.changed(rewards=lasting * rows.rewards, sizes=lasting * rows.sizes)
            best, more = _policy_iteration(
                repeated, _evaluated(repeated, policy, None), tie, control
            )
            policy, rounds = best.policy, rounds + more
        best, more = _policy_iteration(rows, _evaluated(rows, policy, best), tie, control)
        best, rounds = _first_among_ties(rows, best, tie), rounds + more

    # Whatever the bias, a class's gain is a mean of the changes that a backup makes to it.
    gain, noise = start @ best.gains, max(4 / 3 * rows.roundoff, 4e-15) * best.scales
    visited = best.run.recurrent & _reached(best.chain, start)
    low = (best.changes - noise)[best.policy[visited]].min()
    highs = np.where(lasting & _reached(rows, start)[rows.states], best.changes + noise, -np.inf)
    high = highs.max()
    bound = max(high - gain, gain - low) + 2 * rows.roundoff * (high - low + abs(gain))
    # Where chance decides among classes of different gain, the range is no bound worth stating.
    blur = max(noise[best.policy[best.run.recurrent]].max(), noise[highs.argmax()])
    if bound > LOOSEST_ACCURACY * (start @ best.sizes) + 4 * blur:
        bound = np.inf
    excess = best.changes - best.gains[rows.states]
    return Gains(best.gains, best.bias, excess, best.policy, bound, rounds, best.run)


@np.errstate(all="ignore")
def improved_in_turn(rows: Rows, policy: Choice, tie: float, watch: Watch) -> Choice:
    """Where plain policy iteration ends, or is ended by `watch`."""
    return _policy_iteration(rows, _evaluated(rows, policy, None), tie, Control(), watch)[0].policy


def _farsighted(rows: Rows, control: Control) -> tuple[Choice, int]:
    leaks = np.full(len(rows.states), _SLIGHT_LEAK * (rows.rates.max() or 1))
    optimiser = Optimiser(rows.changed(leaks=leaks), control)
    optimiser.sweeping = False
    U, slack = np.zeros(rows.n_states), _TIE * rows.sizes.min(initial=1, where=rows.sizes > 0)
    found = optimiser.maximise(rows.rewards, U, 0, policy=rows.greedy(rows.rewards), slack=slack)
    return found.policy, optimiser.rounds


def _reached(rows: Rows, start: Vector) -> np.ndarray:
    if start.all() or not rows.components.any():
        return np.ones(rows.n_states, bool)
    return distances(start > 0, rows.sources, rows.columns) < rows.n_states


def _evaluated(rows: Rows, policy: Choice, earlier: _Evaluation | None) -> _Evaluation:
    chain = rows.take(policy)
    run = LongRun(chain, None if earlier is None else earlier.run.stationary)
    gains, sizes = run.gains(chain.rewards), run.gains(chain.sizes)
    bias = run.bias(chain.rewards - gains)
    steps = rows.differences(bias)
    changes = rows.rewards + rows.total(steps)
    if not (run.gains(abs(changes[policy] - gains)) <= 1e-6 * sizes).all():
        raise FloatingPointError("The bias is too large for the gains to be checked in float64.")
    scales = rows.sizes + rows.total(abs(steps))
    return _Evaluation(policy, chain, run, gains, sizes, bias, changes, scales)


def _policy_iteration(
    rows: Rows, best: _Evaluation, tie: float, control: Control, watch: Watch | None = None
) -> tuple[_Evaluation, int]:
    """The best policy's long run, and the number of evaluations."""
    allowed = np.ones(len(rows.states), bool)
    for rounds in range(1, _MOST_ROUNDS):
        control.tick()
        merit, as_good = _rises(rows, best, tie)
        if not (merit := allowed * merit).any():
            excess = best.changes - best.gains[rows.states]
            merit = np.where(allowed & as_good & (excess > _doubts(rows, best, _TIE)), excess, 0)
        if (watch and watch(best.policy, best.bias, merit.max())) or not merit.any():
            return best, rounds
        changed = rows.having(merit > 0)
        tried = _evaluated(rows, np.where(changed, rows.greedy(merit), best.policy), best)
        if (harms := changed & _falls(best, tried, tie)).any():
            allowed[tried.policy[harms]] = False
        else:
            best = tried
    raise FloatingPointError("The policy did not settle.")


def _first_among_ties(rows: Rows, best: _Evaluation, tie: float) -> _Evaluation:
    """Any policy that attains both of the optimality equations has the best gains."""
    excess = best.changes - best.gains[rows.states]
    tied = _rises(rows, best, tie)[1] & (excess >= -tie * best.scales)
    tied[best.policy] = True
    if np.array_equal(policy := rows.first(tied), best.policy):
        return best
    try:
        tried = _evaluated(rows, policy, best)
    except FloatingPointError:
        return best
    if _falls(best, tried, tie / 100).any():
        return best
    return best._replace(policy=policy, chain=tried.chain, run=tried.run)


def _rises(rows: Rows, run: _Evaluation, tie: float) -> tuple[ByRow, RowFlags]:
    """How much each row clearly leads to a better gain, and whether it leads to none worse."""
    if run.gains.min() == run.gains.max():
        return np.zeros(len(rows.states)), np.ones(len(rows.states), bool)
    rises = run.gains[rows.columns] - run.gains[rows.sources]
    rises[abs(rises) <= tie * np.maximum(run.sizes[rows.columns], run.sizes[rows.sources])] = 0
    rise, slack = rows.total(rows.weights * rises), 1e-9 * rows.total(rows.weights * abs(rises))
    kept = rise[run.policy][rows.states]
    return np.where(rise > np.maximum(kept, 0) + slack, rise, 0), rise >= np.minimum(
        kept, 0
    ) - slack


def _doubts(rows: Rows, run: _Evaluation, tie: float) -> ByRow:
    return tie * (run.scales + run.sizes[rows.states]) + 1e-14 * rows.expect(abs(run.bias))


def _falls(old: _Evaluation, new: _Evaluation, tie: float) -> np.ndarray:
    """A row can lose too little in one step to show, and yet close a cycle that loses more."""
    return new.gains < old.gains - 100 * tie * np.maximum(old.sizes, new.sizes)
