"""Joining a backup, a method and a criterion into one checked, differentiable solve."""

from .method import solve_with
from .options import checked, horizon_of
from .running import run

__all__ = ["checked", "horizon_of", "run", "solve_with"]
