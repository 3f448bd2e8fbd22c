"""`solve` and `evaluate`: they pick the method that suits the model and the criterion."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from . import games, mdps, models, pomdps
from ._numerics.arrays import is_traced, stop_gradients
from .core import FiniteProblem, Problem
from .core._errors import check_keywords
from .core._interfaces import Policy, require_problem

if TYPE_CHECKING:
    from . import networks
    from .mdps import AverageSolution, Options, QuadraticSolution, Solution
    from .models import (
        POMG,
        DecisionNetwork,
        DecPOMDP,
        DiscretePOMDP,
        MarkovGame,
        SemiMarkovMDP,
        SimpleGame,
        TimeVaryingMDP,
    )
    from .models._game import FiniteGame

    _Finite = FiniteProblem | TimeVaryingMDP | SemiMarkovMDP


def _solve_finite(problem: FiniteProblem, **options: Any) -> "Solution":
    from .mdps._methods import solve_finite

    return solve_finite(problem, **options)


def _solve_semi_markov(problem: "SemiMarkovMDP", **options: Any) -> "Solution":
    from .mdps._methods import solve_semi_markov

    return solve_semi_markov(problem, None, **options)


def _solve_pomdp(problem: "DiscretePOMDP", **options: Any) -> "pomdps.Solution":
    if "max_beliefs" in options or is_traced(stop_gradients((problem, options))):
        check_keywords(options, inspect.signature(pomdps.compiled_search).parameters)
        return pomdps.compiled_search(problem, **options)
    from .pomdps._search import solve_anytime  # It loads SciPy's sparse solvers.

    return solve_anytime(problem, **options)


# The first row that fits a model is taken. Each is loaded only when it is reached.
_SOLVERS = {
    "FiniteProblem": _solve_finite,
    "models.TimeVaryingMDP": _solve_finite,
    "models.SemiMarkovMDP": _solve_semi_markov,
    "DiscretePOMDP": _solve_pomdp,
    "models.LinearGaussianPOMDP": "pomdps.lqg",
    "SimpleGame": "games.nash_equilibrium",
    "MarkovGame": "games.nash_equilibrium",
    "DecPOMDP": "games.multiagent_a_star",
    "POMG": "games.plan_equilibrium",
    "DecisionNetwork": "networks.best_decision",
}
_EVALUATORS = {
    "FiniteProblem": "mdps.policy_evaluation",
    "models.TimeVaryingMDP": "mdps.policy_evaluation",
    "models.SemiMarkovMDP": "mdps.policy_evaluation",
    "DiscretePOMDP": "pomdps.policy_evaluation",
    "SimpleGame": "games.policy_evaluation",
    "MarkovGame": "games.policy_evaluation",
    "POMG": "games.policy_evaluation",
}


@overload
def solve(
    problem: "_Finite", *, average: Literal[True], **options: "Unpack[Options]"
) -> "AverageSolution": ...
@overload
def solve(
    problem: "_Finite",
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: "Unpack[Options]",
) -> "Solution": ...
@overload
def solve(problem: "DiscretePOMDP", **options: Any) -> "pomdps.Solution": ...
@overload
def solve(problem: "DecPOMDP", **options: Any) -> "games.TeamSolution": ...  # pyright: ignore[reportOverlappingOverload]
@overload
def solve(problem: "SimpleGame | MarkovGame", **options: Any) -> "games.TabularSolution": ...
@overload
def solve(problem: "FiniteGame", **options: Any) -> "games.Solution": ...
@overload
def solve(
    problem: Problem, *, horizon: int | None = None, average: bool = False, throw: bool = True
) -> "QuadraticSolution": ...
@overload
def solve(problem: "DecisionNetwork", **options: Any) -> "networks.Decision": ...
def solve(problem: Any, **options: Any) -> Any:
    """The optimal values and policy, with a certified error bound, by the fastest exact method.

    | Model | Method |
    |---|---|
    | `FiniteProblem` | The one that suits its structure; backward induction for a horizon |
    | `TimeVaryingMDP` | Backward induction |
    | `SemiMarkovMDP`, `models.from_rates` | Policy iteration in float64 on the host |
    | `LinearQuadratic`, `LinearGaussianPOMDP` | `mdps.lqr`, `pomdps.lqg` |
    | `DiscretePOMDP` | `pomdps.anytime_search`; under `jit` or `vmap`, `pomdps.compiled_search` |
    | `SimpleGame`, `MarkovGame` | `games.nash_equilibrium` |
    | `POMG`, `DecPOMDP` | `games.plan_equilibrium`, `games.multiagent_a_star` |
    | `DecisionNetwork` | `networks.best_decision` |

    A `POMG` and a `DecPOMDP` are searched on the host. The others work under `jit` and `vmap`, and
    their values are differentiable in the model. A POMDP's optimum is in
    `[value, value + error_bound]`.

    Args:
        problem: The model.
        horizon: The number of steps; by default the problem's own, or unlimited.
        average: Whether to maximise the long-run reward per step or, if steps have durations, per
            unit of time. It is never inferred.
        options: Those of the method, such as `mdps.Options`.

    Raises:
        RuntimeError: If the model is not valid, its values diverge, or `tol` is not reached.

    Example:
        >>> import jax, admjax as adm
        >>> value = lambda p: adm.solve(adm.problems.hex_world(p_intended=p)).value
        >>> round(float(value(0.7)), 3), round(float(jax.grad(value)(0.7)), 3)
        (4.526, 5.186)
    """
    _refuse_model_arguments(options)
    if solver := _method_for(problem, _SOLVERS):
        return solver(problem, **options)
    return mdps.lqr(_as_quadratic(problem, "planning or policy_search"), **options)


@overload
def evaluate(
    problem: "_Finite", policy: Policy, *, average: Literal[True], **options: "Unpack[Options]"
) -> "AverageSolution": ...
@overload
def evaluate(
    problem: "_Finite",
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    **options: "Unpack[Options]",
) -> "Solution": ...
@overload
def evaluate(problem: "DiscretePOMDP", policy: Any, **options: Any) -> "pomdps.Evaluation": ...
@overload
def evaluate(
    problem: "SimpleGame | MarkovGame", policy: Any, **options: Any
) -> "games.TabularSolution": ...
@overload
def evaluate(problem: "POMG", policy: Any, **options: Any) -> "games.Evaluation": ...
@overload
def evaluate(
    problem: Problem,
    policy: Policy,
    *,
    horizon: int | None = None,
    average: bool = False,
    throw: bool = True,
) -> "QuadraticSolution": ...
def evaluate(problem: Problem, policy: Any, **options: Any) -> Any:
    """The exact values of a policy, under the criteria and options of `solve`.

    A finite problem takes the policies of `admjax.mdps.policy_evaluation`. A linear-quadratic one
    takes a gain matrix, a `LinearPolicy` or a `LinearGaussian`. A POMDP takes a plan or a
    controller, and a game takes a policy for each player.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.evaluate(adm.problems.park(), adm.RandomPolicy()).value), 2)
        -45.43
    """
    _refuse_model_arguments(options)
    if evaluator := _method_for(problem, _EVALUATORS):
        return evaluator(problem, policy, **options)
    from .mdps._quadratic import evaluate_linear

    return evaluate_linear(_as_quadratic(problem, "rollout"), policy, **options)


def _method_for(problem: Any, table: dict[str, Any]) -> Callable[..., Any] | None:
    def load(name: Any) -> Any:
        return name if callable(name) else pkgutil.resolve_name(f"{__package__}:{name}")

    return next(
        (load(name) for kind, name in table.items() if isinstance(problem, load(kind))), None
    )


def _refuse_model_arguments(options: dict[str, Any]) -> None:
    for name in options.keys() & {
        "gamma",
        "start",
        "terminal",
        "mask",
        "final_reward",
        "discount_rate",
    }:
        raise TypeError(f"{name} belongs to the model. Pass admjax.replace(model, {name}=...).")


def _as_quadratic(problem: Any, instead: str) -> "models.LinearQuadratic":
    """The last kind of model that has exact values."""
    from .mdps._quadratic import as_linear_quadratic

    if isinstance(problem, models.BayesNet | models.Gaussian):
        raise TypeError(f"A {type(problem).__name__} has no decision to make. Use networks.infer.")
    require_problem(problem)
    if (model := as_linear_quadratic(problem)) is None:
        raise TypeError(
            f"{type(problem).__name__} has no exact values: it neither lists its states nor is "
            f"linear-quadratic and fully observed. Use {instead}."
        )
    return model
