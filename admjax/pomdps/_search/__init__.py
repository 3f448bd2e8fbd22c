"""The anytime solver's two searches. They run on the host, in float64, on NumPy and SciPy.

Their arrays change size every round, and a compilation for each size would outlast the round.
"""

from .anytime import DEFAULT_SECONDS, solve_anytime
