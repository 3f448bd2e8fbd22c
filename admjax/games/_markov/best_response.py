"""Best and softmax responses to fixed opponents, and iterated best response."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from .._common.arguments import as_player, checked_tol, profile_of, tables_of
from .._common.evaluation import checked_solution, profile_solution, response_values
from .._common.solution import TabularSolution
from .._common.tables import Game, Profile, Tables, best_reply


def best_response(
    game: Game, policy: Sequence[Any], *, player: int, throw: bool = True
) -> TabularSolution:
    """The joint policy once `player` switches to its best reply (book, sections 24.2 and 25.2).

    In a Markov game the reply solves the MDP that the others leave. Ties go to the lowest action;
    `.Q[player]` shows them all.

    Args:
        policy: As for `policy_evaluation`. The entry of `player` may be `None`.
        throw: As for `policy_evaluation`.

    Example:
        >>> import admjax as adm
        >>> reply = adm.games.best_response(adm.problems.lake(), (None, [0, 0, 0]), player=0)
        >>> reply.policy[0].argmax(-1).tolist(), round(float(reply.value[0]), 1)
        ([0, 0, 1], 41.9)
    """
    return _response(game, policy, player, None, throw)


def softmax_response(
    game: Game, policy: Sequence[Any], *, player: int, precision: ArrayLike, throw: bool = True
) -> TabularSolution:
    """`best_response`, but with probabilities in proportion to `exp(precision * Q[player])`."""
    return _response(game, policy, player, as_real("precision", precision, least=0), throw)


def iterated_best_response(
    game: Game,
    *,
    iterations: int,
    initial_policy: Sequence[Any] | None = None,
    tol: ArrayLike | None = None,
    trace: bool = False,
    throw: bool = True,
) -> TabularSolution:
    """Let all players respond at once to the last round (book, section 24.6).

    It may cycle for ever, which is no error: `.converged` tells whether it is at an equilibrium.

    Args:
        iterations: How many rounds to play.
        initial_policy: The joint policy of round 0. Uniform by default.
        tol: As for `nash_equilibrium`.
        trace: Whether to keep every round from 1, in `.trace`.
        throw: As for `policy_evaluation`.

    Example:
        >>> import admjax as adm
        >>> game = adm.problems.rock_paper_scissors()
        >>> last = adm.games.iterated_best_response(game, iterations=7, trace=True)
        >>> last.trace.policy[0].argmax(-1).tolist()
        [0, 1, 2, 0, 1, 2, 0]
    """
    tables, tol = tables_of(game), checked_tol(tol)
    first = profile_of(game, [None] * game.n_players if initial_policy is None else initial_policy)
    valid = checked_solution(tables, first, jnp.inf, throw=throw).converged
    return _iterate(tables, first, tol, valid, as_count("iterations", iterations), bool(trace))


def _response(
    game: Game, policy: Any, player: int, precision: Array | None, throw: bool
) -> TabularSolution:
    tables, profile = tables_of(game), list(profile_of(game, policy))
    player = as_player(game, player)
    profile[player] = all_responses(tables, tuple(profile), precision)[player]
    return checked_solution(tables, tuple(profile), jnp.inf, throw=throw)


@jit
def all_responses(tables: Tables, profile: Profile, precision: Array | None) -> Profile:
    Q, sizes = response_values(tables, profile)
    if precision is not None:
        return tuple(jax.nn.softmax(precision.astype(own.dtype) * own) for own in Q)
    return tuple(
        jnp.eye(own.shape[-1], dtype=own.dtype)[best_reply(own, size)]
        for own, size in zip(Q, sizes, strict=True)
    )


@functools.partial(jit, static_argnums=(4, 5))
def _iterate(
    tables: Tables, first: Profile, tol: Array | None, valid: Array, iterations: int, trace: bool
) -> TabularSolution:
    def after(profile: Profile, rounds: Array) -> TabularSolution:
        solution = profile_solution(tables, profile, tol)[0]
        converged = solution.converged & valid
        return dataclasses.replace(solution, iterations=rounds, converged=converged)

    def respond(profile: Profile, rounds: Array) -> tuple[Profile, Any]:
        profile = all_responses(tables, profile, None)
        return profile, after(profile, rounds) if trace else None

    last, each = lax.scan(respond, first, jnp.arange(1, iterations + 1, dtype=jnp.int32))
    if not trace:
        return after(last, jnp.int32(iterations))
    return dataclasses.replace(jax.tree.map(lambda leaf: leaf[-1], each), trace=each)
