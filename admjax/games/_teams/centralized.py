"""The problem of one planner who acts for a whole team."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, overload

import numpy as np

from ..._numerics.arrays import array_module
from ...core._interfaces import require_problem
from ...models import DecPOMDP, DiscreteMDP, DiscretePOMDP, SparseMDP
from ...models._mdp import Entries, from_entries
from .._plans.host_game import HostGame

_MOST_DENSE_ENTRIES = 2**22


@overload
def centralized(team: DecPOMDP, *, observed: Literal[False] = False) -> DiscretePOMDP: ...
@overload
def centralized(team: DecPOMDP, *, observed: Literal[True]) -> DiscreteMDP | SparseMDP: ...
def centralized(team: DecPOMDP, *, observed: bool = False) -> Any:
    """The POMDP of one planner who sees every observation and takes every action.

    Its optimum bounds the team's. Joint actions and observations are labelled by tuples, and the
    last player's change fastest. A large factored model becomes a sparse one, on the host.

    Args:
        team: The model.
        observed: Whether the planner sees the state too, which gives an MDP.

    Example:
        >>> import admjax as adm
        >>> adm.games.centralized(adm.problems.lost_hiker())
        DiscretePOMDP(2 states, 9 actions, 4 observations, gamma=0.9)
    """
    require_problem(team, DecPOMDP)
    shape = team.n_states, math.prod(team.n_actions)
    xp = array_module(team)
    R, O = xp.asarray(team._rewards).reshape(shape), xp.asarray(team.O).reshape(*shape[::-1], -1)
    shared: dict[str, Any] = {"gamma": team.gamma, "start": team.start, "horizon": team.horizon}
    shared |= {"states": team.states, "actions": _joint(team.actions)}
    if team._variables is None or shape[0] * math.prod(shape) <= _MOST_DENSE_ENTRIES:
        mdp = DiscreteMDP(xp.asarray(team.T).reshape(*shape, -1), R, **shared)
    elif xp is not np:
        raise ValueError("A large factored team is centralized outside jit, vmap and grad.")
    else:
        T = HostGame(team).transitions.tocoo()
        action, state = np.divmod(T.row.astype(int), team.n_states)
        entries = Entries(state, action, T.col.astype(int), T.data.astype(R.dtype), R)
        mdp = from_entries(entries, shape, **shared)
    return mdp if observed else DiscretePOMDP(mdp=mdp, O=O, observations=_joint(team.observations))


def _joint(labels: Sequence[Sequence[Hashable]]) -> list[tuple[Hashable, ...]]:
    return list(itertools.product(*labels))
