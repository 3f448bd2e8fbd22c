"""Finite models on the host, for graph algorithms and sparse linear algebra."""

from .graph import reached_from
from .tables import HostTables

__all__ = ["HostTables", "reached_from"]
