"""Fictitious play."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.slices import increment, write
from ...core import Spec, Transition
from ...core._pytrees import stored_as
from ...models import MarkovGame, SimpleGame
from .._common.arguments import require_game
from .._common.tables import Game, Profile, against, best_reply, stage
from .learner import Learner, own_tables

# Side by side, runs copy their tables at every step. That pays up to about this many rewards.
_MOST_COPIED = 4096


@stored_as("games.Counts")
class _Counts(NamedTuple):
    counts: Profile
    Q: Float[Array, " s *actions"]
    U: Float[Array, " s"]


class FictitiousPlay(Learner):
    """Best-respond to how often the others took each action (book, sections 24.8 and 25.4).

    Counts start at 1, and ties go to the lowest action. In a Markov game each visit also backs up
    the state's values under those frequencies. Its `policy` is its own frequencies, which approach
    an equilibrium in two-player zero-sum and in common-payoff simple games.
    """

    game: Game

    def __check_init__(self) -> None:
        require_game(self.game, SimpleGame, MarkovGame)

    @property
    def _is_bulky(self) -> bool:
        """Whether `vmap` of `self_play` should take turns. Counts have no derivative to lose."""
        return self.game.R.size > _MOST_COPIED

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Counts:
        Q = own_tables(self.game, sizes).R[:, spec.player]
        counts = tuple(jnp.ones((sizes[0], n), jnp.int32) for n in sizes[1:])
        return _Counts(counts, Q, Q.reshape(len(Q), -1).mean(1))

    def _mixture(self, own: _Counts, player: int, state: Array) -> Array:
        shares, Q = _shares(own, state), own.Q[state]
        best = best_reply(against(Q, shares, player), against(abs(Q), shares, player))
        return (jnp.arange(Q.shape[player]) == best).astype(Q.dtype)

    def _updated(
        self, key: PRNGKeyArray, own: _Counts, player: int, transition: Transition
    ) -> _Counts:
        state, game = transition.observation, self.game
        counts = (
            increment(n, state, a) for n, a in zip(own.counts, transition.action, strict=True)
        )
        own = own._replace(counts=tuple(counts))
        if isinstance(game, SimpleGame):
            return own
        shares = _shares(own, state)
        U = write(own.U, (state,), against(own.Q[state], shares, None))
        Q = stage(game.R[player, state][None], game.T[state], game.gamma, U[:, None])[0]
        return own._replace(
            Q=write(own.Q, (state,), Q), U=write(U, (state,), against(Q, shares, None))
        )

    def _learned(self, own: _Counts, player: int) -> Array:
        return own.counts[player].astype(own.Q.dtype)


def _shares(own: _Counts, state: Array) -> Profile:
    rows = (counts[state].astype(own.Q.dtype) for counts in own.counts)
    return tuple(row / row.sum() for row in rows)
