"""What all planners share."""

from .dynamics import SearchDynamics
from .planner import Root

__all__ = ["Root", "SearchDynamics"]
