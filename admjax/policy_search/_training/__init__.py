"""The training loop, and the parts that its methods share."""

from .batches import Bonus, Passes
from .critic import joined, joined_space
from .experience import Episodes, Experience, Scalar, Score, log_probs
from .sampler import Sampler
from .training import Method, Outcome, State, episode_cap, train, trainable
from .updates import Optimizer, adam, ascend_in_turn, chosen_optimizer, first_state, traceable
