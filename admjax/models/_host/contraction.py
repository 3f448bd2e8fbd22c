"""Skipping the states of a chain that have one move, as most do in the model of a protocol.

The value of such a state is a sum along its path, plus a share of the value of the state where the
path ends. Each round of pointer jumping doubles the length of all the paths at once.
"""

from collections.abc import Callable

import numpy as np

from .rows import Rows, StateFlags, Vector

# From the right side, and whether the system is transposed.
Solve = Callable[[Vector, bool], Vector]

# Fewer such states than this share are not worth skipping.
_LEAST_SHARE = 0.3


def contracted(chain: Rows, solver_for: Callable[[Rows], Solve]) -> Solve:
    """Solves with the chain, by `solver_for` the chain of its other states."""
    n, moves = chain.n_states, np.flatnonzero(chain.weights > 0)
    skipped = np.bincount(chain.owners[moves], minlength=n) == 1
    while skipped.mean() >= _LEAST_SHARE:
        ends, shares, jumps = _paths(chain, moves, skipped)
        if not (cyclic := skipped[ends]).any():
            break
        skipped[ends[cyclic]] = False
    else:
        return solver_for(chain)
    kept, scales = np.flatnonzero(~skipped), skipped / chain.rates
    rest, ends = chain.take(kept), (np.cumsum(~skipped) - 1)[ends]

    def along_paths(sides: Vector) -> Vector:
        sums = scales * sides
        for states, ahead, share in jumps:
            sums[states] += share * sums[ahead]
        return sums

    columns = ends[rest.columns]
    weights = rest.weights * shares[rest.columns] * (columns != rest.owners)
    leaks, states = rest.leaks + rest.expect(along_paths(chain.leaks)), np.arange(len(kept))
    core = rest.changed(n_states=len(kept), states=states, columns=columns)
    within = contracted(core.changed(weights=weights, leaks=leaks), solver_for)

    def solve(sides: Vector, transposed: bool) -> Vector:
        if not transposed:
            sums = along_paths(sides)
            return sums + shares * within(sides[kept] + rest.expect(sums), False)[ends]
        own = within(np.bincount(ends, shares * sides), True)
        visits = sides + np.bincount(rest.columns, rest.weights * own[rest.owners], n)
        for states, ahead, share in reversed(jumps):
            np.add.at(visits, ahead, share * visits[states])
        visits *= scales
        visits[kept] = own
        return visits

    return solve


def _paths(
    chain: Rows, moves: np.ndarray, skipped: StateFlags
) -> tuple[np.ndarray, Vector, list[tuple[np.ndarray, ...]]]:
    """Where each path ends or circles, the chance of getting there, and each round's jumps."""
    moves = moves[np.flatnonzero(skipped[chain.owners[moves]])]
    states, ends, shares = chain.owners[moves], np.arange(len(skipped)), np.ones(len(skipped))
    ends[states], shares[states] = chain.columns[moves], chain.weights[moves] / chain.rates[states]
    jumps = []
    for _ in range(len(skipped).bit_length()):
        if not len(states := states[np.flatnonzero(skipped[ends[states]])]):
            break
        ahead, share = ends[states], shares[states]
        jumps.append((states, ahead, share))
        ends[states], shares[states] = ends[ahead], share * shares[ahead]
    return ends, shares, jumps
