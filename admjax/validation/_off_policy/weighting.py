"""Per-decision importance sampling, alone or as a correction to a fitted model's values."""

import numpy as np
from jaxtyping import Float

from .evidence import Evidence, Model
from .support import Visits

# Each share of the episodes is corrected against a model of the others, and never of itself.
_FOLDS = 5


def importance_sampling(evidence: Evidence, visits: Visits) -> tuple[float, float]:
    """The estimate and its variance."""
    weights = _Weights(evidence)
    returns = np.zeros(evidence.steps.n_episodes)
    for step in reversed(range(evidence.steps.horizon)):
        rows, ratios = weights.at(step, slice(None))
        episodes = evidence.steps.episodes[rows]
        paid = evidence.steps.rewards[rows] + evidence.gamma * returns[episodes]
        returns[episodes] = _product(ratios, paid)
    return _summary(returns, weights.variance(visits, corrected=False))


def doubly_robust(evidence: Evidence, visits: Visits) -> tuple[float, float]:
    """The estimate and its variance."""
    weights, steps = _Weights(evidence), evidence.steps
    # `X_t - U_t(s)`, which is 0 once the log of an episode has stopped.
    corrections, returns = np.zeros((2, steps.n_episodes))
    for fold in range(min(_FOLDS, steps.n_episodes)):
        own = steps.episodes % _FOLDS == fold
        for step, Q, U, later in Model(evidence, ~own).values():
            rows, ratios = weights.at(step, own)
            episodes = steps.episodes[rows]
            after = np.where(steps.ends[rows], 0, later[steps.successors[rows]])
            paid = steps.rewards[rows] + evidence.gamma * (after + corrections[episodes])
            corrections[episodes] = _product(ratios, paid - Q[evidence.pairs[rows]])
            if step == 0:
                returns[episodes] = U[steps.origins[rows]] + corrections[episodes]
    return _summary(returns, weights.variance(visits, corrected=True))


class _Weights:
    """The chance that the log takes each action, and that it goes on at each step."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, steps, counts = evidence, evidence.steps, evidence.model.counts
        shares = counts / evidence.by_state(counts)[evidence.origins]
        given = steps.propensities
        self._inverses = 1 / (shares[evidence.pairs] if given is None else given)
        # E[1 / propensity**2; a | s], also where the propensity changes from row to row.
        sums = (np.bincount(evidence.pairs, self._inverses**power) for power in (2, 1))
        self._mean_inverses = np.divide(*sums)
        logged = np.bincount(steps.times, minlength=steps.horizon + 1)
        due = np.bincount(steps.times[~steps.ends] + 1, minlength=len(logged))[: len(logged)]
        # The episodes that go on stand in for those whose log broke off.
        self._stand_for = np.where((due > 0) & (logged > 0), due / np.maximum(logged, 1), 1)
        self._by_step = np.split(np.argsort(steps.times, kind="stable"), logged.cumsum())

    def at(self, step: int, among: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The rows of this step, and how much likelier the policy is to take each."""
        rows = self._by_step[step]
        rows = rows if isinstance(among, slice) else rows[among[rows]]
        chances = self._evidence.policy(step)[0][self._evidence.pairs[rows]]
        return rows, chances * self._inverses[rows] * self._stand_for[step]

    def variance(self, visits: Visits, corrected: bool) -> float:
        """That of one episode's estimate, if the fitted model were the truth.

        Most of it may lie in episodes of huge weight, which are too rare for a sample to show.
        """
        evidence, model = self._evidence, self._evidence.model
        variance = U = np.zeros(evidence.n_states)
        for step, Q, U, later in model.values():  # noqa: B007
            chances, (spreads, _) = evidence.policy(step)[0], model.spreads(later, visits.pairs)
            squares = chances**2 * self._mean_inverses * self._stand_for[step]
            of_outcome = spreads + evidence.gamma**2 * (model.P @ variance)
            # The draw of the action adds what the correction misses: all of `Q`, or its error.
            if corrected:
                of_action = evidence.by_state(squares * spreads / model.counts)
            else:
                of_action = evidence.by_state(squares * Q**2) - evidence.by_state(chances * Q) ** 2
            variance = evidence.by_state(_product(squares, of_outcome)) + np.maximum(of_action, 0)
        mean = evidence.start @ U
        of_start = evidence.start @ (U - mean) ** 2 + (1 - evidence.start.sum()) * mean**2
        return _product(evidence.start, variance).sum() + max(of_start, 0)


def _product(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A weight of 0 also cancels a value that has overflowed."""
    return np.where(weights > 0, weights * values, 0)


def _summary(returns: Float[np.ndarray, " episode"], expected: float) -> tuple[float, float]:
    """The sample's own variance holds where the model is wrong, so the larger one counts."""
    return returns.mean(), np.maximum(returns.var(ddof=1), expected) / len(returns)
