"""The finite MDP types, the ways to build them, and their checks."""

from ._check import check
from ._convert import to_dense, to_sparse
from ._dense import DiscreteMDP
from ._grid import from_grid
from ._labels import Grid
from ._matrices import from_mdptoolbox, from_quantecon, from_scipy
from ._report import Finding, Report
from ._rules import from_rules
from ._sparse import SparseMDP

__all__ = [
    "DiscreteMDP",
    "Finding",
    "Grid",
    "Report",
    "SparseMDP",
    "check",
    "from_grid",
    "from_mdptoolbox",
    "from_quantecon",
    "from_rules",
    "from_scipy",
    "to_dense",
    "to_sparse",
]
