"""Monte Carlo tree search."""

from .simulations import Simulations

__all__ = ["Simulations"]
