"""Models with several players."""

from .game import FiniteGame
from .pomg_tables import player_axes

__all__ = ["FiniteGame", "player_axes"]
