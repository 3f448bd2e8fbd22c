"""Joining a backup, a method and a criterion into one checked, differentiable solve."""

from .fixed_points import dense_backup, fixed_point
from .method import solve_with
from .options import checked, horizon_of
from .running import run
