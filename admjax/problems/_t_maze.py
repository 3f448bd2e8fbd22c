"""A maze that tests how long an agent can remember."""

import numpy as np

from ..core._errors import as_count
from ..models import DiscretePOMDP
from ..models._mdp import refuse_huge_sparse
from ._build import Number, as_numbers, tabulate, vector

_FORWARD, _BACK, _LEFT, _RIGHT = range(4)
_CORRIDOR, _JUNCTION = 2, 3


def t_maze(
    length: int = 20,
    r_goal: Number = 4.0,
    r_wrong: Number = -0.1,
    r_bump: Number = -0.1,
    gamma: Number = 0.98,
) -> DiscretePOMDP:
    """Read a sign, walk down a corridor, and turn the way that the sign said (after Bakker, 2001).

    The agent starts outside, and its first action, whichever it is, takes it to the sign. The
    junction lies `length` steps further on, and the cells between all look alike. A turn there
    ends the episode, for `r_goal` on the sign's side and `r_wrong` on the other. Walking into a
    wall pays `r_bump`. The optimal value is `r_goal * gamma**(length + 1)`, and a policy with no
    memory must guess the turn.

    Example:
        >>> import admjax as adm
        >>> adm.problems.t_maze().observations
        ('sign-left', 'sign-right', 'corridor', 'junction')
    """
    length = as_count("length", length)
    end = 2 * (length + 2)
    refuse_huge_sparse(end + 1, 4)
    goal, wrong, bump, gamma = as_numbers(
        r_goal=r_goal, r_wrong=r_wrong, r_bump=r_bump, gamma=gamma
    )
    # Cell -1 is outside, and cell 0 has the sign. The last state is the end.
    state, action = np.indices((end + 1, 4))
    side, cell = state % 2, state // 2 - 1
    advances = (cell < 0) | (action == _FORWARD) & (cell < length)
    retreats = (action == _BACK) & (cell > 0)
    turns = (cell == length) & (action >= _LEFT)
    reached = np.where(turns | (state == end), end, state + 2 * advances - 2 * retreats)
    payment = np.select([turns & (action == _LEFT + side), turns, reached == state], [1, 2, 3])
    mdp = tabulate(
        reached[..., None],
        1,
        vector(0 * goal, goal, wrong, bump)[payment],
        gamma,
        start=(cell[:, 0] < 0) / 2,
        terminal=state[:, 0] == end,
        actions=("forward", "back", "left", "right"),
    )
    seen = np.select([cell == 0, cell == length], [side, _JUNCTION], _CORRIDOR)
    observations = "sign-left", "sign-right", "corridor", "junction"
    return DiscretePOMDP(mdp=mdp, O=np.eye(4, dtype=np.float32)[seen.T], observations=observations)
