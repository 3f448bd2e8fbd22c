"""Finite MDPs, and the ways to build and convert them."""

from .convert import require_finite, tabulated
from .entries import (
    MOST_PAIRS,
    Entries,
    from_entries,
    has_checked_rows,
    is_stored,
    outcome_shape,
    outcome_tables,
    refuse_huge_sparse,
    state_flags,
    to_entries,
    with_endings,
)
from .grid import move
from .overflow import Overflow
from .shared_rows import with_shared_rows
from .tabular import MOST_DENSE_ENTRIES, TabularMDP, refuse_huge_dense
