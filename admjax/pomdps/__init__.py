"""Exact, offline and controller methods for POMDPs: the book's chapters 20, 21 and 23."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
