"""Models with several players."""

from .game import FiniteGame
from .pomg_tables import Axes, place, player_axes

__all__ = ["Axes", "FiniteGame", "place", "player_axes"]
