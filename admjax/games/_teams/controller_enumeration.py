"""The best deterministic joint controller of a fixed size, by valuing every one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.control import in_blocks
from ..._numerics.ties import first_best
from ..._numerics.xla.programs import jit
from ...models import DecPOMDP
from ...pomdps._controllers import Controllers, all_controllers
from .._plans.host_game import HostGame, concrete
from .controllers import controller_sizes, controller_solution, team_value
from .solution import TeamSolution

# An enumeration is refused past this many joint controllers, times their unknowns squared.
_MOST_WORK = 10**10


def controller_enumeration(
    team: DecPOMDP,
    *,
    nodes: int | Sequence[int],
    identical: bool = False,
    horizon: int | None = None,
) -> TeamSolution:
    """The best of all deterministic joint controllers of one size (book, section 27.6).

    `error_bound` compares it with every policy of any size, by a bound that is often loose.
    `iterations` counts the joint controllers tried, each under one numbering of its nodes. They are
    listed on the host, where the bound is found too.

    Args:
        team: The model.
        nodes: The number of nodes, for all players or for each.
        identical: Whether all players use the same controller.
        horizon: The number of steps; by default the model's own, or unlimited.

    Example:
        >>> import admjax as adm
        >>> hiker = adm.problems.lost_hiker()
        >>> best = adm.games.controller_enumeration(hiker, nodes=3, identical=True)
        >>> round(float(best.value), 2), best.policy[0].actions.tolist()
        (38.74, [0, 1, 2])
    """
    sizes, horizon = controller_sizes(team, nodes, identical, horizon)
    copies = team.n_players // len(sizes)
    unknowns = math.prod(x for x, _, _ in sizes * copies) * team.n_states
    most = min(_MOST_WORK // unknowns**2, 10**7)
    listed = [own for size in sizes if (own := all_controllers(*size, most)) is not None]
    count = math.prod(own.size for own in listed)
    if len(listed) < len(sizes) or count > most:
        amount = f"{count:,}" if len(listed) == len(sizes) else "too many"
        raise ValueError(
            f"There are {amount} joint controllers, past the limit of {most:,} at this size. Use "
            "fewer nodes, or controller_gradient_ascent."
        )
    tables = HostGame(team, DecPOMDP)
    numbers = unknowns**2 + tables.O.size * team.n_states
    values = np.asarray(_enumerate(concrete(team), listed, horizon, numbers))
    best = int(first_best(values, 64 * tables.precision * abs(values.max())))
    return controller_solution(team, _decoded(best, listed), horizon, count)


def _decoded(index: Any, listed: list[Controllers]) -> list[tuple[Any, Any]]:
    """Each player's tables in a joint controller. The last player's change fastest."""
    tables = []
    for own in reversed(listed):
        index, digit = divmod(index, own.size)
        tables.append(own.tables(digit))
    return tables[::-1]


@functools.partial(jit, static_argnums=(2, 3))
def _enumerate(
    team: DecPOMDP, listed: list[Controllers], horizon: int | None, numbers: int
) -> Array:
    indices = jnp.arange(math.prod(own.size for own in listed), dtype=jnp.int32)
    return in_blocks(lambda at: team_value(team, _decoded(at, listed), horizon), numbers, indices)
