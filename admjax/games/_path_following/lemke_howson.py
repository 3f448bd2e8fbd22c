"""The Lemke-Howson algorithm: complementary pivoting for two players.

Labels `0..m-1` are the first player's actions and `m..m+n-1` the second's. Each player's mixture,
unnormalised, is a vertex of a polytope `{z >= 0 : M z <= 1}` made of the other's payoffs. A vertex
has the label of each own action that is unused, and of each of the other's best replies.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import is_traced, stop_gradients, take
from ..._numerics.control import run_if, select
from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from ...core._iteration import Budget, Status
from ...models import SimpleGame
from .._common.arguments import MAX_ITERATIONS, budget_of, require_game, tables_of
from .._common.evaluation import checked_solution, relative_regret, stage_regret
from .._common.solution import TabularSolution, search_status
from .._common.tables import Payoffs, Profile, Tables, first_or_last, losses, unit_scaled
from .integer_pivoting import Mixture, initial_tableaux, vertex_mixtures
from .interior_path import differentiable

# Every label gets a few pivots before any gets many, as the lengths of their paths differ hugely.
_FIRST_CAP, _GROWTH_BITS, _ROUNDS = 16, 3, 4
# Pivoting in whole numbers takes seconds at this many payoffs.
MOST_EXACT_PAYOFFS = 2 * 64**2


def lemke_howson(
    game: SimpleGame,
    *,
    label: int = 0,
    tol: ArrayLike | None = None,
    max_iterations: int = MAX_ITERATIONS,
    throw: bool = True,
) -> TabularSolution:
    """The equilibrium at the end of one Lemke-Howson path, in a two-player game.

    It works under `jit` and `vmap`, on degenerate games too. If huge payoffs defeat the pivoting,
    a game of up to 64 x 64 follows the path again in exact arithmetic. `nash_equilibrium` tries
    every label, and so is safer and, on large games, much faster.

    Args:
        label: The action that the path drops first. The second player's follow the first's.
        max_iterations: A cap on each player's pivots.
        tol, throw: As for `nash_equilibrium`.

    Example:
        >>> import admjax as adm
        >>> game = adm.problems.intersection()
        >>> [adm.games.lemke_howson(game, label=k).value.tolist() for k in (0, 1)]
        [[3.0, 0.0], [0.0, 3.0]]
    """
    require_game(game, SimpleGame, players=2)
    if not is_traced(label) and as_count("label", label, least=0) >= sum(game.n_actions):
        raise ValueError(f"label must be from 0 to {sum(game.n_actions) - 1}, not {label}.")
    tables, budget = tables_of(game), budget_of(tol, max_iterations)
    profile, pivots = _one_path(tables, jnp.asarray(label, jnp.int32), budget)
    remedy = "Try another label, or use solve."
    return checked_solution(
        tables, profile, budget.tol, throw=throw, remedy=remedy, iterations=pivots
    )


@jit
def _one_path(tables: Tables, label: Array, budget: Budget) -> tuple[Profile, Array]:
    payoffs, tol, cap = stop_gradients((tables.R[0], budget.tol, budget.max_iterations))
    profile, pivots, missed = as_one_kernel(_checked_path_end, payoffs, label, cap, tol)
    if payoffs.size <= MOST_EXACT_PAYOFFS:
        # Rounding is to blame, unless the caller's own cap or label is.
        missed &= (pivots < cap) | (pivots >= MAX_ITERATIONS)
        missed &= (label >= 0) & (label < sum(tables.n_actions))
        profile = exactly_unless(~missed, payoffs, profile, label)
    profile = tuple(own[None] for own in profile)
    reached = relative_regret(stop_gradients(tables), profile, tol) <= 1
    return differentiable(tables, profile, search_status(reached, pivots)), pivots


class _Tableau(NamedTuple):
    """Row `r` says `z[basic[r]] + table[r, :-2] @ z[free] = table[r, -2] + tiny * table[r, -1]`.

    The last column is a generic, infinitely small perturbation. It settles the ties of a
    degenerate game, so that the path cannot cycle.
    """

    table: Float[Array, "rows columns"]
    basic: Int[Array, " rows"]
    free: Int[Array, " columns"]


def _path_end(lost: Payoffs, label: ArrayLike, cap: ArrayLike) -> tuple[Profile, Array]:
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


def _checked_path_end(
    payoffs: Payoffs, label: ArrayLike, cap: ArrayLike, tol: ArrayLike | None
) -> tuple[Profile, Array, Bool[Array, ""]]:
    """`_path_end`, and whether huge payoffs made it miss. Others are spared the cost of a check."""
    lost = unit_scaled(losses(payoffs))
    # Below this share of the largest loss, the tableau keeps under half of a loss's digits.
    ill_scaled = ((lost > 0) & (lost < 3 * float(jnp.finfo(lost.dtype).eps) ** 0.5)).any()
    lost = run_if(ill_scaled, lambda _: _shares_lost(payoffs), lost)
    profile, pivots = _path_end(lost, label, cap)

    def missed(_unchecked: Array) -> Array:
        _, regret, tolerance = stage_regret(payoffs, profile)
        return ~(regret <= (tolerance if tol is None else tol)).all()

    return profile, pivots, run_if(ill_scaled, missed, jnp.bool_(False))


def try_all_labels(
    payoffs: Payoffs, tol: ArrayLike | None, guess: Profile, solved: Bool[Array, ""]
) -> tuple[Profile, Status]:
    """Unless the guess has `solved` the game, try paths until one ends at an equilibrium."""
    n_labels = sum(payoffs.shape[1:])

    def attempt(carry: tuple) -> tuple:
        _, count, best, total = carry
        cap = _FIRST_CAP << (_GROWTH_BITS * (count // n_labels))
        profile, pivots = _path_end(_shares_lost(payoffs), count % n_labels, cap)
        _, regret, tolerance = stage_regret(payoffs, profile)
        reached = (regret <= (tolerance if tol is None else tol)).all()
        best = select(reached | (regret.max() < best[1]), (profile, regret.max()), best)
        return reached, count + 1, best, total + pivots

    # A learner runs this at every step, where the status that `iterate` carries would slow it.
    reached, _, (profile, _), pivots = lax.while_loop(
        lambda carry: ~carry[0] & (carry[1] < _ROUNDS * n_labels),
        attempt,
        (solved, jnp.int32(0), (guess, jnp.array(jnp.inf, payoffs.dtype)), jnp.int32(0)),
    )
    return profile, search_status(reached, pivots)


def _shares_lost(payoffs: Payoffs) -> Payoffs:
    """Losses in [0, 1] with the same paths, less the huge ones of an action that another beats."""
    capped = []
    for player, own in enumerate(losses(payoffs)):
        cap = 2 * own.max(1 - player).min()
        beaten = own.min(1 - player, keepdims=True) > cap
        capped.append(jnp.where(beaten & (cap > 0), cap, own))
    return unit_scaled(jnp.stack(capped))


def _origin(M: Float[Array, "rows columns"], basic: np.ndarray, free: np.ndarray) -> _Tableau:
    sides = np.stack([np.ones(len(M)), 2 + np.sin(1.0 + np.arange(len(M)) ** 2)], -1)
    return _Tableau(jnp.hstack([M, sides.astype(M.dtype)]), jnp.asarray(basic), jnp.asarray(free))


def _pivot(old: _Tableau, entering: Array, active: Bool[Array, ""]) -> tuple[_Tableau, Array]:
    """Bring a label into the basis, if `active`, and say which one left."""
    table, zero = old.table, _zero_tolerance(old.table)
    column = first_or_last(old.free == entering)
    entries = lax.dynamic_index_in_dim(table, column, 1, False, allow_negative_indices=False)
    blocks = entries > zero
    step = jnp.where(blocks, table[:, -2] / entries, jnp.inf).min()
    tied = blocks & (table[:, -2] - step * entries <= zero * (1 + step * entries))
    nudges = jnp.where(tied, table[:, -1] / entries, jnp.inf)
    row = first_or_last(nudges == nudges.min())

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
    point = jnp.where(point > _zero_tolerance(M) / 8, point, 0)
    return jnp.where(point.sum() > 0, point / point.sum(), 1 / len(point))


def _zero_tolerance(table: Array) -> float:
    """What rounding may leave in place of a zero."""
    return 1e-12 if table.dtype == jnp.float64 else 2e-6


def exact_path_end(payoffs: np.ndarray, label: int = 0) -> tuple[Mixture, Mixture]:
    """The end of the path that drops `label`, for the payoffs exactly as they are stored."""
    tableaux = initial_tableaux(payoffs)
    entering, turn = label, int(label >= payoffs.shape[1])
    while True:
        column = tableaux[turn].free.index(entering)
        row = tableaux[turn].leaving(column)
        entering, tableaux[turn] = tableaux[turn].basic[row], tableaux[turn].pivoted(row, column)
        if entering == label:
            x, y = (tableau.positive() for tableau in tableaux)
            return vertex_mixtures(x, y, payoffs.shape[1:])
        turn = 1 - turn


def exactly_unless(
    found: Bool[Array, ""], payoffs: Payoffs, profile: Profile, label: ArrayLike = 0
) -> Profile:
    def on_host(*arguments: Any) -> Any:
        found, payoffs, label, *profile = map(np.array, arguments)
        for member in map(tuple, np.argwhere(~found & np.isfinite(payoffs).all((-3, -2, -1)))):
            ends = exact_path_end(payoffs[member], int(label[member]))
            profile[0][member], profile[1][member] = ends
        return tuple(profile)

    def exactly(old: Profile) -> Profile:
        arguments = found, payoffs, label, *old
        return ask_host(on_host, old, *arguments, optional=True, vectorized=True)

    return run_if(~found, exactly, profile)
