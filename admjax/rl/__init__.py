"""Reinforcement learning agents, and how much they lose: the book's chapters 16 and 17."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
