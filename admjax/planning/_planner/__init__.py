"""What all planners share."""

from .dynamics import SearchDynamics
from .planner import Root
