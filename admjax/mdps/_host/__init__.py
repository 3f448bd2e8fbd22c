"""Solving a concrete model on the host, in float64, by the method that suits its structure."""

from .average import Gains, solve_average
from .choice import by_structure
from .occupancy import occupancy_on_host
from .optimiser import Control
from .solutions import Asked
from .total import Totals, solve_total
