"""Running an agent on a problem."""

from .dynamics import Dynamics, StepsLeft, Successors, steps_until
from .episodes import Visit, collect
from .estimate import estimate as mean_and_error
from .failures import NEXT_FAILURE, describe_unforeseen_reward, failure_describer, first_failure
from .interaction import Interaction, Position, substreams
from .outcomes import draws_steps, has_outcomes, lists_outcomes, outcome_count, outcomes_of
from .rollout import run_episodes, step_cap
from .simulate import check_timed_policy
from .stepping import Reward, TimeStep, begin, move
from .wrapper import FiniteWrapper, View, Wrapper
