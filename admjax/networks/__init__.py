"""Bayesian and decision networks: the book's chapters 2 to 6."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
