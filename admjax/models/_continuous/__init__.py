"""Models with real states and Gaussian noise."""

from .linear_quadratic import Matrix, is_valid, unbounded
from .state_space import StateSpace
