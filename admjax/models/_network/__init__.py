"""Bayesian networks, decision networks and Gaussians."""

from .bayes_net import checked_table, with_tables
from .gaussian import as_points, checked_root, require_precision, whitened
from .structure import (
    MOST_ENTRIES,
    Graph,
    LabelsByVariable,
    Parents,
    Structure,
    Variables,
    as_variables,
    given_labels,
    listed,
    offer,
    positions,
    reachable,
    require_room,
    too_large,
)
from .values import GAP, as_indices, as_written, index_by_text, is_series, labels_in, refuse_misread

__all__ = [
    "GAP",
    "MOST_ENTRIES",
    "Graph",
    "LabelsByVariable",
    "Parents",
    "Structure",
    "Variables",
    "as_indices",
    "as_points",
    "as_variables",
    "as_written",
    "checked_root",
    "checked_table",
    "given_labels",
    "index_by_text",
    "is_series",
    "labels_in",
    "listed",
    "offer",
    "positions",
    "reachable",
    "refuse_misread",
    "require_precision",
    "require_room",
    "too_large",
    "whitened",
    "with_tables",
]
