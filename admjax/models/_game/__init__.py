"""Models with several players."""

from .game import FiniteGame
from .pomg_tables import player_axes
