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
    positions,
    reachable,
    require_room,
    too_large,
)
