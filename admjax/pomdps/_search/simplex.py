"""The best mixture for a belief over a few states: the linear program of `teeth`, solved.

Greedy teeth miss it by a share of the distance between the stored beliefs. The program's own error
falls with the square of that distance, so it closes gaps on which they stall.
"""

import numpy as np

from .rows import Indices, Numbers

MOST_STATES = 16
# A point of which less than this fits is left out, and a smaller entry is no pivot.
_LEAST_FIT, _LEAST_PIVOT = 1e-12, 1e-9
# A pivot must gain this share of the depth so far.
_LEAST_GAIN = 1e-13


def fit(beliefs: Numbers, points: Numbers, depths: Numbers) -> tuple[Indices, Numbers]:
    """As many points for each belief as there are states, and their weights.

    The simplex method runs on all beliefs at once. Each is scaled to all ones, and each point to
    the most of it that fits, so that tiny shares keep their digits.
    """
    (count, n), known = beliefs.shape, len(points)
    points, depths = np.concatenate([points, np.eye(n)]), np.append(depths, np.zeros(n))
    scales, excess = 1 / np.maximum(beliefs, 1e-100), np.zeros((count, len(points)))
    for scale, shares in zip(scales.T, points.T, strict=True):
        np.maximum(excess, scale[:, None] * shares, out=excess)
    fits = np.where(excess < 1 / _LEAST_FIT, 1 / excess, 0)

    # The corners are the first basis. A table holds its inverse, and last the members' amounts.
    members = np.tile(known + np.arange(n), (count, 1))
    tables = np.tile(np.column_stack([np.eye(n), np.ones(n)]), (count, 1, 1))
    worth, going = np.zeros((count, n)), np.arange(count)
    for _ in range(4 * n):
        duals = np.einsum("bi,bij->bj", worth[going], tables[going])
        gains = (depths - (duals[:, :n] * scales[going]) @ points.T) * fits[going]
        better = gains.max(1) > _LEAST_GAIN * duals[:, n]
        going, entering = going[better], gains.argmax(1)[better]
        if not len(going):
            break
        table, most, rows = tables[going], fits[going, entering], np.arange(len(going))
        scaled = points[entering] * scales[going] * most[:, None]
        column = np.einsum("bij,bj->bi", table[..., :n], scaled)
        steps = (table[..., n].clip(0) + 1e-15) / np.maximum(column, _LEAST_PIVOT)
        leaving = np.where(column > _LEAST_PIVOT, steps, np.inf).argmin(1)
        row = table[rows, leaving] / np.maximum(column[rows, leaving], _LEAST_PIVOT)[:, None]
        table -= column[..., None] * row[:, None]
        table[rows, leaving] = row
        tables[going], members[going, leaving] = table, entering
        worth[going, leaving] = depths[entering] * most

    # Whatever rounding did to the pivots, the mixture must fit under the belief.
    weights = tables[..., n].clip(0) * np.take_along_axis(fits, members, 1) * (members < known)
    used = np.einsum("bi,bij->bj", weights, points[members])
    room = np.divide(beliefs, used, out=np.ones_like(used), where=used > beliefs).min(1)
    return np.where(members < known, members, 0), weights * room[:, None]
