"""The catalogue: one constructor for each problem.

Probabilities, rewards and `gamma` may be traced, so `jit`, `vmap` and `grad` reach through every
constructor. Sizes and maps decide shapes, and are static.
"""

from .._numerics.exports import attach as _attach

__getattr__, __dir__, __all__ = _attach(__name__, __file__)
