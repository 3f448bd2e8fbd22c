"""Policy iteration (book, section 7.4).

    U_k = (I - gamma T_pi)^-1 R_pi              evaluate the policy
    pi(s) = argmax_a R(s, a) + gamma T U_k      improve it

No step lowers a value and there are finitely many policies, so it ends at an optimal one.
"""

from collections.abc import Callable
from typing import ClassVar, Literal, Unpack, overload

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._numerics.xla.backend import backend_of
from ...core import FiniteProblem
from ...core._interfaces import Policy
from ...models._operators import Values
from .._criteria.base import Certificate, Criterion, Iterates
from .._model.model import Model
from .._model.policies import as_table
from .._solution import AverageSolution, Solution
from .._solve.method import Method
from .._solve.options import Options, checked, is_average
from .._solve.running import run
from .average_policy_iteration import iterate_for_average
from .policy_sweeps import evaluate_if_wanted, sweep_to_rounding

# The cap on a sparse chain's sweeps, and the work that any full evaluation counts as.
FULL_EVALUATION = 10**5


@overload
def policy_iteration(
    mdp: FiniteProblem,
    *,
    initial_policy: Policy | None = None,
    average: Literal[True],
    **options: Unpack[Options],
) -> AverageSolution: ...
@overload
def policy_iteration(
    mdp: FiniteProblem,
    *,
    initial_policy: Policy | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution: ...
def policy_iteration(
    mdp: FiniteProblem,
    *,
    initial_policy: Policy | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """Evaluate a policy in full, act greedily on its values, and repeat (book, section 7.4).

    `.iterations` counts evaluations. They are linear solves for a dense model, and sweeps for a
    sparse one.

    Args:
        initial_policy: The deterministic policy to start from; by default the greedy one. At
            `gamma=1` it is first changed wherever it would never end.
        average: Whether to maximise the long-run reward per step, which may differ by state
            (Puterman, section 9.2). The rounds then run on the host, by a callback under `jit`.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> solution = adm.mdps.policy_iteration(drone, initial_policy=[0, 0], trace=True)
        >>> solution.trace.policy.tolist()
        [[0, 0], [1, 1], [0, 1]]
    """
    actions = None if initial_policy is None else as_table(mdp, initial_policy)
    if actions is not None and getattr(actions, "ndim", None) != 1:
        raise ValueError("initial_policy must give one action for each state.")
    if is_average(average):
        return iterate_for_average(mdp, initial_policy=actions, **checked(options))
    return run(mdp, PolicyIteration(), initial_policy=actions, **checked(options))


class PolicyIteration(Method):
    """Evaluates in full the policy that is greedy for the last backup."""

    iterates: ClassVar[Iterates] = Iterates(by_policies=True, exact=True)

    def step(
        self, criterion: Criterion, last: Certificate, carry: None
    ) -> tuple[Values, Array, None]:
        greedy, U = criterion.improve(last), last.sweep.after
        U, work = evaluate_if_wanted(_evaluate, criterion.model, greedy, U, must_end=True)
        return U, work, carry


def _evaluate(follow: Callable[[], Model], U: Values) -> tuple[Values, int]:
    """The values of the chain that `follow` makes, and the work that they count as."""
    chain = follow()
    if chain.operator.can_factorise:
        return linear_solve(chain, U), FULL_EVALUATION
    return sweep_to_rounding(chain, U, FULL_EVALUATION), FULL_EVALUATION


def linear_solve(chain: Model, U: Values) -> Values:
    """A chain's values. Solving for the correction refines whatever accuracy `U` already has."""
    solve, discounted = chain.operator.factorise(chain.discounts), chain.gamma < 1

    def refine(_: Array, U: Values) -> Values:
        return jnp.where(chain.terminal, 0, U + solve(chain.sweep(U) - U, False))

    # With no discount, a free cycle would keep for good the rounding of a far larger `U`.
    turns = 2 if backend_of().fixed_loops else jnp.where(discounted, 1, 2)
    return lax.fori_loop(0, turns, refine, jnp.where(discounted, U, 0))
