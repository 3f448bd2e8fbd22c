"""Online planners, which search a model from the current state: the book's chapters 9 and 22."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
