"""Level-k play with softmax responses, and its fit to observed actions."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.ties import first_best
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from ...models import SimpleGame
from .._common.arguments import require_concrete, require_game, tables_of
from .._common.evaluation import checked_solution, profile_solution
from .._common.solution import TabularSolution
from .._common.tables import Game, Profile, Tables, action_values, losses
from .best_response import all_responses

# The fit tries this many precisions at once, and closes in on the best this many times.
_GRID, _ZOOMS = 65, 5


class SoftmaxFit(TabularSolution):
    """The hierarchical softmax policy that best explains some play.

    Attributes:
        precision: Its precision.
        level: Its level.
        log_likelihood: The log-probability of the data under it.
    """

    precision: Float[Array, ""]
    level: Int[Array, ""]
    log_likelihood: Float[Array, ""]


def hierarchical_softmax(
    game: Game, *, precision: ArrayLike, level: int, throw: bool = True
) -> TabularSolution:
    """Level 0 is uniform, and each level is the softmax response to the last (book, section 24.7).

    It is differentiable in `precision` and in the game. `throw` is as for `policy_evaluation`.
    """
    tables, precision = tables_of(game), as_real("precision", precision, least=0)
    profile = _hierarchy(tables, precision, as_count("level", level, least=0))
    return checked_solution(tables, profile, jnp.inf, throw=throw)


def fit_hierarchical_softmax(
    game: SimpleGame, actions: Sequence[Int[ArrayLike, "..."]], *, max_level: int = 8
) -> SoftmaxFit:
    """The precision and level under which observed actions are likeliest (book, section 24.7).

    The search covers precisions from 0 to at least 100 over the largest loss of an action seen.
    Of levels that fit equally well, the lowest is given.

    Args:
        actions: For each player, the actions that it was seen to take, in any shape.
        max_level: The highest level to try.
    """
    require_game(game, SimpleGame)
    require_concrete(game)
    if len(actions) != game.n_players:
        raise ValueError(f"actions must hold one array for each of {game.n_players} players.")
    counts = []
    for player, (own, count) in enumerate(zip(actions, game.n_actions, strict=True)):
        seen = np.ravel(own)
        if (outside := seen[~np.isin(seen, range(count))]).size:
            raise ValueError(f"Player {player}'s action {outside[0]} is outside 0 to {count - 1}.")
        counts.append(np.bincount(seen.astype(int), minlength=count).astype(game.R.dtype))
    if not np.hstack(counts).any():
        raise ValueError("actions is empty, so there is nothing to fit.")
    return _fit(tables_of(game), tuple(counts), as_count("max_level", max_level))


@functools.partial(jit, static_argnums=2)
def _hierarchy(tables: Tables, precision: Array, level: int) -> Profile:
    def respond(profile: Profile, _: None) -> tuple[Profile, None]:
        return all_responses(tables, profile, precision), None

    return lax.scan(respond, tables.uniform(), length=level)[0]


@functools.partial(jit, static_argnums=2)
def _fit(tables: Tables, counts: Profile, max_level: int) -> SoftmaxFit:
    lost, dtype = losses(tables.R[0]), tables.R.dtype
    # A huge penalty on an action that nobody took must not narrow the search.
    seen = jnp.stack(jnp.meshgrid(*counts, indexing="ij")).min(0) > 0
    met, least = jnp.where(seen[None], lost, 0).max(), jnp.where(lost > 0, lost, lost.max()).min()
    unit = jnp.where(lost.max() > 0, jnp.minimum(lost.max(), 100 * jnp.maximum(met, least)), 1)

    def precision_at(position: Array) -> Array:
        """Even steps near 0, and geometric ones beyond."""
        return 0.01 * jnp.sinh(position.clip(0)) / unit

    def levels(position: Array) -> tuple[Float[Array, " level"], Profile]:
        def respond(profile: Profile, _: None) -> tuple[Profile, tuple[Array, Profile]]:
            Q = action_values(-precision_at(position) * lost, profile)
            logs = tuple(map(jax.nn.log_softmax, Q))
            profile = tuple(map(jnp.exp, logs))
            return profile, ((jnp.hstack(counts) * jnp.hstack(logs)).sum(), profile)

        return lax.scan(respond, tuple(own[0] for own in tables.uniform()), length=max_level)[1]

    def zoom(middles: Array, radius: Array) -> tuple[Array, Array]:
        grid = middles[:, None] + radius * jnp.linspace(-1, 1, _GRID, dtype=dtype)[None]
        grid = jnp.minimum(grid, 2 * radii[0])
        fits = jnp.diagonal(jax.vmap(jax.vmap(levels))(grid)[0], axis1=0, axis2=2).T
        return grid[jnp.arange(max_level), fits.argmax(1)], fits.max(1)

    radii = (np.arcsinh(1e6) / 2 * (2 / (_GRID - 1)) ** np.arange(_ZOOMS)).astype(dtype)
    positions, fits = lax.scan(zoom, jnp.full(max_level, radii[0]), radii)
    best = first_best(fits[-1])
    profile = tuple(own[best][None] for own in levels(positions[best])[1])
    solution = profile_solution(tables, profile, jnp.inf)[0]
    return SoftmaxFit(
        **vars(solution),
        precision=precision_at(positions[best]),
        level=best + 1,
        log_likelihood=fits[-1, best],
    )
