"""Any finite problem as the solvers see it, and what can go wrong with one."""

from .failures import raise_failure
from .model import Model, PolicyTable
from .policies import as_table, checked_policy
from .reading import final_values, read_problem
from .stack import Stack
