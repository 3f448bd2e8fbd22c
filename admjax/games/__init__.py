"""Equilibria and team plans for many agents: the book's chapters 24 to 27."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
