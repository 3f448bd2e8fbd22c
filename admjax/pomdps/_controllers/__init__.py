"""Finite-state controllers: their values, and searches for good ones."""

from .ascent import projected
from .chains import values_by_series, values_of_chain, values_over
from .enumeration import Controllers, all_controllers

__all__ = [
    "Controllers",
    "all_controllers",
    "projected",
    "values_by_series",
    "values_of_chain",
    "values_over",
]
