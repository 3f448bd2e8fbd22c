"""Policy evaluation (book, section 7.2): a solve of the one-action chain that a policy makes."""

import functools
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ...core import FiniteProblem, TimedPolicy
from ...core._interfaces import Policy, as_agent
from ...models import SemiMarkovMDP, TimeVaryingMDP
from ...models._mdp import outcome_shape
from .._host import occupancy_on_host
from .._model.policies import as_table
from .._semi_markov import semi_markov_occupancy, solve_semi_markov
from .._solution import AverageSolution, Solution
from .._solve.method import Solver
from .._solve.options import Options, checked, horizon_of
from .._solve.running import run
from .backward_induction import unless_horizon
from .modified_policy_iteration import ModifiedPolicyIteration
from .policy_iteration import PolicyIteration
from .value_iteration import ValueIteration


@overload
def policy_evaluation(
    mdp: FiniteProblem, policy: Policy, *, average: Literal[True], **options: Unpack[Options]
) -> AverageSolution: ...
@overload
def policy_evaluation(
    mdp: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution: ...
def policy_evaluation(
    mdp: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The exact values of a policy, `U = (I - gamma T)^-1 R` (book, section 7.2).

    The method follows the model's structure, as that of `solve` does. The values are
    differentiable in the model and in the policy's probabilities.

    Args:
        policy: `actions[s]`, `probabilities[s, a]`, a `TimedPolicy`, an `Agent` with `log_prob`,
            or a function or agent that draws nothing and remembers nothing.
        horizon: The number of steps; by default the problem's own, or else a `TimedPolicy`'s.
        average: Whether to find the long-run reward per step.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> values = adm.mdps.policy_evaluation(adm.problems.delivery_drone(), [0, 0]).U
        >>> [round(float(u), 2) for u in values]
        [-25.22, -60.0]
    """
    if isinstance(mdp, SemiMarkovMDP):
        return solve_semi_markov(mdp, as_agent(policy), horizon=horizon, average=average, **options)
    table, solver = _table_and_solver(mdp, policy, horizon, average)
    probe = solver if np.any(average) else ModifiedPolicyIteration()
    return run(mdp, solver, policy=table, average=average, probe=probe, **checked(options))


def iterative_policy_evaluation(
    mdp: FiniteProblem,
    policy: Policy,
    *,
    residual_tol: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Repeat `U = R + gamma T U` for a policy (book, section 7.2), as `value_iteration`."""
    table = as_table(mdp, policy)
    return run(mdp, ValueIteration(), policy=table, residual_tol=residual_tol, **checked(options))


def occupancy(
    mdp: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    throw: bool = True,
) -> Float[Array, "s a"]:
    """The expected discounted number of times that each action is taken, from the start.

    `(occupancy * R).sum()` is the policy's value, but for any final reward. It is not normalised,
    and terminal states count 0. With `average`, it is the long-run share of steps. For a
    `TimeVaryingMDP` it has the step as a first axis, and for a model from rates it counts time.
    It is differentiable. With `throw=False`, a failure gives NaN.

    Example:
        >>> import admjax as adm
        >>> chain = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
        >>> adm.mdps.occupancy(chain, [0, 0], horizon=3).tolist()
        [[1.0], [0.75]]
    """
    if isinstance(mdp, SemiMarkovMDP):
        asked = {"horizon": horizon, "average": average, "throw": throw}
        return semi_markov_occupancy(mdp, as_agent(policy), **asked)
    table, solver = _table_and_solver(mdp, policy, horizon, average)

    def on_device(mdp: Any, table: Any) -> Float[Array, "s a"]:
        # The value is linear in the rewards. At a cost per step, counts that diverge are an error.
        if isinstance(mdp, TimeVaryingMDP):
            costs = jnp.full((mdp.horizon, mdp.n_states, mdp.n_actions), -1, mdp.gamma.dtype)
        else:
            costs = jnp.full((mdp.n_states, mdp.n_actions), -1, outcome_shape(mdp).dtype)
        evaluate = functools.partial(run, mdp, solver, policy=table, average=average, throw=throw)
        return jax.grad(lambda rewards: evaluate(rewards=rewards).value)(costs)

    found = None if solver.horizon else occupancy_on_host(mdp, table, average, on_device)
    return on_device(mdp, table) if found is None else found


def _table_and_solver(
    mdp: FiniteProblem, policy: Policy, horizon: int | None, average: bool
) -> tuple[Array | TimedPolicy, Solver]:
    """The policy as a table, and what evaluates it exactly."""
    table, horizon = table_and_horizon(mdp, policy, horizon)
    method = ValueIteration() if np.any(average) else PolicyIteration()
    return table, unless_horizon(method, mdp, horizon)


def table_and_horizon(
    mdp: FiniteProblem, policy: Policy, horizon: int | None
) -> tuple[Array | TimedPolicy, int | None]:
    """The policy as a table, and the number of steps to follow it for."""
    table, horizon = as_table(mdp, policy), horizon_of(mdp, horizon)
    if isinstance(table, TimedPolicy):
        if horizon is not None and horizon > table.horizon:
            raise ValueError(f"The TimedPolicy covers {table.horizon} steps, not {horizon}.")
        horizon = horizon or table.horizon
    return table, horizon
