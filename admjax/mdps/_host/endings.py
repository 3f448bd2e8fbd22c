"""Choosing among tied rows so that the policy earns its values. A free cycle ties, but may not."""

import numpy as np

from ...models._host import Choice, RowFlags, Rows, Vector, avoiding, route
from .reduction import Reduction


def nearest_end(rows: Rows, reduction: Reduction, U: Vector, tied: RowFlags) -> Choice:
    """The tied rows most likely to lead to an end, or else to rest."""
    if np.count_nonzero(tied) == rows.n_states:
        return rows.first(tied)
    policy, ends = route(rows, tied, reduction.lost)
    if ends.all():
        return policy
    # As on the device, a free way into a free cycle is as much a rest as the cycle is.
    free = avoiding(rows, reduction.idle | (rows.sizes == 0))
    at_rest = ~ends & rows.having(free) & (U <= 0)
    later, _ = route(rows, tied, ends | at_rest)
    return np.where(ends, policy, np.where(at_rest, rows.first(free), later))


def first_exit(rows: Rows, reduction: Reduction, U: Vector, tied: RowFlags) -> Choice:
    """The first tied rows, but for those that stay in a free end component which has an exit."""
    policy, idle = rows.first(tied & ~reduction.idle), np.flatnonzero(reduction.idle)
    if (exits := policy < len(tied)).all():
        return policy
    inside, ways = rows.take(idle), np.ones(len(idle), bool)
    targets = exits & inside.having(ways)
    found = route(inside, ways, targets)[0] if targets.any() else inside.first(ways)
    policy[~exits] = idle[found[~exits]]
    return policy
