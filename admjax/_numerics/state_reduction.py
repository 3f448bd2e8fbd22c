"""A chain's long-run shares without a subtraction (Grassmann, Taksar and Heyman, 1985).

States are taken out, and the moves through them become direct ones. That keeps every digit where
parts of the chain lead to one another too rarely for a factorisation. Each round takes out many
states at once, no two of them neighbours.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

_Vector = Float[np.ndarray, " s"]

# The most moves that all the rounds may read. A chain like a line needs a few times its own.
_MOST_WORK = 5 * 10**7


@np.errstate(all="ignore")
def reduced_shares(moves: Any, start: _Vector, classes: Int[np.ndarray, " s"]) -> _Vector:
    """The shares from `start`. Raises `FloatingPointError` if the chain fills in or underflows.

    Args:
        moves: A SciPy CSR array of the chances of moving to other states.
        classes: The closed class of each state, counted from 1, or 0 if it is transient.
    """
    rounds, rng, work = [], np.random.default_rng(0), _MOST_WORK + 30 * moves.nnz
    while (moves := _without_diagonal(moves)).nnz:
        if (work := work - moves.nnz - len(start)) < 0:
            raise FloatingPointError("The chain fills in as its states are taken out.")
        out = _apart(moves, rng)
        onward, kept = moves[out][:, ~out], moves[~out]
        rates, entering = onward.sum(1), kept[:, out]
        onward = sparse.diags_array(1 / rates) @ onward
        rounds.append((out, entering, rates, classes))
        moves, start = kept[:, ~out] + entering @ onward, start[~out] + start[out] @ onward
        classes = classes[~out]
    if not classes.all() or len(classes) != classes.max():
        raise FloatingPointError("A move is too rare for float64.")

    # One state of each class is left, and holds the chance of coming to that class.
    masses, shares = np.bincount(classes, start), start
    for out, entering, rates, classes in reversed(rounds):
        known, shares = shares, np.empty(len(out))
        shares[~out], shares[out] = known, known @ entering / rates
        totals = np.bincount(classes, shares)
        shares *= np.where(totals > 0, masses / totals, 0)[classes]
    return shares


def _without_diagonal(moves: Any) -> Any:
    moves = sparse.csr_array(moves - sparse.diags_array(moves.diagonal()))
    moves.eliminate_zeros()
    return moves


def _apart(moves: Any, rng: np.random.Generator) -> Bool[np.ndarray, " s"]:
    """States that can be left, and that would make fewer new moves than any such neighbour."""
    (sources, targets), leaving = moves.tocoo().coords, np.diff(moves.indptr)
    fill = leaving * np.bincount(targets, minlength=len(leaving)) + rng.random(len(leaving))
    fill, chosen = np.where(leaving > 0, fill, np.inf), leaving > 0
    chosen[np.where(fill[sources] > fill[targets], sources, targets)] = False
    return chosen
