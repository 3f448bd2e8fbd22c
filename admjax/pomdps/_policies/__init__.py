"""The policies that the solvers return."""

from .belief_policies import best_value, require_pomdp
from .plans import END, PolicyGraph, is_random
