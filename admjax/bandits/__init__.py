"""Strategies for bandits, and their exact values: the book's chapter 15."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
