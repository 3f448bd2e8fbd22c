"""Measuring what learners did."""

from .logs import Log, Logs

__all__ = ["Log", "Logs"]
