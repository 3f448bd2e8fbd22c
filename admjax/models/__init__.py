"""The finite MDP types, the ways to build them, and their checks."""

from ._convert import to_dense, to_sparse
from ._dense import DiscreteMDP
from ._labels import Grid
from ._sparse import SparseMDP

__all__ = ["DiscreteMDP", "Grid", "SparseMDP", "to_dense", "to_sparse"]
