"""Sharing independent work among cores and devices."""

from .failures import failing_together, first_message
