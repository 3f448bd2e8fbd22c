"""What every filter is, and how an agent carries one."""

from .agent import Memory, Tracker, on_beliefs, outline
from .filter import Belief, split

__all__ = ["Belief", "Memory", "Tracker", "on_beliefs", "outline", "split"]
