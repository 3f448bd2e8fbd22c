"""The exact values of a joint policy, in any kind of game."""

from collections.abc import Sequence
from typing import Any, overload

import jax.numpy as jnp

from ..models import POMG, MarkovGame, SimpleGame
from ._common.arguments import horizon_of, profile_of, tables_of
from ._common.evaluation import checked_solution
from ._common.solution import TabularSolution
from ._plans.evaluation import Evaluation, evaluate_controllers


@overload
def policy_evaluation(
    game: SimpleGame | MarkovGame,
    policy: Sequence[Any],
    *,
    horizon: int | None = None,
    throw: bool = True,
) -> TabularSolution: ...
@overload
def policy_evaluation(
    game: POMG, policy: Sequence[Any], *, horizon: int | None = None, throw: bool = True
) -> Evaluation: ...
def policy_evaluation(
    game: SimpleGame | MarkovGame | POMG,
    policy: Sequence[Any],
    *,
    horizon: int | None = None,
    throw: bool = True,
) -> TabularSolution | Evaluation:
    """Each player's exact value (book, sections 24.1, 25.1 and 26.2). `admjax.evaluate` calls it.

    It works under `jit` and `vmap`, and is differentiable in the game and in the probabilities.

    | Game | Each player's policy | Result |
    |---|---|---|
    | `SimpleGame`, played once | An action, or its probabilities | `TabularSolution` |
    | `MarkovGame` | Any that `mdps.policy_evaluation` takes | `TabularSolution` |
    | `POMG`, `DecPOMDP` | A plan, a controller, or a table by the last observation | `Evaluation` |

    Args:
        game: The model.
        policy: One for each player. `None` stands for uniform play.
        horizon: The number of steps. By default the game's own, or else the length of the
            shortest plan, or else unlimited.
        throw: Whether traced input that is not valid raises a `RuntimeError`. If not,
            `.converged` tells.

    Example:
        >>> import admjax as adm
        >>> result = policy_evaluation(adm.problems.intersection(), (0, [0.5, 0.5]))
        >>> result.value.tolist(), float(result.regret)
        ([-3.5, -5.0], 5.0)
        >>> report = adm.pomdps.Controller([0, 1, 2], [[1, 2], [0, 0], [0, 0]])
        >>> round(float(policy_evaluation(adm.problems.lost_hiker(), (report, report)).value), 2)
        38.74
    """
    if isinstance(game, POMG):
        return evaluate_controllers(game, policy, horizon=horizon, throw=throw)
    horizon = horizon_of(game, horizon)
    tables, profile = tables_of(game, horizon), profile_of(game, policy, horizon)
    return checked_solution(tables, profile, jnp.inf, horizon=horizon, throw=throw)
