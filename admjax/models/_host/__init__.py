"""Finite models on the host, for graph algorithms and sparse linear algebra."""

from .end_components import end_component_labels, in_end_components
from .graph import reached_from
from .tables import HostTables
