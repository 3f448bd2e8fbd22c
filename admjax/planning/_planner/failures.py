"""The ways in which a search fails, and their messages."""

import enum
from collections.abc import Hashable, Sequence

from ...core._errors import name_of
from ...core._iteration import FIRST_FAILURE, OUT_OF_ITERATIONS, Status


class Failure(enum.IntEnum):
    """Why a search has no answer."""

    NOT_FINITE = FIRST_FAILURE
    BAD_STATE = enum.auto()
    BAD_BELIEF = enum.auto()
    BAD_GAMMA = enum.auto()
    NO_STEPS = enum.auto()
    NO_ACTION = enum.auto()
    BAD_BOUND = enum.auto()
    MAX_NODES = enum.auto()
    MAX_STATES = enum.auto()
    REAL_READINGS = enum.auto()
    DEAD_END = enum.auto()
    ENDLESS = enum.auto()


_EXPLANATIONS = {
    Failure.NOT_FINITE: (
        "it met a reward, leaf value, bound or derivative that is not finite, probabilities or "
        "next states that are not valid, a state with no available action that is not terminal, "
        "or an action of rollout_policy that is not available"
    ),
    Failure.BAD_STATE: "the model has no such state",
    Failure.BAD_BELIEF: "the belief or the model is not valid",
    Failure.BAD_GAMMA: "gamma must be in [0, 1]",
    Failure.NO_STEPS: "steps_left must be at least 1",
    Failure.NO_ACTION: "no action is available there, and it is not terminal",
    Failure.BAD_BOUND: "an action was worth more than upper_bound allows; check any leaf_value too",
    Failure.MAX_NODES: "it visited max_nodes states; lower depth, tighten the bounds or allow more",
    Failure.MAX_STATES: "it met more than max_states states; tighten upper_bound or allow more",
    OUT_OF_ITERATIONS: "it did not converge in max_simulations; allow more, or set throw=False",
    Failure.REAL_READINGS: (
        "its observations are real numbers that do not recur, so the search cannot learn from "
        "them. Use POMCPOW or ParticleFilterTree, or round the readings in observe"
    ),
    Failure.DEAD_END: (
        "every action is worth minus infinity, as it may meet a reward, leaf value or bound of "
        "that size, or a state with no available action that is not terminal"
    ),
    Failure.ENDLESS: (
        "at gamma=1 its best policy circles for ever, and never collects what upper_bound "
        "promises. Give the model a discount, a horizon or a cost for each step"
    ),
}


def describe(planner: str, labels: Sequence[Hashable], status: Status) -> str:
    """The message of a failure. `labels` are those of the model's states, if it numbers them."""
    state = status.details["state"]
    place = name_of("state", labels, state) if len(labels) else f"state {state}"
    return f"{planner} cannot plan from {place}: {_EXPLANATIONS[int(status.code)]}."
