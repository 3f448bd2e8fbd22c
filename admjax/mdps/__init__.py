"""Exact solvers for finite MDPs: the book's chapter 7."""

from ._evaluation import iterative_policy_evaluation, occupancy, policy_evaluation
from ._linear_program import linear_program
from ._lookahead import advantage, greedy_policy, lookahead
from ._solution import AverageSolution, Solution, Trace
from ._solvers import (
    Options,
    backward_induction,
    gauss_seidel_value_iteration,
    modified_policy_iteration,
    policy_iteration,
    relative_value_iteration,
    soft_value_iteration,
    value_iteration,
)

__all__ = [
    "AverageSolution",
    "Options",
    "Solution",
    "Trace",
    "advantage",
    "backward_induction",
    "gauss_seidel_value_iteration",
    "greedy_policy",
    "iterative_policy_evaluation",
    "linear_program",
    "lookahead",
    "modified_policy_iteration",
    "occupancy",
    "policy_evaluation",
    "policy_iteration",
    "relative_value_iteration",
    "soft_value_iteration",
    "value_iteration",
]
