"""Running an agent on a problem."""

from .interaction import _SPLIT, Draws, Episode, Interaction
from .mishaps import (
    Mishap,
    describe_unforeseen_reward,
    first_mishap,
    mishap_describer,
    worst_mishap,
)
from .outcomes import (
    Successors,
    draws_steps,
    has_outcomes,
    lists_outcomes,
    outcome_count,
    outcomes_of,
    successors,
)
from .rollout import _rollout, step_cap
from .simulate import check_timed_policy
from .stepping import Moment, Payment, begin, move

__all__ = [
    "_SPLIT",
    "Draws",
    "Episode",
    "Interaction",
    "Mishap",
    "Moment",
    "Payment",
    "Successors",
    "_rollout",
    "begin",
    "check_timed_policy",
    "describe_unforeseen_reward",
    "draws_steps",
    "first_mishap",
    "has_outcomes",
    "lists_outcomes",
    "mishap_describer",
    "move",
    "outcome_count",
    "outcomes_of",
    "step_cap",
    "successors",
    "worst_mishap",
]
