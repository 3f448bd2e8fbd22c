"""Solvers for MDPs, exact and approximate: the book's chapters 7 and 8."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
