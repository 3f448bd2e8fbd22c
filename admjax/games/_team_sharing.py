"""What a team could earn if its players shared what they know."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, overload

import numpy as np
import scipy.sparse
from jaxtyping import Array, Float

from .._numerics.arrays import array_module, to_device
from ..core._errors import suggestion
from ..core._interfaces import require_problem
from ..models import DecPOMDP, DiscreteMDP, DiscretePOMDP, SparseMDP
from ..models._mdp import Entries, from_entries
from ._host import Tables, horizon_of
from ._lookahead import Lookahead

_SHARING = ("delayed", "observations", "state")
_MOST_WORK = 2e8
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
        matrices = list(map(scipy.sparse.coo_array, Tables(team).T))
        state, reached, probs = np.concatenate([(m.row, m.col, m.data) for m in matrices], 1)
        action = np.repeat(np.arange(shape[1]), [m.nnz for m in matrices])
        entries = Entries(state.astype(int), action, reached.astype(int), probs.astype(R.dtype), R)
        mdp = from_entries(entries, shape, **shared)
    return mdp if observed else DiscretePOMDP(mdp=mdp, O=O, observations=_joint(team.observations))


def shared_information_bound(
    team: DecPOMDP,
    *,
    horizon: int | None = None,
    sharing: Literal["delayed", "observations", "state"] = "observations",
) -> Float[Array, ""]:
    """The optimum over `horizon` steps if the players shared more. It runs on the host.

    Args:
        team: The model.
        horizon: The number of steps; by default the model's own. With none, solve `centralized`.
        sharing: From the tightest bound to the loosest: each player learns the others'
            observations one step late (`"delayed"`) or at once (`"observations"`), or all see the
            `"state"`, even at the first step.

    Example:
        >>> import admjax as adm
        >>> hiker = adm.problems.lost_hiker()
        >>> round(float(adm.games.shared_information_bound(hiker, horizon=2)), 2)
        8.8
    """
    horizon = horizon_of(team, horizon, " For an endless task, solve games.centralized(team).")
    if sharing not in _SHARING:
        raise ValueError(f"There is no sharing {sharing!r}. {suggestion(str(sharing), _SHARING)}")
    tables = Tables(team, DecPOMDP)
    lookahead = Lookahead(tables, horizon, "delayed" if sharing == "delayed" else "observations")
    if sharing == "state":
        return to_device(tables.start @ lookahead.seen[horizon].max(1), tables.dtype)
    bound = lookahead(tables.start[None], horizon, _MOST_WORK).max()
    if lookahead.cut:
        raise ValueError(
            f"Following up to {tables.O[:, 0].size:,} beliefs from each one for {horizon} steps is "
            f"past the limit of {_MOST_WORK:.0e} operations. Shorten the horizon, or share more."
        )
    return to_device(bound, tables.dtype)


def _joint(labels: Sequence[Sequence[Hashable]]) -> list[tuple[Hashable, ...]]:
    return list(itertools.product(*labels))
