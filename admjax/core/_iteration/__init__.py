"""The one convergence loop, its budget, and how it ended."""

from .budget import Budget, positive
from .loop import Stats, clock, is_checkpoint, iterate
from .progress import close_progress, show_progress
from .squarem import Point, Squarem, default_gain, is_growing
from .status import CONVERGED, FIRST_FAILURE, OUT_OF_ITERATIONS, OUT_OF_TIME, RUNNING, Status
