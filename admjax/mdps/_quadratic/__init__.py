"""Linear dynamics with quadratic rewards (book, section 7.8)."""

from .lqr import as_linear_quadratic, evaluate_linear
from .riccati import Riccati
