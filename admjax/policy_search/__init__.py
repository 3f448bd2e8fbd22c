"""Policy search and policy gradients on any problem: the book's chapters 10 to 13."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
