"""The exact solvers of the book's chapter 7, and their relatives.

Each takes a `DiscreteMDP`, a `SparseMDP` or any `FiniteProblem`, works under `jit` and `vmap`,
and is differentiable in the model. Ties go to the lowest action; at `gamma=1`, first to actions
that lead to termination. The derivative at a tie is that of the chosen action.
"""

from .._semi_markov import solve_semi_markov
from .backward_induction import unless_horizon
from .modified_policy_iteration import solve_finite
from .value_iteration import ValueIteration
