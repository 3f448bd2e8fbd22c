"""Complementary pivoting for two players, in floating point.

Labels `0..m-1` are the first player's actions and `m..m+n-1` the second's. Each player's mixture,
unnormalised, is a vertex of a polytope `{z >= 0 : M z <= 1}` made of the other's payoffs. A vertex
has the label of each own action that is unused, and of each of the other's best replies.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._numerics.arrays import take
from .._numerics.control import run_if, select
from ._evaluation import Found, standing
from ._tables import Payoffs, Profile, by_largest, first_true, losses

# Every label gets a few pivots before any gets many, as the lengths of their paths differ hugely.
_FIRST_CAP, _GROWTH_BITS, _ROUNDS = 16, 3, 4


class _Tableau(NamedTuple):
    """Row `r` says `z[basic[r]] + table[r, :-2] @ z[free] = table[r, -2] + tiny * table[r, -1]`.

    The last column is a generic, infinitely small perturbation. It settles the ties of a
    degenerate game, so that the path cannot cycle.
    """

    table: Float[Array, "rows columns"]
    basic: Int[Array, " rows"]
    free: Int[Array, " columns"]


def path_end(lost: Payoffs, label: ArrayLike, cap: ArrayLike) -> tuple[Profile, Array]:
    """Where the path that drops `label` ends, and each player's pivots, of at most `cap`."""
    A, B = 1 - lost
    rows, columns = np.split(np.arange(sum(A.shape), dtype=np.int32), [len(A)])

    def exchange(carry: tuple) -> tuple:
        first, second, entering, pivots, _ = carry
        # The second player's labels enter the second tableau, so their paths skip one pivot.
        first, left = _pivot(first, entering, (pivots > 0) | (entering < len(A)))
        ended = (left == label) & (left != entering)
        second, entering = _pivot(second, left, ~ended)
        return first, second, entering, pivots + 1, ended | (entering == label)

    start = _origin(B.T, columns, rows), _origin(A, rows, columns)
    first, second, _, pivots, _ = lax.while_loop(
        lambda carry: ~carry[4] & (carry[3] < cap),
        exchange,
        (*start, jnp.asarray(label, jnp.int32), jnp.int32(0), jnp.bool_(False)),
    )
    return (_mixture(first, B.T, rows, columns), _mixture(second, A, columns, rows)), pivots


def checked_path_end(
    payoffs: Payoffs, label: ArrayLike, cap: ArrayLike, tol: ArrayLike | None
) -> tuple[Profile, Array, Bool[Array, ""]]:
    """`path_end`, and whether huge payoffs made it miss. Others are spared the cost of a check."""
    lost = by_largest(losses(payoffs))
    # Below this share of the largest loss, the tableau keeps under half of a loss's digits.
    swamped = ((lost > 0) & (lost < 3 * float(jnp.finfo(lost.dtype).eps) ** 0.5)).any()
    lost = run_if(swamped, lambda _: _shares_lost(payoffs), lost)
    profile, pivots = path_end(lost, label, cap)

    def missed(_unchecked: Array) -> Array:
        _, regret, tolerance = standing(payoffs, profile)
        return ~(regret <= (tolerance if tol is None else tol)).all()

    return profile, pivots, run_if(swamped, missed, jnp.bool_(False))


def search(payoffs: Payoffs, tol: ArrayLike | None, guess: Found) -> Found:
    """Unless the guess is an equilibrium, try paths until one ends at one."""
    n_labels = sum(payoffs.shape[1:])

    def attempt(carry: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        old, least, count = carry
        cap = _FIRST_CAP << (_GROWTH_BITS * (count // n_labels))
        profile, pivots = path_end(_shares_lost(payoffs), count % n_labels, cap)
        _, regret, tolerance = standing(payoffs, profile)
        reached = (regret <= (tolerance if tol is None else tol)).all()
        better = reached | (regret.max() < least)
        best, least = select(better, (profile, regret.max()), (old.profile, least))
        return Found(best, reached, old.iterations + pivots), least, count + 1

    return lax.while_loop(
        lambda carry: ~carry[0].reached & (carry[2] < _ROUNDS * n_labels),
        attempt,
        (guess, jnp.array(jnp.inf, payoffs.dtype), jnp.int32(0)),
    )[0]


def _shares_lost(payoffs: Payoffs) -> Payoffs:
    """Losses in [0, 1] with the same paths, less the huge ones of an action that another beats."""
    tamed = []
    for player, own in enumerate(losses(payoffs)):
        cap = 2 * own.max(1 - player).min()
        beaten = own.min(1 - player, keepdims=True) > cap
        tamed.append(jnp.where(beaten & (cap > 0), cap, own))
    return by_largest(jnp.stack(tamed))


def _origin(M: Float[Array, "rows columns"], basic: np.ndarray, free: np.ndarray) -> _Tableau:
    sides = np.stack([np.ones(len(M)), 2 + np.sin(1.0 + np.arange(len(M)) ** 2)], -1)
    return _Tableau(jnp.hstack([M, sides.astype(M.dtype)]), jnp.asarray(basic), jnp.asarray(free))


def _pivot(old: _Tableau, entering: Array, active: Bool[Array, ""]) -> tuple[_Tableau, Array]:
    """Bring a label into the basis, if `active`, and say which one left."""
    table, dust = old.table, _dust(old.table)
    column = first_true(old.free == entering)
    entries = lax.dynamic_index_in_dim(table, column, 1, False, allow_negative_indices=False)
    blocks = entries > dust
    step = jnp.where(blocks, table[:, -2] / entries, jnp.inf).min()
    tied = blocks & (table[:, -2] - step * entries <= dust * (1 + step * entries))
    nudges = jnp.where(tied, table[:, -1] / entries, jnp.inf)
    row = first_true(nudges == nudges.min())

    is_row, is_column = jnp.arange(len(table)) == row, jnp.arange(table.shape[1]) == column
    line = lax.dynamic_index_in_dim(table, row, 0, False, allow_negative_indices=False)
    line = jnp.where(is_column, 1, line) * (1 / take(entries, row))
    rest = jnp.where(is_column[None], 0, table) - entries[:, None] * line[None]
    left = take(old.basic, row)
    new = _Tableau(
        jnp.where(is_row[:, None], line[None], rest),
        jnp.where(is_row, entering, old.basic),
        jnp.where(is_column[:-2], left, old.free),
    )
    return select(active, (new, left), (old, entering))


def _mixture(tableau: _Tableau, M: Array, own: np.ndarray, others: np.ndarray) -> Array:
    """The vertex as probabilities, after one step of refinement against the payoffs."""

    def gathered(labels: Array, wanted: ArrayLike, entries: Array) -> Array:
        return jnp.where(jnp.asarray(wanted)[:, None] == labels[None], entries[None], 0).sum(1)

    basic = tableau.table[:, -2]
    slack = 1 - (M * gathered(tableau.basic, own, basic)[None]).sum(1)
    missed = gathered(jnp.asarray(others), tableau.free, slack)
    point = gathered(tableau.basic, own, basic + (tableau.table[:, :-2] * missed[None]).sum(1))
    point = jnp.where(point > _dust(M) / 8, point, 0)
    return jnp.where(point.sum() > 0, point / point.sum(), 1 / len(point))


def _dust(table: Array) -> float:
    """What rounding may leave in place of a zero."""
    return 1e-12 if table.dtype == jnp.float64 else 2e-6
