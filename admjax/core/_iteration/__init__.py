"""The one convergence loop, its budget, and how it ended."""

from .budget import Budget, positive
from .loop import Stats, clock, is_checkpoint, iterate
from .progress import close_progress, show_progress
from .status import CONVERGED, FIRST_FAILURE, OUT_OF_ITERATIONS, OUT_OF_TIME, RUNNING, Status
