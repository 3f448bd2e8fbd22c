"""Regret matching."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...core import Spec, Transition, Uniform
from ...core._interfaces import from_key
from ...core._pytrees import stored_as
from ...models import SimpleGame
from .._common.arguments import require_game
from .learner import Learner, deviations, own_tables


@stored_as("games.Regrets")
class _Regrets(NamedTuple):
    regrets: Float[Array, " a"]
    played: Float[Array, " a"]


class RegretMatching(Learner):
    """Play each action in proportion to the regret of not having always played it.

    Its average regret falls as `1 / sqrt(t)` against any opponents (Hart and Mas-Colell, 2000).
    Its `policy` is its average mixture, which approaches an equilibrium in two-player zero-sum
    games. Elsewhere only the joint play settles, among the coarse correlated equilibria.
    """

    game: SimpleGame

    def __check_init__(self) -> None:
        require_game(self.game, SimpleGame)

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Regrets:
        uniform = own_tables(self.game, sizes).uniform()[spec.player][0]
        return _Regrets(jnp.zeros_like(uniform), uniform)

    def _mixture(self, own: _Regrets, player: int, state: Array) -> Array:
        weights = jnp.where(own.regrets.max() > 0, own.regrets.clip(0), 1)
        return weights / weights.sum()

    def _updated(
        self, key: PRNGKeyArray, own: _Regrets, player: int, transition: Transition
    ) -> _Regrets:
        mixture = self._mixture(own, player, transition.observation)
        rewards = deviations(self.game.R[player], transition.action, player)
        rewards -= rewards.max()
        # Rounding up or down at random keeps a long total from stalling.
        nudge = (from_key(Uniform(), key, mixture.dtype) - 0.5) * jnp.spacing(own.played)
        played = own.played + jnp.where(mixture > 0, mixture + nudge, 0)
        return _Regrets(own.regrets + rewards - (mixture * rewards).sum(), played)

    def _learned(self, own: _Regrets, player: int) -> Array:
        return own.played[None]
