"""What all planners share."""

from .dynamics import Dynamics, StepsLeft
from .planner import Root, in_turn

__all__ = ["Dynamics", "Root", "StepsLeft", "in_turn"]
