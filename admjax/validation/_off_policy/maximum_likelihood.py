"""A policy's value on the model of a whole log, with its variance by the delta method."""

import numpy as np

from .evidence import Evidence
from .support import Visits


def maximum_likelihood(evidence: Evidence, visits: Visits) -> tuple[float, float]:
    """The estimate and its variance.

    A step moves the estimate by its surprise, `r + gamma U(s') - Q(s, a)`, times the policy's
    visits to its pair over the log's. No weights multiply, so a long horizon adds little variance.
    """
    steps, model, pairs = evidence.steps, evidence.model, evidence.pairs
    effects, unseen, U = np.zeros(len(pairs)), np.zeros(len(model.counts)), evidence.start
    for step, Q, U, later in model.values():  # noqa: B007
        taken = visits.states[step][evidence.origins] * evidence.policy(step)[0]
        weights = evidence.gamma**step * taken / model.counts
        after = np.where(steps.ends, 0, later[steps.successors])
        effects += weights[pairs] * (steps.rewards + evidence.gamma * after - Q[pairs])
        # A pair's surprises are measured from their own mean, which hides one step's worth.
        unseen += weights * np.sqrt(model.spreads(later, visits.pairs)[1])
    value, count = evidence.start @ U, steps.n_episodes
    starts = np.zeros(count)
    starts[steps.episodes[evidence.firsts]] = U[steps.origins[evidence.firsts]]
    by_episode = np.bincount(steps.episodes, effects, count) + (starts - value) / count
    return float(value), float(by_episode @ by_episode * count / (count - 1) + unseen @ unseen)
