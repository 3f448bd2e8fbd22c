"""Learning a policy, or a reward, from an expert: the book's chapter 18."""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
