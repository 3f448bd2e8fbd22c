"""What a problem, an agent and a space are."""

from .agent import Available, require_one_run
from .finite import (
    Lattice,
    Outcomes,
    action_mask,
    given_start,
    listed_outcomes,
    settled_outcomes,
    start_distribution,
)
from .network import centre_and_radius, scaled, split_parameters
from .noise import Key, choice_noise, declared_parts, draw, from_key, noise_size
from .players import agent_for, players_of
from .policies import NO_ACTION, FunctionPolicy, Policy, as_agent, check_table_fits
from .problem import (
    horizon_reward,
    require_one_agent,
    require_problem,
    require_spaces,
    reward_shape,
)
from .spaces import Space, blank, per_player
from .state_types import state_type
