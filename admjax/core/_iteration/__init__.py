"""The one convergence loop, its budget, and how it ended."""

from .progress import close_progress, show_progress

__all__ = ["close_progress", "show_progress"]
