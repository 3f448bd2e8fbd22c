"""Models with several players."""

from .game import FiniteGame
from .pomg import player_axes
