"""Measuring what learners did."""

from .logs import Log, Logs
