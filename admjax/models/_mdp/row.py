"""One row of a model, for people to read."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...core._interfaces import Outcomes
from ...core._pytrees import stored_as


@stored_as("models.Outcome")
class Outcome(NamedTuple):
    """A next state's label, its probability, and the mean reward on reaching it."""

    next_state: Hashable
    probability: float
    reward: float


class Row(tuple[Outcome, ...]):
    """The outcomes of one action in one state, which print as a table."""

    def __repr__(self) -> str:
        lines = [("next state", "probability", "reward")]
        lines += [(str(label), f"{p:.6g}", f"{reward:.6g}") for label, p, reward in self]
        width = max(len(line[0]) for line in lines)
        return "\n".join(f"{label:{width}}  {p:11}  {reward}" for label, p, reward in lines)


def merged_row(outcomes: Outcomes, labels: Sequence[Hashable]) -> Row:
    """The possible outcomes in state order, with those that reach one state merged."""
    probs, reached, rewards = (np.asarray(part)[np.asarray(outcomes[0]) != 0] for part in outcomes)
    reached, first, group = np.unique(reached, return_index=True, return_inverse=True)
    totals = np.bincount(group, probs)
    # Averaging the differences returns equal rewards exactly.
    means = rewards[first] + np.bincount(group, probs * (rewards - rewards[first][group])) / totals
    return Row(map(Outcome, (labels[s] for s in reached), totals.tolist(), means.tolist()))
