"""Finite-state controllers: their values, and searches for good ones."""

from .chains import GraphChain
from .enumeration import Controllers, all_controllers
from .gradient_ascent import projected
