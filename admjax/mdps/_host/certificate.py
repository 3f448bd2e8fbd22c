"""A bound on the error of any values, which survives ties: guess it, then check it.

Let `gains` be what a backup by each row would add to `U`. The optimum less `U` is the value of the
same rows with `gains` as their rewards. So `errors` bound it from both sides if

    rates * errors[s] >= costs + sum(weights * errors[columns])

for every row, where `costs` are the gains with their rounding, and their magnitudes for the rows of
one policy. The guess is the greatest total of slightly larger costs. It follows the slowest of the
actions that tie, and is each state's own.
"""

from typing import NamedTuple

import numpy as np

from ...models._host import ROUNDOFF, ByRow, Choice, Rows, Vector
from .optimiser import Optimiser

_MOST_GUESSES = 4
# Compiled sweeps flush the smallest numbers to 0.
UNDERFLOW, _SAFE = 1e-290, 1e-270


class Backed(NamedTuple):
    """One backup of some values by every row.

    Attributes:
        ahead: What the row's moves bring.
        gains: What the backup adds to the state's value.
        rounding: The most that float64 moves a gain.
        noise: The same with the rounding of the model's own numbers, but for that of a discount.
    """

    ahead: ByRow
    gains: ByRow
    rounding: ByRow
    noise: ByRow


def back_up(rows: Rows, U: Vector, paid: bool = True) -> Backed:
    """With the rows' rewards, or with none."""
    ahead, own = rows.expect(U), rows.rates * U[rows.states]
    rewards, sizes = (rows.rewards, rows.sizes) if paid else (0, 0)
    noise = rounding = rows.rounding * (sizes + rows.expect_sizes(U, ahead) + abs(own))
    if rows.roundoff > 4 * ROUNDOFF:
        # A row's true chances sum to 1 as well, so an error in one acts only on a difference.
        noise = rounding + rows.roundoff * (sizes + rows.total(abs(rows.differences(U))))
    return Backed(ahead, rewards + ahead - own, rounding, noise)


def _least(sizes: np.ndarray) -> float:
    """The smallest but 0, or 1."""
    return float((sizes + (sizes == 0)).min())


def errors_of(
    optimiser: Optimiser, U: Vector, policy: Choice, backed: Backed, unsettled: Vector, goal: float
) -> Vector:
    """How far each value may be from the optimum, and from the policy's own; or infinity.

    Args:
        unsettled: The change that sweeps of `U` took for none.
        goal: A bound that is not worth the time to tighten.
    """
    rows = optimiser.rows
    doubts = backed.noise + rows.leak_doubts * abs(U)[rows.states]
    if _least(abs(U)) * _least(rows.weights) < _SAFE:
        # Even a term that underflowed can add up, over an episode that is exponentially long.
        doubts += _SAFE * rows.rates
    costs = backed.gains + doubts
    costs[policy] = abs(backed.gains[policy]) + doubts[policy]
    sure_leaks, known = rows.leaks - rows.leak_doubts, np.full_like(U, np.inf)
    if sure_leaks.min() > 0:
        # Where every row leaks, one number serves all the states.
        known[:] = 1.001 * (costs / sure_leaks).max()
    elif optimiser.acyclic and rows.n_states * (rows.leak_doubts / rows.rates).max() < 0.01:
        # So it does where an episode visits each state at most once.
        known[:] = 1.1 * rows.n_states * (costs / rows.rates).max()
    if known[0] <= goal:
        return known

    margin = costs[policy] / rows.rates[policy] / 4 + unsettled
    errors, share = np.zeros_like(U), 1e-4
    for _ in range(_MOST_GUESSES):
        padded = costs + rows.rates * margin[rows.states]
        try:
            found = optimiser.maximise(padded, errors, share, policy=policy, slack=margin / 2)
        except FloatingPointError:
            break
        errors, policy = found.U, policy if found.policy is None else found.policy
        _, gains, _, noise = back_up(rows, errors, paid=False)
        noise = noise + rows.leak_doubts * errors[rows.states]
        excess = costs + gains + noise
        if excess.max() <= UNDERFLOW:
            return np.minimum(errors, known)
        if not found.settled:
            break
        margin += 4 * rows.best(np.where(excess > -4 * noise, noise / rows.rates, 0))
        share /= 1e3
    return known
