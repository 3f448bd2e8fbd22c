"""Sharing independent work among cores and devices."""

from .cores import usable_cores
from .failures import failing_together, first_message
