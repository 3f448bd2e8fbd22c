"""How often a policy takes each action: the derivative of its value in the rewards."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced
from ..._numerics.xla.tracing import under_jit
from ...core import FiniteProblem
from ...core._interfaces import Policy
from ...models._mdp import outcome_shape
from .._solve.running import run
from .policy_evaluation import table_and_solver


def occupancy(
    mdp: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    throw: bool = True,
) -> Float[Array, "s a"]:
    """The expected discounted number of times that each action is taken, from the start.

    `(occupancy * R).sum()` is the policy's value. It is not normalised, and terminal states count
    0. With `average`, it is the long-run share of steps. It is differentiable. With
    `throw=False`, a failure gives NaN.

    Example:
        >>> import admjax as adm
        >>> chain = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
        >>> adm.mdps.occupancy(chain, [0, 0], horizon=3).tolist()
        [[1.0], [0.75]]
    """
    table, solver = table_and_solver(mdp, policy, horizon, average)
    evaluate = functools.partial(run, mdp, solver, policy=table, average=average, throw=throw)
    if average and not (is_traced(mdp, table) or under_jit()):
        from .._criteria.average.multichain import fits_host, long_run_shares  # It loads SciPy.

        found = evaluate()  # The solve checks the model and the policy.
        if fits_host(mdp) and found.converged:
            return jnp.asarray(long_run_shares(mdp, table), found.U.dtype)

    # The value is linear in the rewards. At a cost per step, counts that diverge are an error.
    costs = jnp.full((mdp.n_states, mdp.n_actions), -1, outcome_shape(mdp).dtype)
    return jax.grad(lambda rewards: evaluate(rewards=rewards).value)(costs)
