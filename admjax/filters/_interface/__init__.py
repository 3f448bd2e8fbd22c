"""What every filter is, and how an agent carries one."""

from .agent import Memory, Tracker, on_beliefs, outline
from .filter import Belief, split
from .particles import take_states
