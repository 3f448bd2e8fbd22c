"""`solve` and `evaluate`: they pick the method that suits the model and the criterion."""

from typing import Literal, Unpack, overload

from .core import FiniteProblem
from .core._policies import Policy
from .mdps import AverageSolution, Options, Solution, policy_evaluation
from .mdps._methods import Modified
from .mdps._run import run
from .mdps._solvers import checked, horizon_of


@overload
def solve(
    problem: FiniteProblem, *, average: Literal[True], **options: Unpack[Options]
) -> AverageSolution: ...
@overload
def solve(
    problem: FiniteProblem,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution: ...
def solve(
    problem: FiniteProblem,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The optimal values and policy, with a certified error bound, by the fastest exact method.

    It uses modified policy iteration for discounted or total reward, backward induction for a
    horizon, and relative value iteration for the average. It works under `jit` and `vmap`, and
    `U`, `Q`, `value` and `gain` are differentiable in the model.

    Args:
        problem: A `DiscreteMDP`, a `SparseMDP` or any `FiniteProblem`.
        horizon: The number of steps; by default the problem's own, or unlimited.
        average: Whether to maximise the long-run reward per step. It is never inferred.
        options: `tol`, `initial`, `max_iterations`, `max_seconds`, `trace`, `progress` and
            `throw`, as described in `admjax.mdps.Options`.

    Raises:
        RuntimeError: If the model is not valid, its values diverge, or `tol` is not reached.

    Example:
        >>> import jax, admjax as adm
        >>> value = lambda p: adm.solve(adm.problems.hex_world(p_intended=p)).value
        >>> round(float(value(0.7)), 3), round(float(jax.grad(value)(0.7)), 3)
        (4.526, 5.186)
    """
    horizon = horizon_of(problem, horizon)
    return run(problem, Modified(), horizon=horizon, average=average, **checked(options))


@overload
def evaluate(
    problem: FiniteProblem, policy: Policy, *, average: Literal[True], **options: Unpack[Options]
) -> AverageSolution: ...
@overload
def evaluate(
    problem: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution: ...
def evaluate(
    problem: FiniteProblem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: Unpack[Options],
) -> Solution:
    """The exact values of a policy, under the criteria and options of `solve`.

    See `admjax.mdps.policy_evaluation` for the policies that it takes.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.evaluate(adm.problems.park(), adm.RandomPolicy()).value), 2)
        -45.43
    """
    return policy_evaluation(problem, policy, horizon=horizon, average=average, **options)
