"""Where a policy goes by the log's model, and whether the log covers what it does there."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...core._errors import refuse_large
from ...models._records import quoted
from .evidence import ByPair, Evidence
from .target import TWO_READINGS

# Any large log has a fringe of states that it barely saw. A policy may stray there this often.
_MOST_STRAYING = 0.01
# An action that so many visits to a state never show is one that the logger does not take.
_MANY_VISITS = 20
_MOST_NAMED = 10


class Visits(NamedTuple):
    """What the policy does on the fitted model.

    Attributes:
        states: The chance of each state at each step.
        pairs: The discounted number of visits to each pair.
        unsupported_steps: The discounted number of steps that follow an untried action, with it.
        unfinished: The chance that an episode goes on past the horizon.
    """

    states: Float[np.ndarray, "t s"]
    pairs: ByPair
    unsupported_steps: float
    unfinished: float


def visits_of(evidence: Evidence) -> Visits:
    """The policy's visits, unless too many are to actions that the log never shows."""
    horizon, count = evidence.steps.horizon, evidence.n_states
    refuse_large(f"{horizon} steps of {count} states", 8 * horizon * count, "Shorten the horizon.")
    states, pairs = np.zeros((horizon, count)), np.zeros(len(evidence.origins))
    here, strayed, unsupported, moves = evidence.start, np.zeros(count), 0.0, evidence.model.P.T
    for step in range(horizon):
        chances, elsewhere = evidence.policy(step)
        states[step], taken = here, here[evidence.origins] * chances
        strayed += here * elsewhere
        pairs += evidence.gamma**step * taken
        unsupported += evidence.gamma**step * strayed.sum()
        here = moves @ taken
    known_well = evidence.by_state(evidence.model.counts) >= _MANY_VISITS
    if strayed.sum() > _MOST_STRAYING or strayed[known_well].any():
        doubt = f" {TWO_READINGS}" * bool(evidence.target.in_doubt)
        raise ValueError(_unsupported(evidence, states, strayed) + doubt)
    return Visits(states, pairs, unsupported, here.sum())


def _unsupported(evidence: Evidence, states: np.ndarray, strayed: np.ndarray) -> str:
    """The states at fault, the likeliest first."""
    faulty, parts = np.argsort(-strayed, kind="stable")[: np.count_nonzero(strayed)], []
    for state in faulty[:_MOST_NAMED]:
        steps = np.flatnonzero(states[:, state]).tolist()
        untried = evidence.untried(next(t for t in steps if evidence.policy(t)[1][state]))[state]
        action = evidence.target.actions[int(untried.argmax())]
        takes = f"action {quoted(action)}" if untried.any() else "it gives no action"
        parts.append(f"state {quoted(evidence.steps.states[state])} ({takes})")
    more = f" and {len(faulty) - len(parts):,} more" * (len(faulty) > len(parts))
    return (
        f"The log cannot support the policy. With chance {strayed.sum():.2g} it comes to a state "
        f"in which the log never shows what it does: {', '.join(parts)}{more}. Change the policy "
        "there, or log those actions."
    )
