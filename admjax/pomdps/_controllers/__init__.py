"""Finite-state controllers: their values, and searches for good ones."""

from .ascent import projected
from .chains import GraphChain
from .enumeration import Controllers, all_controllers

__all__ = ["Controllers", "GraphChain", "all_controllers", "projected"]
