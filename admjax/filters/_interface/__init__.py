"""What every filter is, and how an agent carries one."""

from .agent import Memory, Tracker, belief_space, on_beliefs
from .filter import Belief, split

__all__ = ["Belief", "Memory", "Tracker", "belief_space", "on_beliefs", "split"]
