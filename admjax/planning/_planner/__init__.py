"""What all planners share."""

from .dynamics import Dynamics, StepsLeft
from .planner import Root

__all__ = ["Dynamics", "Root", "StepsLeft"]
