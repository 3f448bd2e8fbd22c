"""The finite POMDP and its belief update."""

from .bayes_rule import corrected, predicted
from .products import backward, forward
