"""The training loop, and the parts that its methods share."""

from .critic import joined, joined_space
from .experience import Experience, Scalar, Score, whole_episodes
from .passes import Passes
from .surrogate import Batch, Sampler, log_probs
from .training import Method, Outcome, State, episode_cap, train, trainable
from .updates import (
    Optimizer,
    adam_in_units,
    ascend_in_turn,
    chosen_optimizer,
    fading_adam,
    first_state,
)
