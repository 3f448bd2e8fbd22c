"""Names for states and actions, and maps."""

from .labels import Labels, position, refuse_two_readings
from .text_maps import FLOOR, TERMINAL, WALL, sketch

__all__ = ["FLOOR", "TERMINAL", "WALL", "Labels", "position", "refuse_two_readings", "sketch"]
